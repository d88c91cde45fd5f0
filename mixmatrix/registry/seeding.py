"""Random streams addressed by name, so that what one part draws never shifts what another gets."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*address: int | str) -> int:
    """32 bits, which is all that NumPy's global generator and torch's CPU generator use."""
    return int.from_bytes(hashlib.blake2b(repr(address).encode(), digest_size=4).digest(), "little")


def reseed(*address: int | str, device: torch.device | None = None) -> None:
    """Set the global generators of Python, NumPy and torch, and that of `device`, to the stream at `address`."""
    seed = derive_seed(*address)
    random.seed(seed)
    np.random.seed(seed)
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # a hundred times quicker than seeding every device
    else:
        torch.manual_seed(seed)


@contextmanager
def own_randomness(gpus: Sequence[int] | None = None) -> Iterator[None]:
    """Afterwards the caller's streams go on as they were: the CPU's, and those of these GPUs or else of all."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
