"""The cells behind a card: ordinary matrices, in which every mixer trains at each of several learning rates."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mixmatrix.console import say
from mixmatrix.errors import UsageError
from mixmatrix.matrix.plan.cells import LR
from mixmatrix.matrix.plan.rows import parse_values
from mixmatrix.matrix.runner import prepared
from mixmatrix.matrix.store.records import Record
from mixmatrix.report.auto_seeds import run_matrix

RATES = (0.003, 0.01, 0.03)
RECALL_WIDTHS = (16, 32, 64)
NEEDLE_LENGTH, TRACKING_LENGTH, TEXT_LENGTH = 128, 32, 256  # in training; each is tested at four times its length

# No model has a table of positions, which could not go past the length that it was trained on.
_SYNTHETIC = {"model.position_table": False, "data.test_size": 256, "train.validations": 4}


class ProbeMatrix(NamedTuple):
    task: str
    settings: Mapping[str, Any]
    sweep: Mapping[str, Sequence[Any]]


MATRICES = (
    ProbeMatrix(
        "recall",
        _SYNTHETIC
        | {"data.items": 32, "data.length": 80, "data.vocabulary": 64, "train.batch_size": 32, "train.steps": 800},
        {"data.probe": ["graded_recall"], "model.dim": RECALL_WIDTHS},
    ),
    ProbeMatrix(
        "recall",
        _SYNTHETIC
        | {"data.length": NEEDLE_LENGTH, "data.test_length": 4 * NEEDLE_LENGTH, "data.vocabulary": 32}
        | {"data.test_size": 512, "model.dim": 32, "train.batch_size": 16, "train.steps": 400},
        {"data.probe": ["needle"]},
    ),
    ProbeMatrix(
        "recall",
        _SYNTHETIC
        | {"data.length": TRACKING_LENGTH, "data.test_length": 4 * TRACKING_LENGTH, "data.items": 3}
        | {"data.vocabulary": 6, "model.dim": 32, "model.heads": 2, "model.mlp_ratio": 2}
        | {"train.batch_size": 32, "train.steps": 1000},
        {"data.probe": ["parity", "permutations"]},
    ),
    ProbeMatrix("text", {"model.position_table": False, "model.context": TEXT_LENGTH}, {}),
)


class Attempts(NamedTuple):
    """One mixer's runs of one probe, at all the learning rates."""

    runs: list[Record]

    @property
    def finished(self) -> list[Record]:
        return [run for run in self.runs if run.score is not None]

    @property
    def best(self) -> Record | None:
        """The run that is shown. It is chosen on the validation split, or for text on the training loss."""

        def merit(run: Record) -> tuple[float, float]:
            if run.task == "text":
                return 0, -run.metrics.get("train/loss", math.inf)
            return run.metrics["val/accuracy"], -run.metrics["val/loss"]

        return max(self.finished, key=merit, default=None)


class Results(NamedTuple):
    runs: list[Record]

    def of(self, label: str, probe: str, width: int | None = None) -> Attempts:
        """Return a mixer's runs of a probe of the task `recall`, or of "text"."""

        def is_wanted(run: Record) -> bool:
            point = parse_values(run.variant)
            has_the_width = width is None or point.get("model.dim") == str(width)
            return run.label == label and point.get("data.probe", run.task) == probe and has_the_width

        return Attempts([run for run in self.runs if is_wanted(run)])


def run_probes(
    label: str, flags: Mapping[str, Any], rates: Sequence[float], shortened: Mapping[str, Any], debug: bool
) -> Results:
    """Train the cells that are not finished, and return the runs of all.

    Args:
        label: the mixer that is diagnosed. If it breaks a rule, nothing is trained.
        flags: the keys that all the matrices share, such as the mixers and the store.
        shortened: settings of `train` that replace the probes' own.
    """
    runs = []
    for number, (task, settings, sweep) in enumerate(MATRICES, 1):
        say(f"\nProbe {number} of {len(MATRICES)}: {' and '.join(sweep.get('data.probe', [task]))}")
        own_flags = {"tasks": [task], "set": {**settings, **shortened}, "sweep": {**sweep, LR: list(rates)}}
        with prepared(None, {**flags, **own_flags}, debug) as runner:
            for (_, row), preflight in runner.preflights.items():
                if row == label and preflight.failure and preflight.failure.status == "failed":
                    raise UsageError(f"{label} cannot be probed: {preflight.failure.reason}")
            runs += run_matrix(runner)
    return Results(runs)
