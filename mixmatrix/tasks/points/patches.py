"""Voxels that are sorted along a curve, cut into the rows that a mixer is given."""

from typing import NamedTuple

import torch
from torch import Tensor


class Patches(NamedTuple):
    members: Tensor  # [rows, length]: the voxel in each place
    keep: Tensor | None  # bool [rows, length], if a scene is too short to fill its row
    places: Tensor  # [V]: where each voxel's result is, in the rows laid end to end

    @classmethod
    def of(cls, order: Tensor, sizes: Tensor, patch: int | None) -> "Patches":
        """`order` lists the voxels scene by scene, and `sizes` counts each scene's. No patch size means whole scenes.

        A scene's last row is filled by starting it earlier. The voxels that it so repeats are read, and take their
        results from the row before.
        """
        length = min(int(sizes.max()), patch or len(order))
        rows = -(-sizes // length)
        scene = torch.repeat_interleave(rows)
        size, start = sizes[scene, None], (sizes.cumsum(0) - sizes)[scene, None]
        new_from = length * (torch.arange(len(scene), device=order.device) - (rows.cumsum(0) - rows)[scene])[:, None]
        ranks = new_from.minimum(size - length).clamp(min=0) + torch.arange(length, device=order.device)

        keep, places = ranks < size, torch.empty_like(order)
        places[order] = (keep & (ranks >= new_from)).flatten().nonzero()[:, 0]
        return cls(order[start + ranks.minimum(size - 1)], None if keep.all() else keep, places)

    def gather(self, x: Tensor) -> Tensor:
        """[V, D] to [rows, length, D]."""
        return x.index_select(0, self.members.flatten()).unflatten(0, self.members.shape)

    def scatter(self, rows: Tensor) -> Tensor:
        """[rows, length, D] to [V, D]."""
        return rows.flatten(0, 1).index_select(0, self.places)
