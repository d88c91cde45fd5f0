"""Point clouds as the segmenter's samples."""

import random
from collections import Counter

import numpy as np

from mixmatrix.errors import UsageError
from mixmatrix.tasks.batches import Samples
from mixmatrix.tasks.data import DataInfo, TaskData, held_out_count
from mixmatrix.tasks.points.augment import augment
from mixmatrix.tasks.points.clouds import Cloud, Clouds
from mixmatrix.tasks.points.sample import simulated_scans
from mixmatrix.tasks.points.settings import PointsSettings
from mixmatrix.tasks.points.splits import describe_clouds
from mixmatrix.tasks.points.voxels import Batch, Voxels, collate, for_scoring, for_training, merged
from mixmatrix.tasks.reading.sources import locate

PREVIEW_CLOUDS = 3


class PointsData(TaskData):
    settings: PointsSettings

    @classmethod
    def describe(cls, settings: PointsSettings) -> DataInfo:
        return describe_clouds(locate(settings.data, "simulated scans", simulated_scans), settings)

    @classmethod
    def hold_out(cls, train: Samples) -> tuple[Samples, Samples]:
        """The last sequences or rooms, whole: scans of one place are nearly alike."""
        assert isinstance(train, Clouds)
        sizes = Counter(stored.place for stored in train.stored)
        if len(sizes) < 2:
            raise UsageError("tuning holds out whole sequences or rooms, and the training split has only one")
        held_out: Counter[str] = Counter()
        while len(sizes) > 1 and held_out.total() < held_out_count(len(train)):
            place, size = sizes.popitem()
            held_out[place] = size
        kept, scored = ([each for each in train.stored if each.place in places] for places in (sizes, held_out))
        return Clouds(kept), Clouds(scored)

    def transform(self, sample: Cloud, training: bool) -> Voxels:
        side, how = self.settings.model.voxel, self.settings.augment
        return for_training(augment(sample, how.policy), side, how.crop) if training else for_scoring(sample, side)

    def collate(self, samples: list[Voxels]) -> Batch:
        """In training, the draw continues the random stream of the last sample."""
        if samples[0].voxel_of is None and random.random() < self.settings.augment.merge:
            samples = [merged(samples[first : first + 2]) for first in range(0, len(samples), 2)]
        return collate(samples)

    def preview_batch(self) -> list[tuple[Cloud, Batch]]:
        """A few clouds of the scored split, each with a batch of its own."""
        split = self.info.splits[self.info.scored_split]
        clouds = [split[index] for index in np.unique(np.linspace(0, len(split) - 1, PREVIEW_CLOUDS, dtype=int))]
        return [(cloud, collate([self.transform(cloud, False)])) for cloud in clouds]
