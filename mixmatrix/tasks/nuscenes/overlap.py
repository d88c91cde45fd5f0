"""The geometry of upright boxes [..., 7 or more]: centre x, y and z, length, width, height and yaw."""

import torch
from torch import Tensor

from mixmatrix.tasks.common.transfers import sent


def rotated(xy: Tensor, angle: Tensor) -> Tensor:
    """Rotate points [..., 2] anticlockwise about the origin."""
    x, y, cos, sin = xy[..., 0], xy[..., 1], angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def in_own_frame(xy: Tensor, boxes: Tensor) -> Tensor:
    """Return points as distances along and across their boxes, from the boxes' centres."""
    return rotated(xy - boxes[..., :2], -boxes[..., 6])


def corners(boxes: Tensor) -> Tensor:
    """Return the corners [..., 4, 2] of the footprint, anticlockwise from the front left."""
    signs = sent(torch.tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]], dtype=boxes.dtype), boxes.device)
    return rotated(signs * boxes[..., None, 3:5] / 2, boxes[..., None, 6]) + boxes[..., None, :2]


def points_inside(points: Tensor, box: Tensor) -> Tensor:
    """Return the indices of the points [N, 3 or more] that lie in one box."""
    near = ((points[:, 0] - box[0]).abs() <= box[3:5].norm() / 2).nonzero()[:, 0]
    in_footprint = (in_own_frame(points[near, :2], box).abs() <= box[3:5] / 2).all(1)
    return near[in_footprint & ((points[near, 2] - box[2]).abs() <= box[5] / 2)]


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    """Return the area of the intersection of the footprints of a and b, which broadcast.

    Pressing a's outline into b, by clamping each coordinate in b's frame, gives a loop that encloses just what they
    share. The loop bends only where an edge of a crosses the line of a side of b. Nothing is tested for being inside,
    so boxes that touch or coincide need no tolerance.
    """
    a, b = torch.broadcast_tensors(a[..., :7], b[..., :7])
    # Only pairs whose enclosing circles meet can overlap. The negation also keeps pairs with a NaN.
    distance = (a[..., :2] - b[..., :2]).norm(dim=-1)
    near = ~(distance >= (a[..., 3:5].norm(dim=-1) + b[..., 3:5].norm(dim=-1)) / 2)
    a, b = torch.stack([a, b], dim=-2)[near].unbind(1)

    # Find the bends, as fractions of the way along each edge of a.
    start = in_own_frame(corners(a), b[:, None])  # [n, 4, 2]
    half = b[:, None, 3:5] / 2  # [n, 1, 2]
    edge = start.roll(-1, dims=1) - start
    crossings = torch.cat([(-half - start) / edge, (half - start) / edge], dim=2).nan_to_num(0).clamp(0, 1)
    bends = torch.cat([torch.zeros_like(start[..., :1]), crossings.sort(dim=2).values], dim=2)  # [n, 4, 5]

    # Clamp the outline into b, and take the loop's area by the shoelace formula.
    x, y = (start[:, :, None] + bends[..., None] * edge[:, :, None]).flatten(1, 2).clamp(-half, half).unbind(-1)
    area = (x * y.roll(-1, dims=1) - y * x.roll(-1, dims=1)).sum(1) / 2
    # The loop of boxes that are apart encloses nothing, but rounding leaves it a tiny area.
    rounding = 32 * torch.finfo(area.dtype).eps * b[:, 3] * b[:, 4]
    area = area.masked_fill(area < rounding, 0)
    return area.new_zeros(near.shape).masked_scatter(near, area)


def footprint_iou(a: Tensor, b: Tensor) -> Tensor:
    shared = shared_area(a, b)
    return shared / (a[..., 3] * a[..., 4] + b[..., 3] * b[..., 4] - shared)


def volume_iou(a: Tensor, b: Tensor) -> Tensor:
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    shared = shared_area(a, b) * (top - bottom).clamp(min=0)
    return shared / (a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - shared)


def survivors(clashes: Tensor) -> Tensor:
    """Return a mask of the boxes that greedy non-maximum suppression keeps.

    The boxes come best first, and `clashes` [..., n, n] says which would suppress which.
    """
    clashes = clashes.triu(diagonal=1)
    alive = clashes.new_ones(clashes.shape[:-1])
    # Each round settles at least the first box that was still wrong, and most often all of them.
    while True:
        updated = ~(clashes & alive[..., None]).any(-2)
        if torch.equal(updated, alive):
            return alive
        alive = updated
