"""Sequences that are generated as they are asked for."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mixmatrix.tasks.data import DataInfo, TaskData
from mixmatrix.tasks.recall.graded import GRADED_PROBES
from mixmatrix.tasks.recall.probes import IGNORED, PROBES, Probe, chance
from mixmatrix.tasks.recall.settings import ProbeSettings, RecallSettings

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Sequences:
    """A split's sequences. Each depends only on its split and its index, so it is the same for every seed."""

    data: ProbeSettings
    split: str

    def __len__(self) -> int:
        return self.data.train_size if self.split == "train" else self.data.test_size

    def __getitem__(self, index: int) -> Probe:
        rng = np.random.default_rng([SPLITS.index(self.split), index])
        return (PROBES | GRADED_PROBES)[self.data.probe](self.data, rng, self.split == "train")


class Batch(NamedTuple):
    tokens: Tensor  # [B, L]
    targets: Tensor  # [B, L], IGNORED where nothing is asked
    asked: Tensor  # the places of the other targets, in the rows laid end to end

    @classmethod
    def of(cls, tokens: Tensor, targets: Tensor) -> "Batch":
        """Find the places on the host, which would otherwise wait for a GPU to count them."""
        return cls(tokens, targets, (targets != IGNORED).flatten().nonzero()[:, 0])


class RecallData(TaskData):
    @classmethod
    def describe(cls, settings: RecallSettings) -> DataInfo:
        data = settings.data
        longer = data.model_copy(update={"length": data.longest})
        return DataInfo(
            name=f"generated {data.probe.replace('_', '-')} sequences",
            fingerprint="generated",  # the settings determine the data
            splits={split: Sequences(longer if split == "test" else data, split) for split in SPLITS},
            notes=[f"guessing among all possible answers scores {chance(data):.3g}"],
            sample=data.sample,
        )

    def collate(self, samples: list[Any]) -> Batch:
        return Batch.of(*super().collate(samples))
