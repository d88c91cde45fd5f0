"""Training batches as a function of seed and step, so that every mixer sees the same ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import Dataset, Sampler

from mixmatrix.registry.seeding import derive_seed, reseed
from mixmatrix.tasks.settings import TrainSettings


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Chosen:
    samples: Samples
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.samples[int(self.rows[index])]


class Draw(NamedTuple):
    sample: int
    number: int  # of samples drawn before it in the run
    progress: float  # those as a share of the run


class TrainingBatches(Sampler[list[Draw]]):
    """Cuts one shuffled epoch after another into the forward passes of a whole run."""

    def __init__(self, samples: int, train: TrainSettings, seed: int) -> None:
        self.samples, self.repeats, self.seed = samples, train.repeats, seed
        self.pass_size = train.batch_size // train.passes
        self.passes = train.total_steps(samples) * train.passes

    def __len__(self) -> int:
        return self.passes

    def __iter__(self) -> Iterator[list[Draw]]:
        draws = self._draws()
        for _ in range(self.passes):
            yield [next(draws) for _ in range(self.pass_size)]

    def _draws(self) -> Iterator[Draw]:
        total = self.passes * self.pass_size
        for number in range(total):
            epoch, place = divmod(number, self.samples)
            if place == 0:
                order = np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(self.samples)
            yield Draw(int(order[place // self.repeats]), number, number / total)


class Transforms(Protocol):
    seed: int

    def transform(self, sample: Any, training: bool) -> Any: ...

    def transform_at(self, sample: Any, progress: float) -> Any: ...


class Transformed(Dataset[Any]):
    """A `Draw` is a training sample, with a random stream of its own. A plain index is one to evaluate."""

    def __init__(self, samples: Samples, data: Transforms) -> None:
        self.samples, self.data = samples, data

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: Draw | int) -> Any:
        if isinstance(key, Draw):
            reseed(self.data.seed, "sample", key.number)
            return self.data.transform_at(self.samples[key.sample], key.progress)
        return self.data.transform(self.samples[key], False)
