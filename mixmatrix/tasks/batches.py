"""Training batches as a function of seed and step, so that every mixer sees the same ones."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import Dataset, Sampler

from mixmatrix.errors import UsageError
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


class Share(NamedTuple):
    """The part of a run that one process loads."""

    rank: int = 0
    ranks: int = 1
    first_step: int = 0  # after a checkpoint
    cores: int | None = None  # for its loader processes


WHOLE = Share()


class TrainingBatches(Sampler[list[Draw]]):
    """Cuts one shuffled epoch after another into the forward passes of a whole run, which the ranks take in turn."""

    def __init__(self, samples: int, train: TrainSettings, seed: int, share: Share = WHOLE) -> None:
        self.samples, self.repeats, self.seed, self.ranks = samples, train.repeats, seed, share.ranks
        self.pass_size = train.batch_size // train.passes
        self.first, self.passes = (
            share.first_step * train.passes + share.rank,
            train.total_steps(samples) * train.passes,
        )

    def __len__(self) -> int:
        """With those before the checkpoint, which Lightning counts as well."""
        return self.passes // self.ranks

    def __iter__(self) -> Iterator[list[Draw]]:
        order = functools.lru_cache(1)(self._order)
        total = self.passes * self.pass_size
        for start in range(self.first * self.pass_size, total, self.ranks * self.pass_size):
            places = ((number, *divmod(number, self.samples)) for number in range(start, start + self.pass_size))
            yield [Draw(int(order(epoch)[place // self.repeats]), n, n / total) for n, epoch, place in places]

    def _order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(self.samples)


def evaluation_batches(samples: int, size: int, share: Share) -> list[range]:
    """Each sample once over all the ranks, in the batches that one process would make if there are enough of them."""
    if samples < share.ranks:
        raise UsageError(f"a split of {samples} samples is too small to share among {share.ranks} devices")
    size = size if -(-samples // size) >= share.ranks else samples // share.ranks
    batches = [range(start, min(start + size, samples)) for start in range(0, samples, size)]
    return batches[len(batches) * share.rank // share.ranks : len(batches) * (share.rank + 1) // share.ranks]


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
