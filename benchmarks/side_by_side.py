"""Time functions in turn in this process, so that a busy moment of the machine falls on all of them."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mixmatrix.devices import using_threads
from mixmatrix.matrix.processes import _WORKER_ENVIRONMENT


def allocate_as_a_worker_does() -> None:
    """Start this program again if glibc does not keep freed memory, as it does in a matrix."""
    tunables = _WORKER_ENVIRONMENT["GLIBC_TUNABLES"]
    if "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": tunables})


def training_pass(layer: nn.Module, x: Tensor) -> Callable[[], object]:
    """Return a function that runs the layer forward and backward."""
    dy = torch.randn(*x.shape[:-1], layer.out_features if isinstance(layer, nn.Linear) else x.shape[-1])

    def run() -> object:
        y = layer(x)
        return torch.autograd.grad(y[0] if isinstance(y, tuple) else y, [x, *layer.parameters()], dy)

    return run


def cpu_times(functions: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Return each function's CPU seconds in each round, on one thread, after a round of warming up."""
    times: list[list[float]] = [[] for _ in functions]
    with using_threads(1):
        for _ in range(1 + rounds):
            for function, own_times in zip(functions, times, strict=True):
                start = time.process_time()
                function()
                own_times.append(time.process_time() - start)
    return [own_times[1:] for own_times in times]


def time_ratio(slow: list[float], fast: list[float]) -> float:
    """Return the median of the rounds' ratios."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))
