"""Random batches of the shapes that each task's published data has, so that a `paper` model runs with no data.

Where the samples of the real data vary in size, these are at the large end.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mixmatrix.matrix.plan.settings import resolve_settings, task_class
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import fill_slots
from mixmatrix.tasks.base import Task

Facts = dict[str, Any]
MadeUp = tuple[Facts, Any]  # what a model must know of the data, and a batch


def build_task(name: str, preset: str, mixer: str, overrides: dict[str, Any]) -> Task:
    """Return a task's untrained model, for made-up data. Nothing is downloaded."""
    [(_, settings)] = resolve_settings([name], preset, overrides, {})
    facts, _ = made_up(name, settings, 1)
    task = task_class(name)(settings, facts)
    fill_slots(task, [(MIXERS.get(mixer), {})], seed=0)
    return task


def made_up(name: str, settings: Any, samples: int) -> MadeUp:
    reseed("made up")
    return _MAKERS[name](settings, samples)


def _classes(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _imagenet(settings: Any, B: int) -> MadeUp:
    return {"classes": _classes(1000)}, (torch.randn(B, 3, *settings.model.shape), torch.randint(1000, (B,)))


def _text(settings: Any, B: int) -> MadeUp:
    vocabulary = 256 if settings.data.sample else 50257
    inputs, targets = torch.randint(vocabulary, (2, B, settings.model.context))
    return {"vocabulary": vocabulary}, (inputs, targets, torch.ones(B))


def _recall(settings: Any, B: int) -> MadeUp:
    from mixmatrix.tasks.recall.data import RecallData

    info = RecallData.describe(settings)
    return {}, RecallData(settings, info, 0).collate([info.splits["train"][index] for index in range(B)])


def _coco(settings: Any, B: int) -> MadeUp:
    """A wide image and a tall one in a batch are padded to a square of the longest side."""
    from mixmatrix.tasks.coco.batch import Sample, collate, padded

    short, long = settings.model.image_size, settings.model.longest_side
    boxes = np.random.uniform(0.2, 0.4, (7, 4))
    samples = [Sample(torch.randn(3, short, long), boxes, np.arange(1, 8), None) for _ in range(B)]
    return {"category_ids": list(range(1, 91)), "category_names": _classes(90)}, padded(collate(samples), long, long)


def _nuscenes(settings: Any, B: int) -> MadeUp:
    """At the published size: 259,200 points, which thin out with the distance and fill about 35,000 pillars."""
    from mixmatrix.tasks.nuscenes.batch import Batch

    extent, count = settings.model.extent, 2 * settings.model.side**2
    distance = (torch.empty(B * count).exponential_() * extent / 7).remainder(extent)
    xy = torch.view_as_real(torch.polar(distance, 2 * math.pi * torch.rand(B * count)))
    points = torch.cat([xy, torch.rand(B * count, 3)], dim=1)
    boxes = torch.cat([extent * (torch.rand(B, 60, 2) - 0.5), 1 + torch.rand(B, 60, 7)], dim=2)
    return {}, Batch(points, torch.arange(B).repeat_interleave(count), boxes, torch.randint(10, (B, 60)), [])


def _handwriting(settings: Any, B: int) -> MadeUp:
    from mixmatrix.tasks.handwriting.data import Batch
    from mixmatrix.tasks.handwriting.settings import FRAME

    height, width = settings.model.height, settings.model.width
    batch = Batch(torch.rand(B, height, width), torch.full((B,), width // FRAME), ["a line of text"] * B)
    return {"alphabet": [chr(code) for code in range(32, 112)]}, batch


def _earth(settings: Any, B: int) -> MadeUp:
    from mixmatrix.tasks.earth.data import Batch

    dates, side = settings.model.max_dates, settings.model.window
    series, days = torch.randn(B, dates, 10, side, side), torch.randint(366, (B, dates))
    return {"classes": _classes(19), "mean": [0] * 10}, Batch(series, days, torch.randint(19, (B, side, side)), None)


def _points(settings: Any, B: int) -> MadeUp:
    """Each scene is a wavy floor of as many voxels as a crop keeps."""
    from mixmatrix.tasks.points.voxels import Voxels, collate

    count = settings.augment.crop
    x, y = np.divmod(np.arange(count), math.isqrt(count))
    cells = np.column_stack([x, y, (8 + 8 * np.sin(x / 9) * np.cos(y / 9)).astype(int)])
    scenes = [Voxels(cells, np.random.rand(count, 6), np.random.randint(20, size=count)) for _ in range(B)]
    return {"classes": _classes(20), "features": 6, "most_points": count}, collate(scenes)


def _imagegen(settings: Any, B: int) -> MadeUp:
    from mixmatrix.tasks.common.denoising.task import Batch

    height, width = settings.model.shape
    clip = [1, 4, height // 8, width // 8] if settings.model.autoencoder else [1, 3, height, width]
    return {"classes": _classes(1000), "clip": clip}, Batch(torch.randn(B, *clip), torch.randint(1000, (B,)))


def _videogen(settings: Any, B: int) -> MadeUp:
    """The captions are read as bytes, so the frozen text encoder is left out."""
    from mixmatrix.tasks.common.denoising.task import Batch

    model = settings.model
    frames, channels, (height, width) = settings.data.frames, 3, model.shape
    if model.autoencoder:
        frames, channels, height, width = frames // 4, 16, height // 8, width // 8
    clip = [frames // model.patch_frames, channels * model.patch_frames, height, width]
    return {"clip": clip}, Batch(torch.randn(B, *clip), ["x" * model.text_length] * B)


_MAKERS: dict[str, Callable[[Any, int], MadeUp]] = {
    "imagenet": _imagenet,
    "coco": _coco,
    "nuscenes": _nuscenes,
    "text": _text,
    "handwriting": _handwriting,
    "earth": _earth,
    "points": _points,
    "recall": _recall,
    "imagegen": _imagegen,
    "videogen": _videogen,
}
