"""The data side of a task: the description of a checked data set, and the loaders that are made from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, default_collate

from mixmatrix.cores import usable_cores
from mixmatrix.errors import UsageError
from mixmatrix.registry.seeding import fork_generators, reseed
from mixmatrix.tasks.common.batches import (
    WHOLE_RUN,
    CutBatches,
    Draw,
    Samples,
    Subset,
    TrainingBatches,
    Transformed,
    evaluation_batches,
)
from mixmatrix.tasks.common.readers.holdout import Division, KeyedSamples, content_key, hold_out, hold_out_for_tuning

PREVIEW_SAMPLES = 16


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """A data set that has been checked. It is pickled to every cell, so large splits hold paths and not contents.

    Attributes:
        name: the data set's name in reports.
        fingerprint: a text that changes with the data's contents, and not with its path.
        splits: "train", and "val" or "test" or both. Each is anything with a length and an index.
        facts: what the model needs to know about the data, in plain types. They are saved in the checkpoint.
        notes: what a reader of the score should know, such as which samples were left out.
        sample: whether this is sample data, whose score is a trial and no evidence about a benchmark.
        division: where the scored split comes from. It is "given" if the data has that split, "held_out" if it was
            taken out of data with no splits, and "whole" under `eval --whole`. `eval` refuses changed data that is
            "held_out" unless it can tell which samples were trained on.
        fold: the fold of a cross-validation. The fingerprint is then that of all the folds together.
        extras: the data for `Task.extra_scores`.
        trial_facts: the facts that have other values in a trial of `--tune`.
        training_keys: hashes of the training samples. They are saved in the checkpoint, so that `eval` scores none.

    Raises:
        UsageError: if a split is missing or has no samples.
    """

    name: str
    fingerprint: str
    splits: Mapping[str, Samples]
    facts: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    sample: bool = False
    division: Division = "given"
    fold: int | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    trial_facts: Mapping[str, Any] = field(default_factory=dict)
    training_keys: np.ndarray | None = None

    def __post_init__(self) -> None:
        if set(self.splits) - {"val", "test"} != {"train"} or len(self.splits) < 2:
            raise UsageError(f"{self.name} needs the splits train and val or test, and has {', '.join(self.splits)}")
        for split, samples in self.splits.items():
            if len(samples) == 0:
                raise UsageError(f"{self.name} is too small: its {split} split has no samples")

    @property
    def scored_split(self) -> str:
        """The name of the split that gives the final score: "test" if there is one, and otherwise "val"."""
        return "test" if "test" in self.splits else "val"


class TaskData(LightningDataModule):
    """Finds a task's data and turns it into batches. A subclass defines `describe`, and may define more.

    Args:
        settings: the run's settings.
        info: what `describe` returned.
        seed: the cell's seed, which fixes the order of the batches and their augmentation.
    """

    describes_on_gpu = False  # `describe` runs a network, to fill a cache
    share = WHOLE_RUN  # the part of the run that this process loads; the trainer sets it

    def __init__(self, settings: Any, info: DataInfo, seed: int) -> None:
        super().__init__()
        self.settings, self.info, self.seed = settings, info, seed

    @classmethod
    def describe(cls, settings: Any) -> DataInfo:
        """Find the data, check it and build any cache. This is called once for a whole matrix.

        Args:
            settings: the task's settings. The user's data is at `settings.data.path`.

        Returns:
            The splits, with all else that is known about the data.

        Raises:
            UsageError: if the data is missing or bad.
        """
        raise NotImplementedError(f"{cls.__name__} must define the class method describe(settings)")

    @staticmethod
    def are_held_out(samples: Iterable[Any], settings: Any) -> np.ndarray:
        """Choose the samples to score, in data that has no splits. Each sample's own content decides its side.

        Call this from `describe`, and give the `DataInfo` `division="held_out"`.

        Args:
            samples: text, numbers, arrays, tensors or images, or lists and dicts of them.
            settings: the task's settings. About the share `data.held_out` of the samples is chosen.

        Returns:
            A boolean mask that is True for the samples to score.

        Raises:
            UsageError: if all the samples fall to one side.
        """
        keys = np.array([content_key(sample) for sample in samples])
        return hold_out(keys, settings.data.held_out, "samples")

    @classmethod
    def hold_out(cls, train: Samples) -> tuple[Samples, Samples]:
        """Divide the training split for `--tune`, where the data has no validation split to spare.

        By default every sample is read, and its content decides its side.

        Args:
            train: the training split.

        Returns:
            The samples that a trial trains on, and the tenth or so that it is scored on.

        Raises:
            UsageError: if the split is too small to divide.
        """
        if isinstance(train, KeyedSamples):
            is_kept, is_scored = hold_out_for_tuning(train.groups)
            return cast(Samples, train.subset(is_kept)), cast(Samples, train.subset(is_scored))
        keys = []
        with fork_generators(gpus=[]):
            for index in range(len(train)):
                reseed("hold out")  # a plugin's samples may draw random numbers as they are read
                keys.append(content_key(train[index]))
        is_kept, is_scored = hold_out_for_tuning(np.array(keys))
        return Subset(train, np.flatnonzero(is_kept)), Subset(train, np.flatnonzero(is_scored))

    def transform(self, sample: Any, training: bool) -> Any:
        """Prepare one sample for the model.

        Args:
            sample: an item of a split.
            training: whether the sample is for training. The global random generators have then been seeded for this
                sample and step.

        Returns:
            What `collate` is given. By default that is the sample itself.
        """
        return sample

    def transform_at(self, sample: Any, progress: float) -> Any:
        """Prepare one training sample. Define this for augmentation that changes over the run.

        Args:
            sample: an item of the training split.
            progress: how far the run has come, from 0 to 1.

        Returns:
            What `collate` is given. By default that is `transform(sample, True)`.
        """
        return self.transform(sample, True)

    def combine(self, samples: list[Any], draws: Sequence[Draw]) -> list[Any]:
        """Augment the samples of a training pass with each other, before they are collated.

        Args:
            samples: the transformed samples.
            draws: for each sample, its index in the split and its position in the run.

        Returns:
            The samples to collate.
        """
        return samples

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch, by default with torch's `default_collate`.

        Args:
            samples: the transformed samples of one forward pass.

        Returns:
            The batch that `Task.loss` or `Task.evaluate` is given.
        """
        return default_collate(samples)

    def rows_of_pass(self, step: int, rows: range) -> Sequence[int]:
        """Choose the samples of a forward pass. Define this if some samples of a batch have to stay together.

        Args:
            step: the number of the optimiser step.
            rows: the positions in the step's batch that the pass takes by default.

        Returns:
            The positions that the pass takes instead.
        """
        return rows

    def train_dataloader(self) -> Iterable[Any]:
        """Return a loader with one batch for each forward pass. If batches are cut, a trainer gets `Pass` objects."""
        train = self.settings.train
        batches = TrainingBatches(len(self.info.splits["train"]), train, self.seed, self.share, self.rows_of_pass)
        loader = self._loader("train", batches, min_prefetched=batches.passes_per_step)
        if train.passes > 1 and self.trainer is not None:
            return CutBatches(loader, batches)
        return loader

    def val_dataloader(self) -> DataLoader[Any] | list[Any]:
        return self._evaluation_loader("val") if "val" in self.info.splits else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def scored_dataloader(self) -> DataLoader[Any]:
        """Return the loader of the split that gives the final score."""
        return self._evaluation_loader(self.info.scored_split)

    def preview_batch(self) -> Any:
        """Return a batch of a few samples, which are spread evenly over the scored split."""
        samples = self._dataset(self.info.scored_split)
        count = min(PREVIEW_SAMPLES, len(samples), self._pass_size)
        return self.collate([samples[int(index)] for index in np.linspace(0, len(samples) - 1, count)])

    @property
    def _pass_size(self) -> int:
        return self.settings.train.batch_size // self.settings.train.passes

    def _dataset(self, split: str) -> Transformed:
        return Transformed(self.info.splits[split], self)

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        return self._loader(split, evaluation_batches(len(self.info.splits[split]), self._pass_size, self.share))

    def _loader(self, split: str, batches: Iterable[Sequence[Any]], min_prefetched: int = 1) -> DataLoader[Any]:
        """Return a loader whose workers together keep at least `min_prefetched` batches ready."""
        workers = min(self.settings.data.workers, self.share.cores or usable_cores())
        return DataLoader(
            self._dataset(split),
            collate_fn=self.collate,
            num_workers=workers,
            prefetch_factor=max(math.ceil(min_prefetched / workers), 2) if workers else None,
            multiprocessing_context="fork" if workers else None,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            batch_sampler=batches,  # type: ignore[arg-type]
        )


def without_the_scored_split(info: DataInfo, data: type[TaskData]) -> DataInfo:
    """Return the data of a tuning trial, which must not see the split that gives the final score.

    A trial is scored on the validation split if there is also a test split, and otherwise on part of the training one.
    """
    if {"val", "test"} <= info.splits.keys():
        train, val = info.splits["train"], info.splits["val"]
    else:
        train, val = data.hold_out(info.splits["train"])
    return replace(info, splits={"train": train, "val": val}, facts={**info.facts, **info.trial_facts}, extras={})
