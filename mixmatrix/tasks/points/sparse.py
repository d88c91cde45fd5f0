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
    """Return one integer key for each voxel. The keys sort by scene, x, y and z."""
    return (scenes << 3 * BITS) + (cells[:, 0] << 2 * BITS) + (cells[:, 1] << BITS) + cells[:, 2]


class Pairs(NamedTuple):
    """Every voxel with each of its neighbours, listed tap by tap of the kernel."""

    targets: Tensor  # [P]
    sources: Tensor  # [P]
    counts: list[int]  # the number of pairs at each tap
    by_target: Tensor  # [P]: the pairs, listed voxel by voxel
    starts: Tensor  # [V]: where each voxel's pairs start in `by_target`

    @classmethod
    def of(cls, keys: Tensor, kernel: int) -> "Pairs":
        """Find the neighbours of every voxel. `keys` must be packed, sorted and distinct."""
        # Neighbours along z have consecutive keys, so one search serves a whole column of the kernel.
        steps = torch.arange(kernel, device=keys.device) - kernel // 2
        wanted = keys + packed(0, torch.cartesian_prod(steps, steps, steps[:1]))[:, None]  # [kernel², V]
        index = torch.searchsorted(keys, wanted)
        indices, hits = [], []
        for step in range(kernel):
            indices.append(index)
            hits.append(keys.take(index.clamp(max=len(keys) - 1)) == wanted + step)
            index = index + hits[-1]

        is_occupied = torch.stack(hits, dim=1).flatten(0, 1)  # [kernel³, V]
        taps, targets = is_occupied.nonzero().unbind(1)
        sources = torch.stack(indices, dim=1).take(taps * len(keys) + targets)
        counts = is_occupied.sum(1).tolist()
        neighbours = is_occupied.sum(0)
        starts = neighbours.cumsum(0) - neighbours
        return cls(targets.contiguous(), sources, counts, targets.argsort(stable=True), starts)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolve x [V, inputs] with weight [taps, inputs, outputs], and return [V, outputs]."""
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
        pairs = ctx.pairs
        x, weight = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
        inputs = x.index_select(0, pairs.sources).split(pairs.counts)
        gradients = gradient.index_select(0, pairs.targets).split(pairs.counts)
        weight_gradient = torch.stack([rows.mT @ of_tap for rows, of_tap in zip(inputs, gradients, strict=True)])
        # Each voxel is its neighbour's neighbour at the opposite tap.
        x_gradient = pairs.convolve(gradient, weight.flip(0).mT) if ctx.needs_input_grad[0] else None
        return x_gradient, weight_gradient, None


class SparseConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, bias: bool = True) -> None:
        super().__init__()
        bound = (inputs * kernel**3) ** -0.5  # as in PyTorch's convolutions
        self.weight = nn.Parameter(torch.empty(kernel**3, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor, pairs: Pairs) -> Tensor:
        y = _Convolve.apply(x, self.weight, pairs)
        return y if self.bias is None else y + self.bias
