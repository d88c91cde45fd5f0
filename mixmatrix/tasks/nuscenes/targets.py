"""What both heads learn: a code for each box, and a map of the boxes' centres."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mixmatrix.tasks.common.passes import batch_mean
from mixmatrix.tasks.common.transfers import sent
from mixmatrix.tasks.nuscenes.batch import NO_BOX
from mixmatrix.tasks.nuscenes.classes import CLASSES

CODE_WEIGHTS = (1, 1, 1, 1, 1, 1, 1, 1, 0.2, 0.2)
PRIOR_LOGIT = -2.19  # a probability of 0.1
OVERLAP, MIN_RADIUS = 0.1, 2


@dataclass(frozen=True)
class Grid:
    extent: float  # metres from the centre to each edge
    side: int  # in cells

    @property
    def cell(self) -> float:
        return 2 * self.extent / self.side

    def encode(self, boxes: Tensor) -> Tensor:
        """Encode boxes [..., 9] as [..., 10]: centre in cells, top, log size, the yaw's sine and cosine, velocity."""
        xy, z, size, yaw, velocity = boxes.split([2, 1, 3, 1, 2], dim=-1)
        parts = [(xy + self.extent) / self.cell, z + size[..., 2:] / 2, size.log(), yaw.sin(), yaw.cos(), velocity]
        return torch.cat(parts, dim=-1)

    def decode(self, codes: Tensor) -> Tensor:
        xy, top, log_size, sin, cos, velocity = codes.split([2, 1, 3, 1, 1, 2], dim=-1)
        size = log_size.exp()
        return torch.cat([xy * self.cell - self.extent, top - size[..., 2:] / 2, size, sin.atan2(cos), velocity], -1)

    def radius(self, boxes: Tensor) -> Tensor:
        """Return CornerNet's radius in cells, with the error in its roots that every published recipe has kept."""
        length, width = (boxes[..., 3:5] / self.cell).unbind(-1)
        s, area, o = length + width, length * width, OVERLAP
        first = (s + (s**2 - 4 * area * (1 - o) / (1 + o)).sqrt()) / 2
        second = s + (s**2 - 4 * (1 - o) * area).sqrt()
        third = -o * s + ((o * s) ** 2 + 4 * o * (1 - o) * area).sqrt()
        return first.minimum(second).minimum(third).long().clamp(min=MIN_RADIUS)

    def heat_maps(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return maps [B, classes, side, side], with a Gaussian that is 1 at the cell of each box's centre."""
        maps = boxes.new_zeros(len(boxes), len(CLASSES), self.side, self.side)
        is_box = (labels != NO_BOX).reshape(-1, 1)
        plane = (torch.arange(len(boxes), device=boxes.device)[:, None] * len(CLASSES) + labels).flatten()
        boxes = boxes.flatten(0, 1)
        radius = self.radius(boxes)[:, None] * is_box
        reach = int(radius.max())
        steps = torch.arange(-reach, reach + 1, device=boxes.device)
        offsets = torch.cartesian_prod(steps, steps)  # [K, 2]
        cells = self.encode(boxes)[:, None, :2].long().clamp(max=self.side - 1) + offsets  # [n, K, 2]
        drawn = is_box & (offsets.abs().amax(1) <= radius) & ((cells >= 0) & (cells < self.side)).all(2)
        heat = gaussian(offsets.square().sum(1), radius) * drawn
        flat = ((plane[:, None] * self.side + cells[..., 0]) * self.side + cells[..., 1]).clamp(0, maps.numel() - 1)
        return maps.flatten().scatter_reduce(0, flat.flatten(), heat.flatten(), "amax").view_as(maps)


def gaussian(squared_distance: Tensor, radius: Tensor) -> Tensor:
    return (-squared_distance / (2 * ((2 * radius + 1) / 6) ** 2)).exp()


def heat_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """Return CenterNet's focal loss, which penalises a false alarm less the nearer it is to a peak."""
    p = logits.sigmoid().clamp(1e-4, 1 - 1e-4)
    is_peak = heat == 1
    losses = torch.where(is_peak, -((1 - p) ** 2) * p.log(), -((1 - heat) ** 4) * p**2 * (1 - p).log())
    return batch_mean(losses.sum(), is_peak.sum())


def code_errors(codes: Tensor, targets: Tensor) -> Tensor:
    """Return the weighted L1 distance of each code, without the velocity where that is unknown."""
    weights = sent(torch.tensor(CODE_WEIGHTS, dtype=codes.dtype), codes.device) * ~targets.isnan()
    return ((codes - targets.nan_to_num(0)).abs() * weights).sum(-1)
