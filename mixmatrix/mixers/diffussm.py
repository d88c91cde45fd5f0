"""A gated bidirectional state space after DiffuSSM (Yan et al., arXiv 2311.18257), reconstructed.

U = gelu(L_up(gelu(L_0(X))))                    each token unfolded into `unfold` tokens
V = K * U + reverse(K' * reverse U) + skip U    K and K' are S4D filters
Y = L_3(gelu(L_2(fold(gelu(L_down(V))))) * gelu(L_1(X)))
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.errors import UsageError
from mixmatrix.mixers.base import Capabilities, State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.needs import TrainingNeeds
from mixmatrix.mixers.ops.long_convolution import long_convolution
from mixmatrix.mixers.ops.ordered import Ordered, latest
from mixmatrix.mixers.ops.precision import upcast
from mixmatrix.mixers.ops.selective import log_timesteps
from mixmatrix.mixers.ops.tokens import drop_padding, real_tokens
from mixmatrix.mixers.site import Site

DYNAMICS_LR = 1e-3  # the most that S4D's authors allow for dt and lam
EXPORTED_SIDE = 64  # an exported graph cannot choose it by the length


class DiffuSSM(Ordered):
    """Diagonal state spaces run both ways inside a gated block. N log N in length; our reconstruction.

    We found no code by the authors. The widths, the activation, the sum of the two directions and the causal form
    are ours, and do not give the paper's parameter count. Their block also replaces the MLP, which a task keeps.

    Args:
        unfold: how many tokens each token is unfolded into.
        modes: complex modes of each channel's filter.
    """

    version = 2
    state_option = "modes"
    capabilities = Capabilities(causal=True, padding=True, linear=True)

    def __init__(self, site: Site, unfold: int = 2, modes: int = 32) -> None:
        super().__init__(site)
        if min(unfold, modes) < 1:
            raise UsageError("unfold and modes must each be at least 1")
        D = site.dim
        self.unfold = unfold
        self.up = nn.Sequential(nn.Linear(D, D), nn.GELU(), nn.Linear(D, unfold * D), nn.GELU())
        self.onwards = S4D(D, modes)
        self.backwards = None if site.causal else S4D(D, modes)
        self.skip = nn.Parameter(torch.randn(D))
        self.down, self.fold = nn.Linear(D, D), nn.Linear(unfold * D, D)
        self.gate, self.out = nn.Linear(D, D), nn.Linear(D, D)

    def mix(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        B, N, D = x.shape
        L = self.unfold * N
        U = drop_padding(upcast(self.up(x)), layout.keep).reshape(B, L, D)
        V = long_convolution(U, self.onwards(L), None if self.backwards is None else self.backwards(L)) + self.skip * U
        if state is not None:
            keep = real_tokens(x, layout.keep).repeat_interleave(self.unfold, dim=1)
            remembered, state = self.onwards.advance(U, keep, state)
            V = V + remembered
        folded = F.gelu(self.down(V.to(x.dtype))).reshape(B, N, self.unfold * D)
        return self.out(F.gelu(self.fold(folded)) * F.gelu(self.gate(x))), state

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(("log_real", "imaginary"))}


class S4D(nn.Module):
    """K_t = 2 Re sum_i C_i (exp(dt lam_i) - 1) / lam_i exp(t dt lam_i), for each channel (arXiv 2206.11893)."""

    def __init__(self, dim: int, modes: int) -> None:
        super().__init__()
        self.log_dt = nn.Parameter(log_timesteps(dim))
        self.log_real = nn.Parameter(torch.full((dim, modes), math.log(0.5)))
        self.imaginary = nn.Parameter(math.pi * torch.arange(modes).repeat(dim, 1))
        self.C = nn.Parameter(math.sqrt(0.5) * torch.randn(dim, modes, 2))

    def forward(self, length: int) -> Tensor:
        """Return the filter K [length, D]."""
        if torch.compiler.is_exporting():
            return self.in_real_numbers(length)
        return self.impulse_response(self.discretised()[1], length)

    def in_real_numbers(self, length: int) -> Tensor:
        """Return the same filter for ONNX, which has no complex numbers. Each factor is a size and an angle."""
        dt, real, imaginary = self.log_dt.exp()[:, None], -self.log_real.exp(), self.imaginary
        growth, turn = dt * real, dt * imaginary
        factors = [
            self.C.unbind(-1),
            (growth.exp() * turn.cos() - 1, growth.exp() * turn.sin()),
            (real / (real**2 + imaginary**2), -imaginary / (real**2 + imaginary**2)),  # 1 / lam
        ]
        size = 2 * math.prod((x**2 + y**2).sqrt() for x, y in factors)
        angle = sum(torch.atan2(y, x) for x, y in factors)

        # As in `impulse_response`, t = side * row + column, and cos(a + b) = cos a cos b - sin a sin b.
        rows = torch.arange(0, length, EXPORTED_SIDE, device=dt.device)[:, None, None]
        columns = torch.arange(EXPORTED_SIDE, device=dt.device)[:, None, None]
        row_size, row_angle = size * (rows * growth).exp(), angle + rows * turn
        column_size, column_angle = (columns * growth).exp(), columns * turn
        by_row = torch.cat([row_size * row_angle.cos(), -row_size * row_angle.sin()], dim=-1)
        by_column = torch.cat([column_size * column_angle.cos(), column_size * column_angle.sin()], dim=-1)
        return torch.einsum("rdi,cdi->rcd", by_row, by_column).flatten(0, 1)[:length]

    def training_needs(self) -> TrainingNeeds:
        return TrainingNeeds(max_lr=dict.fromkeys(("log_dt", "log_real", "imaginary"), DYNAMICS_LR))

    def discretised(self) -> tuple[Tensor, Tensor]:
        """Return dt lam, and the weight of each mode: complex [D, modes]."""
        lam = torch.complex(-upcast(self.log_real).exp(), upcast(self.imaginary))
        rate = upcast(self.log_dt).exp()[:, None] * lam
        return rate, 2 * torch.view_as_complex(upcast(self.C)) * rate.expm1() / lam

    def impulse_response(self, amplitude: Tensor, length: int) -> Tensor:
        """Return Re sum_i amplitude_i exp(t dt lam_i) [..., length, D], for amplitudes [..., D, modes].

        With t = side * row + column it is a product of two small matrices, and no [D, modes, length] tensor is made.
        """
        rate, _ = self.discretised()
        side = math.isqrt(length - 1) + 1
        lags = torch.arange(side, device=rate.device)
        rows = (rate[:, None] * (side * lags[:, None])).exp()
        columns = (rate[..., None] * lags).exp()
        return ((amplitude[..., None, :] * rows) @ columns).real.flatten(-2)[..., :length].mT

    def advance(self, U: Tensor, keep: Tensor, state: State) -> tuple[Tensor, State]:
        """Return what earlier tokens add to V [B, L, D], and the modes [B, D, modes, 2] after the real tokens of U."""
        rate, weight = self.discretised()
        L = U.shape[1]
        newest_first = latest(F.pad(U, (0, 0, L, 0)), keep, L).flip(1)
        powers = (rate[..., None] * torch.arange(L, device=U.device)).exp()
        modes = torch.einsum("dit,btd->bdi", powers, newest_first.to(powers.dtype))
        if not state:
            return torch.zeros_like(U), (torch.view_as_real(modes),)
        earlier = torch.view_as_complex(state[0])
        modes = modes + (keep.sum(1).view(-1, 1, 1) * rate).exp() * earlier
        return self.impulse_response(weight * rate.exp() * earlier, L), (torch.view_as_real(modes),)
