"""The published head, after TransFusion: the peaks of a heat map become queries, which read the map around them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from mixmatrix.tasks.common.layers import in_float32
from mixmatrix.tasks.common.passes import batch_mean
from mixmatrix.tasks.common.transfers import sent
from mixmatrix.tasks.nuscenes.batch import NO_BOX, Detections
from mixmatrix.tasks.nuscenes.bev import BirdsEyeView
from mixmatrix.tasks.nuscenes.classes import CLASSES, CONE, PEDESTRIAN
from mixmatrix.tasks.nuscenes.decoder import DecoderLayer
from mixmatrix.tasks.nuscenes.layers import normed_mlp
from mixmatrix.tasks.nuscenes.overlap import footprint_iou, survivors, volume_iou
from mixmatrix.tasks.nuscenes.pillars import Pillars
from mixmatrix.tasks.nuscenes.settings import DSVTSettings
from mixmatrix.tasks.nuscenes.targets import PRIOR_LOGIT, Grid, code_errors, heat_loss

BRANCHES = {"offset": 2, "top": 1, "size": 3, "yaw": 2, "velocity": 2, "iou": 1, "label": len(CLASSES)}
SMALL_CLASSES = [PEDESTRIAN, CONE]  # their objects can stand closer together than the cells do
SUPPRESSED_IOU, MAX_OF_A_SMALL_CLASS = 0.175, 100
MARGIN, MAX_HEIGHT = 7.2, 10  # metres beyond the grid, and above or below the sensor, within which a box is kept


class Queries(NamedTuple):
    heat: Tensor  # logits [B, classes, side, side]
    labels: Tensor  # [B, Q]: the class of the peak that each came from
    peaks: Tensor  # [B, Q]: its height
    codes: Tensor  # [B, Q, 10]
    iou: Tensor  # [B, Q]: the overlap that it expects, from -1 to 1
    logits: Tensor  # [B, Q, classes]


class QueryHead(nn.Module):
    def __init__(self, settings: DSVTSettings) -> None:
        super().__init__()
        dim = settings.dim
        self.count = settings.queries
        self.grid = Grid(settings.extent, settings.side // 2)
        self.bev = BirdsEyeView(dim, settings.side)
        self.shared = nn.Conv2d(3 * dim, dim, 3, padding=1)
        self.heat = nn.Sequential(
            nn.Conv2d(dim, dim, 3, padding=1),
            nn.BatchNorm2d(dim),
            nn.ReLU(),
            nn.Conv2d(dim, len(CLASSES), 3, padding=1),
        )
        self.class_embedding = nn.Linear(len(CLASSES), dim)
        self.decoder = DecoderLayer(dim, settings.heads)
        branches = {name: normed_mlp(dim, dim // 2, width) for name, width in BRANCHES.items()}
        nn.init.constant_(branches["label"].get_parameter("3.bias"), PRIOR_LOGIT)
        self.branches = nn.ModuleDict(branches)

    def forward(self, pillars: Pillars) -> Queries:
        features = self.shared(self.bev(pillars))
        heat = in_float32(self.heat, features)

        # The highest peaks of the heat maps choose the queries' classes and cells.
        side = self.grid.side
        peaks, index = local_peaks(heat.detach().sigmoid()).flatten(1).topk(min(self.count, heat[0].numel()))
        labels, flat_cell = index // side**2, index % side**2
        cells = torch.stack([flat_cell // side, flat_cell % side], dim=-1)

        # A query starts from its cell's features and its class, and then reads the map.
        memory = features.flatten(2).mT
        x = memory.gather(1, flat_cell[..., None].expand(-1, -1, memory.shape[2]))
        x = x + self.class_embedding(F.one_hot(labels, len(CLASSES)).to(x.dtype))
        x = self.decoder(x, cells, memory, side)
        offset, *rest, iou, logits = (in_float32(branch, x) for branch in self.branches.values())
        return Queries(heat, labels, peaks, torch.cat([cells + 0.5 + offset, *rest], dim=-1), iou[..., 0], logits)

    def loss(self, queries: Queries, boxes: Tensor, labels: Tensor) -> Tensor:
        decoded = self.grid.decode(queries.codes.detach())
        overlaps = volume_iou(decoded[:, :, None], boxes[:, None])  # [B, Q, T]
        sample, query, box = match(decoded, queries.logits.detach(), overlaps, boxes, labels, self.grid.extent)
        targets = boxes[sample, box]
        matches = len(sample)
        classes = torch.zeros_like(queries.logits)
        classes[sample, query, labels[sample, box]] = classes.new_ones(())
        iou = overlaps[sample, query, box]
        iou_errors = (queries.iou[sample, query] - (2 * iou - 1)).where(iou > 0, 0).abs()
        return (
            heat_loss(queries.heat, self.grid.heat_maps(boxes, labels))
            + batch_mean(sigmoid_focal_loss(queries.logits, classes, reduction="sum"), matches)
            + batch_mean(0.25 * code_errors(queries.codes[sample, query], self.grid.encode(targets)).sum(), matches)
            + batch_mean(0.5 * iou_errors.sum(), (iou > 0).sum())
        )

    def detect(self, queries: Queries) -> Detections:
        confidence = queries.logits.gather(2, queries.labels[..., None])[..., 0].sigmoid() * queries.peaks
        scores, order = (confidence * ((queries.iou + 1) / 2).clamp(0, 1)).sqrt().sort(descending=True)
        labels = queries.labels.gather(1, order)
        boxes = self.grid.decode(queries.codes).take_along_dim(order[..., None], 1)

        # Drop the boxes that are far outside the grid. Suppress overlaps in the small classes alone.
        dropped = (boxes[..., :2].abs().amax(-1) > self.grid.extent + MARGIN) | (boxes[..., 2].abs() > MAX_HEIGHT)
        overlaps = footprint_iou(boxes[:, :, None], boxes[:, None]) > SUPPRESSED_IOU
        for label in SMALL_CLASSES:
            rivals = (labels == label) & ~dropped
            alive = rivals & survivors(overlaps & rivals[:, :, None] & rivals[:, None])
            dropped |= rivals & ~(alive & (alive.cumsum(1) <= MAX_OF_A_SMALL_CLASS))
        return Detections(boxes, scores * ~dropped, labels)


def local_peaks(heat: Tensor) -> Tensor:
    """Set every cell to zero unless it is the highest of its 3 x 3 cells. The small classes keep every cell."""
    highest = F.pad(F.max_pool2d(heat, 3, stride=1), (1, 1, 1, 1))
    for label in SMALL_CLASSES:
        highest[:, label] = heat[:, label]
    return heat * (heat == highest)


def match(
    predicted: Tensor, logits: Tensor, overlaps: Tensor, boxes: Tensor, labels: Tensor, extent: float
) -> tuple[Tensor, ...]:
    """Return the sample, query and true box of each pair in the cheapest assignment."""
    p = logits.sigmoid().take_along_dim(labels.clamp(min=0)[:, None], dim=2)  # [B, Q, T]
    focal = -0.25 * (1 - p) ** 2 * (p + 1e-12).log() + 0.75 * p**2 * (1 - p + 1e-12).log()
    distance = (predicted[:, :, None, :2] - boxes[:, None, :, :2]).abs().sum(-1) / (2 * extent)
    costs = 0.15 * focal + 0.25 * distance - 0.25 * overlaps
    # A model that has diverged must reach its loss, which is what reports it.
    costs = costs.nan_to_num(0, 0, 0).masked_fill((labels == NO_BOX)[:, None], torch.inf).cpu()
    counts = costs[:, 0].isfinite().sum(1).tolist()
    pairs = [
        (sample, query, box)
        for sample, count in enumerate(counts)
        for query, box in zip(*linear_sum_assignment(costs[sample, :, :count]), strict=True)
    ]
    return sent(torch.tensor(pairs, dtype=torch.long), boxes.device).view(-1, 3).unbind(1)
