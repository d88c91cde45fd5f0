"""What a worker process tells the command that started it. Only that command writes to the store."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Status = Literal["finished", "failed", "diverged", "unsupported"]


class Event:
    """A message from a worker to the command."""


@dataclass(frozen=True)
class Notice(Event):
    """A line for the user to read."""

    text: str


@dataclass(frozen=True)
class Measured(Event):
    """The metrics of one training step."""

    step: int
    steps: int  # in the whole run
    metrics: dict[str, float]


class Result(Event):
    """A worker's last event. Its exit code says nothing about success, because Lightning exits with 0 on SIGTERM."""


@dataclass(frozen=True)
class Outcome(Result):
    """How a cell ended. Any other work that crashes also ends with one of these."""

    status: Status
    reason: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    hardware: str = ""
    kernels: str = ""  # those that the mixers asked for, and whether they ran
    bad_usage: bool = False  # the cause is in the user's matrix, and not in a mixer
    stopped: bool = False  # the cell was asked to stop, and can resume


class Timing(NamedTuple):
    """The seconds that a cell should need, judging by a few passes of its model."""

    step: float
    scoring: float  # of all validations and the test together


@dataclass(frozen=True)
class PreflightResult(Result):
    """What the preflight found out about one mixer in one task's model."""

    failure: Outcome | None = None  # if set, the cells are recorded with this outcome and do not train
    metrics: dict[str, float] = field(default_factory=dict)  # parameters and MACs
    marks: tuple[str, ...] = ()  # ways in which the model is not simply the task's with this mixer
    bridges: tuple[str, ...] = ()  # the exact bridges in use, which cost time and change no value
    needs: tuple[str, ...] = ()  # what the mixers ask of the trainer
    notes: tuple[str, ...] = ()
    changes: dict[str, Any] = field(default_factory=dict)  # the settings that `--match`, or a lack of memory, changed
    implementation: str = ""
    shapes: str = ""  # a hash of the shapes of the mixers' weights
    depends_on_pass_size: bool = False  # a mixer looks at all samples of a forward pass together
    timing: Timing | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    @classmethod
    def of(cls, result: Result) -> "PreflightResult":
        """Take the last event of a preflight's process, which is an `Outcome` if the process crashed."""
        if isinstance(result, PreflightResult):
            return result
        assert isinstance(result, Outcome)
        return cls(failure=Outcome(result.status, result.reason, bad_usage=result.bad_usage))


STOPPED = Outcome("failed", "it was stopped by a signal", stopped=True)
INTERRUPTED = Outcome("failed", "the command was interrupted", stopped=True)
NOT_MATCHED = "could not be matched"  # begins the mark of a mixer whose size `--match` could not level
CUT_OFF = "it was cut off when its command ended"

Emit = Callable[[Event], None]
