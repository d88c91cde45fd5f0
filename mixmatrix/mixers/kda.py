"""Kimi Delta Attention (Kimi Team, arXiv 2510.26692).

q, k, v = silu(conv(L(X))), with q and k of length 1                 for each head
beta_t  = sigmoid(L_b(x_t)),  g_t = -exp(A_log) softplus(L_a(x_t) + dt_bias), one for each channel of k
S      <- diag(exp(g_t)) S,  then S <- S + k_t beta_t (v_t - S^T k_t)^T
Y_t     = L_o(RMSNorm(S^T q_t / sqrt(d_k)) * sigmoid(L_g(x_t)))      L_a and L_g have rank d_k
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.mixers.base import Capabilities, State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.needs import TrainingNeeds
from mixmatrix.mixers.ops.convolution import TokenConvolution
from mixmatrix.mixers.ops.delta_rule import channel_gated_delta_rule, unit_length, write_strength
from mixmatrix.mixers.ops.matrix_memory import (
    draw_small_weights,
    key_width,
    low_rank,
    merge_normalised,
    minus_timestep,
    split_heads,
)
from mixmatrix.mixers.ops.ordered import Ordered
from mixmatrix.mixers.ops.precision import upcast
from mixmatrix.mixers.ops.selective import timestep_bias
from mixmatrix.mixers.ops.tokens import drop_padding
from mixmatrix.mixers.site import Site


class KDA(Ordered):
    """Gated DeltaNet's memory, in which each channel of the keys fades at its own rate.

    It runs in chunks in plain PyTorch or, on CUDA with the extra `fla`, in the authors' kernel. Their model has full
    attention in every fourth layer; this mixer is the other three.

    Args:
        key_share: the keys' width over all heads, as a share of the model's; values are as wide.
        kernel: taps of the short convolutions.
        negative_eigenvalues: double beta, so that an update can reflect the memory (Grazzi et al., arXiv 2411.12537).
    """

    version = 1
    state_option = "key_share"
    capabilities = Capabilities(causal_only=True, padding=True, linear=True)

    def __init__(self, site: Site, key_share: float = 1.0, kernel: int = 4, negative_eigenvalues: bool = False) -> None:
        super().__init__(site)
        D, H, d_k = site.dim, site.heads, key_width(site, key_share)
        self.negative_eigenvalues = negative_eigenvalues
        self.qkv = nn.Linear(D, 3 * H * d_k, bias=False)
        self.convolution = TokenConvolution(3 * H * d_k, (kernel,), causal=True, bias=False)
        self.write = nn.Linear(D, H, bias=False)
        self.forget = low_rank(D, d_k, H * d_k)
        self.A_log = nn.Parameter(torch.empty(H).uniform_(1, 16).log())
        self.dt_bias = nn.Parameter(timestep_bias(H * d_k))
        self.gain = nn.Parameter(torch.ones(d_k))
        self.gate = low_rank(D, d_k, H * d_k)
        self.out = nn.Linear(H * d_k, D, bias=False)

    def mix(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        H = self.site.heads
        past, S = state or (None, None)
        qkv, past = self.convolution(self.qkv(x), layout, past)
        q, k, v = (split_heads(part, H) for part in F.silu(upcast(qkv)).chunk(3, dim=-1))
        beta = drop_padding(write_strength(self.write(x), self.negative_eigenvalues), layout.keep)
        minus_dt = drop_padding(minus_timestep(self.forget(x), self.dt_bias), layout.keep)
        g = upcast(self.A_log).exp()[:, None, None] * split_heads(minus_dt, H)
        o, S = channel_gated_delta_rule(unit_length(q), unit_length(k), v, beta.mT, g, S)
        y = merge_normalised(o, self.gain) * self.gate(x).sigmoid()
        return self.out(y.to(x.dtype)), (past, S)

    def training_needs(self) -> TrainingNeeds:
        return TrainingNeeds(initialise=self.start_small)

    def start_small(self) -> None:
        """Small projections and filters, as in the authors' models."""
        draw_small_weights(self)
