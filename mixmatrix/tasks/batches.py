"""Training batches as a function of seed and step, so that every mixer sees the same ones."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import Dataset, Sampler

from mixmatrix.registry.seeding import derive_seed, reseed
from mixmatrix.tasks.settings import TrainSettings


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Draw(NamedTuple):
    sample: int
    number: int  # of samples drawn before it in the run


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
        for number in range(self.passes * self.pass_size):
            epoch, place = divmod(number, self.samples)
            if place == 0:
                order = np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(self.samples)
            yield Draw(int(order[place // self.repeats]), number)


class Transformed(Dataset[Any]):
    """Applies `transform(sample, training)`. A `Draw` is a training sample, with a random stream of its own."""

    def __init__(self, samples: Samples, transform: Callable[[Any, bool], Any], seed: int) -> None:
        self.samples, self.transform, self.seed = samples, transform, seed

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: Draw | int) -> Any:
        if isinstance(key, Draw):
            reseed(self.seed, "sample", key.number)
            return self.transform(self.samples[key.sample], True)
        return self.transform(self.samples[key], False)
