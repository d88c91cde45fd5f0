"""Submanifold convolution (Graham et al., arXiv 1711.10275): inputs and outputs exist at the occupied voxels alone.

Only pairs of occupied voxels are multiplied, so the MACs that are counted are those of a sparse kernel.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BITS = 16  # of a coordinate. The last few values must stay free, since a step below 0 lands on them.

Array = TypeVar("Array", Tensor, np.ndarray)


def packed(scenes: Array | int, cells: Array) -> Array:
    """One number for each voxel, which sorts by scene, x, y and z."""
    return (scenes << 3 * BITS) + (cells[:, 0] << 2 * BITS) + (cells[:, 1] << BITS) + cells[:, 2]


class Pairs(NamedTuple):
    """Every voxel with each of its neighbours, listed tap by tap of the kernel."""

    targets: Tensor  # [P]
    sources: Tensor  # [P]
    counts: list[int]  # for each tap
    by_target: Tensor  # [P]: the pairs, listed voxel by voxel
    starts: Tensor  # [V]: of each voxel in that list

    @classmethod
    def of(cls, keys: Tensor, kernel: int) -> "Pairs":
        """`keys` are packed, sorted and distinct. Neighbours along z follow each other, so one search serves them."""
        steps = torch.arange(kernel, device=keys.device) - kernel // 2
        wanted = keys + packed(0, torch.cartesian_prod(steps, steps, steps[:1]))[:, None]  # [kernel², V]
        place = torch.searchsorted(keys, wanted)
        places, hits = [], []
        for step in range(kernel):
            places.append(place)
            hits.append(keys.take(place.clamp(max=len(keys) - 1)) == wanted + step)
            place = place + hits[-1]

        found = torch.stack(hits, dim=1).flatten(0, 1)  # [kernel³, V]
        taps, targets = found.nonzero().unbind(1)
        sources = torch.stack(places, dim=1).take(taps * len(keys) + targets)
        neighbours = targets.bincount()
        counts = taps.bincount(minlength=kernel**3).tolist()
        return cls(
            targets.contiguous(), sources, counts, targets.argsort(stable=True), neighbours.cumsum(0) - neighbours
        )

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """[V, inputs] and [taps, inputs, outputs] to [V, outputs]."""
        gathered = x.index_select(0, self.sources).split(self.counts)
        products = torch.cat([rows @ matrix for rows, matrix in zip(gathered, weight, strict=True)])
        return F.embedding_bag(self.by_target, products, self.starts, mode="sum")


class _Convolve(torch.autograd.Function):
    """Keeps only its input for the backward pass, where autograd would keep a copy for every pair."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, pairs: Pairs) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.pairs = pairs
        return pairs.convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        pairs, (x, weight) = ctx.pairs, (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
        inputs = x.index_select(0, pairs.sources).split(pairs.counts)
        outputs = gradient.index_select(0, pairs.targets).split(pairs.counts)
        of_weight = torch.stack([rows.mT @ own for rows, own in zip(inputs, outputs, strict=True)])
        # Each voxel is its neighbour's neighbour at the opposite tap.
        return pairs.convolve(gradient, weight.flip(0).mT) if ctx.needs_input_grad[0] else None, of_weight, None


class SparseConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, bias: bool = True) -> None:
        super().__init__()
        bound = (inputs * kernel**3) ** -0.5  # as in PyTorch's convolutions
        self.weight = nn.Parameter(torch.empty(kernel**3, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor, pairs: Pairs) -> Tensor:
        y = _Convolve.apply(x, self.weight, pairs)
        return y if self.bias is None else y + self.bias
