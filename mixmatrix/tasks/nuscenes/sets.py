"""DSVT's partition: pillars into windows, and each window into sets of nearly equal size."""

from typing import NamedTuple

import torch
from torch import Tensor


class Windows(NamedTuple):
    number: Tensor  # [P]: the window of each pillar, over the whole batch
    within: Tensor  # [P, 2]: its place in that window, along x and y
    side: int

    @classmethod
    def of(cls, owners: Tensor, cells: Tensor, grid: int, side: int, shift: int) -> "Windows":
        across = (grid + shift) // side + 1
        window = (cells + shift) // side
        return cls((owners * across + window[:, 0]) * across + window[:, 1], (cells + shift) % side, side)


class Sets(NamedTuple):
    """The sets of a batch, as rows of `size` slots. A row has its pillars first, in order, and then padding."""

    slots: Tensor  # [P]: where each pillar is, in the rows laid end to end
    keep: Tensor  # bool [sets, size]

    @classmethod
    def of(cls, windows: Windows, major_axis: int, size: int) -> "Sets":
        """Divide each window's n pillars, sorted along `major_axis` first, into S = ceil(n / size) sets.

        The paper gives slot k of set j the rank floor((j size + k) n / (S size)), and masks the repeats. So set j holds
        each rank from floor(j n / S) up to floor((j + 1) n / S) once, which is what is computed here.
        """
        major, minor = windows.within[:, major_axis], windows.within[:, 1 - major_axis]
        order = ((windows.number * windows.side + major) * windows.side + minor).argsort()
        numbers = windows.number[order]
        window = (numbers.diff(prepend=numbers[:1]) > 0).cumsum(0)  # numbers only the occupied windows
        counts = torch.zeros_like(window).index_add_(0, window, torch.ones_like(window))  # zeros follow the last
        set_counts = -(-counts // size)

        n, S = counts[window], set_counts[window]
        rank = torch.arange(len(order), device=order.device) - _starts(counts)[window]
        j = ((rank + 1) * S - 1) // n
        slots = torch.empty_like(order)
        slots[order] = (_starts(set_counts)[window] + j) * size + rank - j * n // S

        keep = slots.new_zeros(int(set_counts.sum()) * size, dtype=torch.bool)
        return cls(slots, keep.index_fill_(0, slots, True).view(-1, size))

    def gather(self, x: Tensor) -> Tensor:
        """Arrange pillars [P, D] as rows [sets, size, D]."""
        return x.new_zeros(self.keep.numel(), x.shape[1]).index_copy_(0, self.slots, x).unflatten(0, self.keep.shape)

    def scatter(self, rows: Tensor) -> Tensor:
        """Return each pillar's result [P, D] from rows [sets, size, D]."""
        return rows.flatten(0, 1).index_select(0, self.slots)


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts
