"""Voxels that are sorted along a curve, cut into the rows that a mixer is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixmatrix.tasks.common.transfers import sent


class Patches(NamedTuple):
    members: Tensor  # [rows, length]: the voxel at each position of each row
    keep: Tensor | None  # bool [rows, length], if a scene is too short to fill its row
    places: Tensor  # [V]: where each voxel's result is, in the rows laid end to end

    @classmethod
    def of(cls, order: Tensor, sizes: Tensor, patch: int | None) -> "Patches":
        """Cut each scene into rows of `patch` voxels, or into one row if `patch` is None.

        `order` lists the voxels scene by scene, and `sizes`, on the host, has the number of voxels in each scene. A
        scene's last row is filled by starting it earlier. The mixer reads the repeated voxels, but they take their
        results from the row before.
        """
        length = min(int(sizes.max()), patch or len(order))
        rows = -(-sizes // length)  # for each scene, rounded up
        scene = torch.repeat_interleave(rows)  # for each row
        row_in_scene = torch.arange(len(scene)) - (rows.cumsum(0) - rows)[scene]
        of_each_row = torch.stack([sizes[scene], (sizes.cumsum(0) - sizes)[scene], length * row_in_scene])
        is_full = bool((sizes[scene] >= length).all())

        # A voxel's rank is its position within its scene. In each row, the ranks below `first_new` are repeats.
        size, start, first_new = sent(of_each_row, order.device)[..., None]
        ranks = first_new.minimum(size - length).clamp(min=0) + torch.arange(length, device=order.device)
        keep = ranks < size
        members = order[start + ranks.minimum(size - 1)]

        # Repeats and padding write their places to a spare entry at the end.
        writers = members.where(keep & (ranks >= first_new), len(order)).flatten()
        places = order.new_empty(len(order) + 1).scatter_(0, writers, torch.arange(len(writers), device=order.device))
        return cls(members, None if is_full else keep, places[:-1])

    def gather(self, x: Tensor) -> Tensor:
        """Arrange voxels [V, D] as rows [rows, length, D]."""
        return x.index_select(0, self.members.flatten()).unflatten(0, self.members.shape)

    def scatter(self, rows: Tensor) -> Tensor:
        """Return each voxel's result [V, D] from rows [rows, length, D]."""
        return rows.flatten(0, 1).index_select(0, self.places)
