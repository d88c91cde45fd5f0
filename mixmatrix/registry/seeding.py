"""Seeds that are derived from names, so that what one part of a run draws never changes what another part gets."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """Hash a key, such as (seed, "site", path), to 32 bits. NumPy's and torch's CPU generators use no more."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest(), "little")


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, and that of `device`, from this key."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # a hundred times quicker than seeding every device
    else:
        torch.manual_seed(seed)


@contextmanager
def fork_generators(gpus: Sequence[int] | None = None) -> Iterator[None]:
    """Restore the global generators on leaving: those on the CPU, and those of these GPUs, or by default of all.

    A process that has not used a GPU is not made to initialise CUDA.
    """
    if gpus is None and torch.cuda.device_count() and not torch.cuda.is_initialized():
        gpus = []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
