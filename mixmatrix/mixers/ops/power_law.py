"""PLGA's map from the Gram matrix of the queries to the bilinear form G_LM.

A    = metric learner(LN(Gram))          acts on rows, and is shared by the heads
A_LM = iswiglu(W_A A + b_A) + 1e-9       iswiglu(x) = x silu(x)
A_P  = A_LM ^ P                          element by element
G_LM = a A_P + b_a
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.mixers.ops.precision import upcast_linear

# Far from zero: at the start W_A A has a standard deviation of sqrt(2 / (d + H)), which is 0.3 for heads of width 16.
INITIAL_B_A = 3.0


class Deduced(NamedTuple):
    """What the paper calls the deductive outputs, each [..., H, d, d]."""

    A: Tensor
    A_LM: Tensor
    A_P: Tensor
    G_LM: Tensor


class PowerLawOperator(nn.Module):
    """Maps a Gram matrix to G_LM, in its input's type: half precision would round the floor of 1e-9 to zero."""

    def __init__(self, heads: int, d: int, residuals: int, units: int, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(d, eps=1e-6) for _ in range(residuals + 1))
        self.residuals = nn.ModuleList(
            nn.Sequential(*(GatedUnit(d, hidden) for _ in range(units))) for _ in range(residuals)
        )
        std = math.sqrt(2 / (d * d + heads * d))
        self.W_A = nn.Parameter(std * torch.randn(heads, d, d))
        self.b_A = nn.Parameter(torch.zeros(heads, d, d))
        self.P = nn.Parameter(std * torch.randn(heads, d, d))
        self.a = nn.Parameter(std * torch.randn(heads, d, d))
        self.b_a = nn.Parameter(torch.zeros(heads, d, d))

    @torch.no_grad()
    def start_as_identity(self) -> None:
        """G_LM = I, with the power law's input far from zero.

        As published, W_A A + b_A is centred on zero, where the slope of the power law has a pole.
        """
        self.a.zero_()
        self.b_a.copy_(torch.eye(self.b_a.shape[-1]))
        self.b_A.fill_(INITIAL_B_A)

    def forward(self, gram: Tensor) -> Deduced:
        A = _norm(self.norms[0], gram.flatten(0, -2))  # [rows, d]
        for r, units in enumerate(self.residuals, start=1):
            A = _norm(self.norms[r], A + units(A))
        return self.deduce(A.view_as(gram))

    def deduce(self, A: Tensor) -> Deduced:
        scores = self.W_A.to(A.dtype) @ A + self.b_A
        A_LM = scores * F.silu(scores) + 1e-9
        A_P = torch.exp(self.P * A_LM.log())  # A_LM ** P, whose gradient would take two more powers
        return Deduced(A, A_LM, A_P, self.a.to(A.dtype) @ A_P + self.b_a)


class GatedUnit(nn.Module):
    def __init__(self, d: int, hidden: int) -> None:
        super().__init__()
        self.gate = xavier(nn.Linear(d, hidden))
        self.up = xavier(nn.Linear(d, hidden))
        self.down = xavier(nn.Linear(hidden, d))

    def forward(self, rows: Tensor) -> Tensor:
        return upcast_linear(self.down, F.silu(upcast_linear(self.gate, rows)) * upcast_linear(self.up, rows))


def dag_loss(T: Tensor) -> Tensor:
    """|log(trace(expm(T * T)) / d)| for each matrix of T [..., d, d], in float64, where expm overflows later."""
    trace = torch.linalg.matrix_exp(T.double().square()).diagonal(dim1=-2, dim2=-1).sum(-1)
    return (trace / T.shape[-1]).log().abs().to(T.dtype)


def xavier(linear: nn.Linear) -> nn.Linear:
    nn.init.xavier_uniform_(linear.weight)
    if linear.bias is not None:
        nn.init.zeros_(linear.bias)
    return linear


def _norm(layer: nn.Module, x: Tensor) -> Tensor:
    assert isinstance(layer, nn.LayerNorm)
    return F.layer_norm(x, layer.normalized_shape, layer.weight.to(x.dtype), layer.bias.to(x.dtype), layer.eps)
