"""The voxels of a batch at each resolution, with the look-ups that an encoder's stage and a decoder's share."""

import torch
from torch import Tensor

from mixmatrix.tasks.common.passes import batch_randomness
from mixmatrix.tasks.common.transfers import sent
from mixmatrix.tasks.points.curves import serialised
from mixmatrix.tasks.points.patches import Patches
from mixmatrix.tasks.points.sparse import BITS, Pairs, packed


class Level:
    def __init__(self, scenes: Tensor, cells: Tensor, codes: Tensor, parents: Tensor | None, shuffle: bool) -> None:
        self.scenes, self.cells = scenes, cells
        self.sizes = scenes.bincount().cpu()  # the voxels of each scene
        self.codes = codes[sent(torch.randperm(len(codes)), codes.device)] if shuffle else codes  # [curves, V]
        self.parents = parents  # for each voxel of the finer level, the one here that holds it
        self._pairs: dict[int, Pairs] = {}
        self._patches: dict[tuple[int, int | None], Patches] = {}

    def pairs(self, kernel: int) -> Pairs:
        if kernel not in self._pairs:
            self._pairs[kernel] = Pairs.of(packed(self.scenes, self.cells), kernel)
        return self._pairs[kernel]

    def patches(self, block: int, size: int | None) -> Patches:
        """Return the patches of one block. The blocks of a stage cycle through the curves."""
        curve = block % len(self.codes)
        if (curve, size) not in self._patches:
            order = ((self.scenes << 3 * BITS) + self.codes[curve]).argsort()
            self._patches[curve, size] = Patches.of(order, self.sizes, size)
        return self._patches[curve, size]

    def coarser(self, shuffle: bool) -> "Level":
        keys, parents = packed(self.scenes, self.cells >> 1).unique(return_inverse=True)
        # Any one child can stand for its parent, since all children give the same coarser cell and codes.
        child = torch.zeros_like(keys).scatter_(0, parents, torch.arange(len(parents), device=keys.device))
        return Level(self.scenes[child], self.cells[child] >> 1, self.codes[:, child] >> 3, parents, shuffle)


def pyramid(scenes: Tensor, cells: Tensor, count: int, shuffle: bool) -> list[Level]:
    """Return `count` levels, from fine to coarse.

    The curves are shuffled here, before any mixer runs, so a mixer's own random draws cannot change their order.
    """
    with batch_randomness():
        levels = [Level(scenes, cells, serialised(cells), None, shuffle)]
        while len(levels) < count:
            levels.append(levels[-1].coarser(shuffle))
    return levels
