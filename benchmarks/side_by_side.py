"""Time functions in turn in this process, so that a busy moment of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable, Sequence

from mixmatrix.devices import using_threads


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
