"""Run checks in a worker process, which is replaced after any failure: a CUDA fault spoils its process for good."""

import functools
import importlib
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from mixmatrix.extras import MissingExtra
from mixmatrix.matrix.events import Emit, Event, Outcome
from mixmatrix.matrix.processes import Pool, Work

CHECK_SECONDS = 120  # after which a check counts as hung

Status = Literal["ok", "FAILED", "not run"]


@dataclass(frozen=True)
class Finding(Event):
    """A row of the report."""

    name: str
    status: Status
    figures: dict[str, str] = field(default_factory=dict)  # by the heading of their column
    remark: str = ""


class Check(NamedTuple):
    """A function that returns a `Finding`. Only the worker imports it, so a missing library costs only this check."""

    name: str
    function: str  # MODULE.FUNCTION within this package; it is given the name, and then the arguments
    arguments: tuple[Any, ...] = ()


class Settings(NamedTuple):
    """Stands for the settings under `train`, which need pydantic."""

    device: str = "auto"
    precision: str = "mixed"
    compile: bool = False
    threads: int | None = None


def run_checks(checks: Sequence[Check], deadline: float, log: Path) -> Iterator[Finding]:
    """Yield a finding for each check, in order. `deadline` is a time of `time.monotonic`."""
    waiting = list(checks)
    while waiting and time.monotonic() < deadline:
        for finding in _until_a_failure(list(waiting), deadline, log):
            waiting.pop(0)
            yield finding
    for check in waiting:
        yield Finding(check.name, "not run", remark="the time was up; give it more with --minutes")


def _until_a_failure(checks: list[Check], deadline: float, log: Path) -> Iterator[Finding]:
    with Pool[int]() as pool:
        pool.start(0, Work(functools.partial(_run_in_worker, checks), log))
        for check in checks:
            hung_at = time.monotonic() + CHECK_SECONDS
            events: list[Event] = []
            while not events and time.monotonic() < min(hung_at, deadline):
                events = [event for _, event in pool.events(timeout=0.5)]
            if events and isinstance(events[0], Finding):
                yield events[0]
                continue
            if events and isinstance(events[0], Outcome):
                yield Finding(check.name, "FAILED", remark=events[0].reason)
            elif hung_at < deadline:
                yield Finding(check.name, "FAILED", remark=f"it had not ended after {CHECK_SECONDS} s")
            return


def _run_in_worker(checks: Sequence[Check], emit: Emit) -> Outcome:
    for name, function, arguments in checks:
        print(f"\n{function}: {name}")  # into the log
        module, _, attribute = function.rpartition(".")
        try:
            emit(getattr(importlib.import_module(f"{__package__}.{module}"), attribute)(name, *arguments))
        except MissingExtra as error:
            emit(Finding(name, "not run", remark=str(error)))
        except ModuleNotFoundError as error:
            emit(Finding(name, "not run", remark=f"it lacks the library {error.name}"))
    return Outcome("finished")


class HostWaits:
    """Counts how often the host waits for a GPU between `start` and `stop`, as far as PyTorch can tell."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self.catcher = warnings.catch_warnings(record=True)

    def start(self) -> None:
        self.caught = self.catcher.__enter__()
        warnings.simplefilter("always")
        if self.is_cuda:
            torch.cuda.set_sync_debug_mode("warn")

    def stop(self) -> dict[str, str]:
        """Return the count as a figure of a `Finding`. A CPU has none."""
        if self.is_cuda:
            torch.cuda.set_sync_debug_mode("default")
        self.catcher.__exit__(None, None, None)
        waits = [warning for warning in self.caught or () if "called a synchronizing" in str(warning.message)]
        for warning in waits:
            print(f"waits at {warning.filename}:{warning.lineno}")
        return {"host waits": str(len(waits))} if self.is_cuda else {}
