"""DETR's set loss: match queries to boxes one to one, in each image and each layer of the decoder."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mixmatrix.tasks.coco.batch import NO_BOX, corners
from mixmatrix.tasks.common.passes import pass_weight
from mixmatrix.tasks.common.transfers import sent

L1_WEIGHT, GIOU_WEIGHT, NO_OBJECT_WEIGHT = 5, 2, 0.1


def set_loss(logits: Tensor, boxes: Tensor, labels: Tensor, targets: Tensor, class_weight: float) -> Tensor:
    """Return the loss, summed over layers. Predictions are [layers, B, Q, ...]; `labels` and `targets` [B, T, ...]."""
    layers, _, queries, outputs = logits.shape
    no_object = outputs - 1
    layer, image, query, target = _match(logits, boxes, labels, targets)

    classes = labels.new_full(logits.shape[:3], no_object)
    classes[layer, image, query] = labels[image, target]
    weight = logits.new_ones(no_object + 1)
    weight[no_object] = NO_OBJECT_WEIGHT
    # Every layer has as many matches, so the weighted mean over all of them is the mean of the layers' own.
    class_loss = layers * F.cross_entropy(logits.flatten(0, 2), classes.flatten(), weight)
    box_loss = _box_cost(boxes[layer, image, query], targets[image, target]).sum() / _boxes_in(labels).clamp(min=1)
    class_share = pass_weight(lambda batch: weighted_queries(batch.labels, queries, NO_OBJECT_WEIGHT))
    box_share = pass_weight(lambda batch: _boxes_in(batch.labels))
    return class_weight * class_share * class_loss + box_share * box_loss


def weighted_queries(labels: Tensor, queries: int, no_object_weight: float) -> float:
    """Return the total weight of a layer's queries. A query that is matched to a box weighs 1."""
    matches = int((labels != NO_BOX).sum(1).clamp(max=queries).sum())
    return matches + no_object_weight * (len(labels) * queries - matches)


def _boxes_in(labels: Tensor) -> Tensor:
    return (labels != NO_BOX).sum()


@torch.no_grad()
def _match(logits: Tensor, boxes: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the layer, image, query and target of each match in the cheapest assignment, as [4, matches]."""
    true_class = labels.clamp(min=0)[None, :, None].expand(*logits.shape[:3], -1)
    cost = _box_cost(boxes[:, :, :, None], targets[:, None]) - logits.softmax(-1).gather(3, true_class)
    cost = cost.nan_to_num(0, 0, 0)  # so that a diverged model reaches the loss, and is reported
    costs = cost.masked_fill((labels == NO_BOX)[:, None], torch.inf).cpu().numpy()  # the one copy to the host
    counts = np.isfinite(costs[0, :, 0]).sum(1)
    matches = [
        (layer, image, query, target)
        for layer, image in np.ndindex(costs.shape[:2])
        for query, target in zip(*linear_sum_assignment(costs[layer, image, :, : counts[image]]), strict=True)
    ]
    return sent(torch.from_numpy(np.array(matches, np.int64).reshape(-1, 4).T), logits.device)


def _box_cost(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return 5 L1 + 2 (1 - GIoU) for boxes [..., 4] that broadcast."""
    a, b = corners(boxes), corners(targets)
    overlap = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    span = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    intersection, hull = _area(overlap), _area(span)
    union = _area(boxes[..., 2:]) + _area(targets[..., 2:]) - intersection
    giou = intersection / union - (hull - union) / hull
    return L1_WEIGHT * (boxes - targets).abs().sum(-1) + GIOU_WEIGHT * (1 - giou)


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]
