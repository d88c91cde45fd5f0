"""Where a cell runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mixmatrix.tasks.settings import TrainSettings


def device_of(train: TrainSettings) -> str:
    """The kind of device that the settings ask for, or else the best one present."""
    present = torch.accelerator.current_accelerator(check_available=True)
    return train.device if train.device != "auto" else present.type if present else "cpu"


def mixes_precision(train: TrainSettings) -> bool:
    return train.precision == "mixed" and device_of(train) == "cuda"


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
