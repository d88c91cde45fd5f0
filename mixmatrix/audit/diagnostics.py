"""Measures of PLGA's operator (Gokden, arXiv 2502.13502 and 2608.10288)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Deviation:
    """Between a first and a second run's values of a tensor, gathered over layers, heads and prompts."""

    count: int = 0
    total: float = 0  # of the first
    first: float = 0  # these three are sums of squares
    second: float = 0
    difference: float = 0
    largest: float = 0

    def add(self, first: Tensor, second: Tensor) -> None:
        first, second = first.double(), second.double()
        self.count += first.numel()
        self.total += float(first.sum())
        self.first += float(first.square().sum())
        self.second += float(second.square().sum())
        self.difference += float((first - second).square().sum())
        self.largest = max(self.largest, float((first - second).abs().max()))

    @property
    def order_parameter(self) -> float:
        """rms(T1 - T2) / |mean(T1)|."""
        return _ratio(math.sqrt(self.difference / self.count), abs(self.total) / self.count)

    @property
    def relative(self) -> float:
        """rms(T1 - T2) over the mean of their rms, which unlike the order parameter bears a mean of zero."""
        return _ratio(math.sqrt(self.difference), (math.sqrt(self.first) + math.sqrt(self.second)) / 2)


def commutant_residual(G: Tensor) -> Tensor:
    """How far each G [..., d, d] is from commuting with the rotations: 0 if scores depend on relative position only.

    Those that do commute are block diagonal, with blocks [[x, -y], [y, x]].
    """
    G = G.double()
    blocks = G.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2)).diagonal(dim1=-4, dim2=-2)  # [..., 2, 2, d / 2]
    x, y = (blocks[..., 0, 0, :] + blocks[..., 1, 1, :]) / 2, (blocks[..., 1, 0, :] - blocks[..., 0, 1, :]) / 2
    whole, kept = G.square().sum((-2, -1)), 2 * (x.square() + y.square()).sum(-1)
    return ((whole - kept).clamp(min=0) / whole.clamp(min=torch.finfo(G.dtype).tiny)).sqrt()


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top else 0.0
