"""The time mixing of RWKV-4 (Peng et al., arXiv 2305.13048).

n_t   = L_n(mu_n * x_t + (1 - mu_n) * x_{t-1})        for n in k, v, r
wkv_t = the mean of v_j, weighted by exp(k_j - (t - 1 - j) w) for j < t, and by exp(u + k_t) for j = t
Y_t   = L_o(sigmoid(r_t) * wkv_t)
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mixmatrix.mixers.base import Capabilities, State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.masks import LOG_ZERO
from mixmatrix.mixers.ops.ordered import Ordered, latest
from mixmatrix.mixers.ops.precision import upcast
from mixmatrix.mixers.ops.scan import running_maximum, scan
from mixmatrix.mixers.site import Site


class Memory(NamedTuple):
    """Each is [B, 1, D]. The weighted sum of the values is a e^p, and that of the weights b e^p."""

    x: Tensor
    a: Tensor
    b: Tensor
    p: Tensor


class RWKV(Ordered):
    """A mean of past values that fades at a learned rate in each channel. It has no heads, and starts silent."""

    version = 1
    capabilities = Capabilities(causal_only=True, padding=True, linear=True)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        D = site.dim
        i = torch.arange(D)
        rising = site.layer / max(site.depth - 1, 1)  # from 0 in the first layer to 1 in the last
        falling = 1 - site.layer / site.depth  # from 1 to almost 0
        self.decay = nn.Parameter(-5 + 8 * (i / max(D - 1, 1)) ** (0.7 + 1.3 * rising))  # log w
        self.u = nn.Parameter(math.log(0.3) + 0.5 * ((i + 1) % 3 - 1))
        self.mu_k = nn.Parameter((i / D) ** falling)
        self.mu_v = nn.Parameter((i / D) ** falling + 0.3 * rising)
        self.mu_r = nn.Parameter((i / D) ** (falling / 2))
        self.key, self.value, self.receptance, self.out = (nn.Linear(D, D, bias=False) for _ in range(4))
        nn.init.orthogonal_(self.value.weight)
        for silent in (self.key, self.receptance, self.out):
            nn.init.zeros_(silent.weight)

    def mix(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        zero = torch.zeros_like(upcast(x[:, :1]))
        past = state or Memory(zero.to(x.dtype), zero, zero, zero + LOG_ZERO)
        inputs = torch.cat([past.x, x], dim=1)
        k, v, r = (
            upcast(L(mu * x + (1 - mu) * inputs[:, :-1]))
            for L, mu in ((self.key, self.mu_k), (self.value, self.mu_v), (self.receptance, self.mu_r))
        )
        a, b, p = self.sums(k, v, past)

        largest = torch.maximum(p[:, :-1], self.u + k).detach()
        old, new = (p[:, :-1] - largest).exp(), (self.u + k - largest).exp()
        wkv = (old * a[:, :-1] + new * v) / (old * b[:, :-1] + new)
        state = Memory(*(latest(part, layout.keep, 1) for part in (inputs, a, b, p)))
        return self.out((r.sigmoid() * wkv).to(x.dtype)), state

    def sums(self, k: Tensor, v: Tensor, past: Memory) -> tuple[Tensor, Tensor, Tensor]:
        """Return a, b and p [B, 1 + N, D]: before each token, and after the last."""
        w = upcast(self.decay).exp()
        k = torch.cat([past.p, k], dim=1)
        with torch.no_grad():  # p only keeps the exponentials in range, so it need not be exact
            ramp = torch.arange(k.shape[1], device=k.device)[:, None] * w.clamp(max=100)
            p = running_maximum(k + ramp, 1) - ramp
        decay = (-w - p.diff(dim=1, prepend=p[:, :1])).exp()
        added = (k - p).exp()
        a = scan(decay, added * torch.cat([past.a, v], dim=1))
        b = scan(decay, added * torch.cat([past.b, torch.ones_like(v)], dim=1))
        return a, b, p
