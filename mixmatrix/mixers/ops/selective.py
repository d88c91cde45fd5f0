"""The selective state space that Mamba runs once, and Vision Mamba in both directions.

x         = silu(conv(x))
(e, B, C) = L_x(x),  dt = softplus(L_dt(e))
h_t       = exp(-dt_t exp(A_log)) h_{t-1} + dt_t x_t B_t^T        [F, n]
y_t       = h_t C_t + skip * x_t
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mixmatrix.errors import UsageError
from mixmatrix.mixers.base import State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.convolution import TokenConvolution
from mixmatrix.mixers.ops.loop import loop
from mixmatrix.mixers.ops.precision import full_precision, upcast
from mixmatrix.mixers.ops.scan import scan
from mixmatrix.mixers.ops.tokens import drop_padding

SEGMENT = 256  # tokens whose states [B, SEGMENT, F, n] exist at once


class SelectiveSSM(nn.Module):
    def __init__(self, dim: int, expand: int, state_size: int, kernel: int) -> None:
        super().__init__()
        if min(expand, state_size, kernel) < 1:
            raise UsageError("expand, state_size and kernel must each be at least 1")
        width, rank = expand * dim, math.ceil(dim / 16)
        self.sizes = [rank, state_size, state_size]
        self.convolution = TokenConvolution(width, (kernel,), causal=True)
        self.select = nn.Linear(width, sum(self.sizes), bias=False)
        self.timestep = nn.Linear(rank, width)  # PyTorch's default for its weight is the authors'
        self.timestep.bias = nn.Parameter(timestep_bias(width))
        self.A_log = nn.Parameter(torch.arange(1.0, state_size + 1).log().repeat(width, 1))
        self.skip = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, layout: Layout, state: State = None) -> tuple[Tensor, State]:
        """Return y and the new state. x [B, N, F] may be padded at either end, and must have no gaps."""
        past, h = state or (None, upcast(x.new_zeros(len(x), *self.A_log.shape)))
        x, past = self.convolution(x, layout, past)
        x = F.silu(x)
        e, B, C = self.select(x).split(self.sizes, dim=-1)
        dt = drop_padding(F.softplus(upcast(self.timestep(e))), layout.keep)  # at 0 the state stands still
        A = -upcast(self.A_log).exp()
        x = upcast(x)

        if torch.compiler.is_exporting():  # token by token, in a loop of the graph
            h, [y] = loop(functools.partial(_one_token, A), h, [x, dt, upcast(B), upcast(C)])
            return y + self.skip * x, (past, h)

        outputs = []
        for segment in zip(*(part.split(SEGMENT, dim=1) for part in (x, dt, upcast(B), upcast(C))), strict=True):
            if torch.is_grad_enabled() and x.shape[1] > SEGMENT // 2:  # recomputed, since h is n times as large as x
                y, h = checkpoint(_scan_segment, *segment, A, h, use_reentrant=False, preserve_rng_state=False)
            else:
                y, h = _scan_segment(*segment, A, h)  # type: ignore[call-arg]
            outputs.append(y)
        return torch.cat(outputs, dim=1) + self.skip * x, (past, h)


def _one_token(A: Tensor, h: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, list[Tensor]]:
    h = (dt[..., None] * A).exp() * h + (dt * x)[..., None] * B[:, None]
    return h, [(h @ C[..., None])[..., 0]]


def _scan_segment(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """Return h_t C_t for one segment, and its last h. `start` is the h before it."""
    decay = (dt[..., None] * A).exp()
    added = (dt * x)[..., None] * B[:, :, None]
    added[:, 0] += (dt[:, 0, :, None] * A).exp() * start
    h = scan(decay, added)
    with full_precision(h):
        return (h @ C[..., None])[..., 0], h[:, -1].clone()


def log_timesteps(count: int) -> Tensor:
    """Draw the logarithms of time steps that are log-uniform in [0.001, 0.1]."""
    return torch.empty(count).uniform_(math.log(0.001), math.log(0.1))


def timestep_bias(count: int) -> Tensor:
    """Draw such time steps, and return the biases whose softplus they are."""
    return log_timesteps(count).exp().expm1().log()
