"""Read MLflow runs back as records of cells. `writer.py` writes them, with the tags and names that are defined here."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mixmatrix.errors import UsageError, unknown_name
from mixmatrix.matrix.events import CUT_OFF, INTERRUPTED, STOPPED
from mixmatrix.matrix.plan.cells import column_name
from mixmatrix.matrix.store.connection import Store

FORMAT = 1
TAG = "mixmatrix."
CURRENT = f"{TAG}current"  # "true" on the one run that stands for a task, label, seed and fold
AUTO_SEEDS = f"{TAG}auto_seeds"  # "true" on a run that `--seeds auto` has looked at
COMMAND = f"{TAG}command"  # trains the run's cell again
RESUMABLE = f"{TAG}resumable"  # "true" on an interrupted or failed run that the same command goes on with
PLACE = f"{TAG}place"  # a `Place`, as JSON
NOTE_TAG = "mlflow.note.content"  # the description of a run or an experiment
EVAL = "eval"  # an evaluation has the tag `mixmatrix.eval.KEY` and the metrics `eval/KEY/*`
MLFLOW_STATUS = {
    "finished": "FINISHED",
    "failed": "FAILED",
    "diverged": "FAILED",
    "unsupported": "KILLED",
    "interrupted": "KILLED",
}
# The statuses of a cell that is not run again. Repeating a diverged cell until it finished would keep only the luck.
FINAL_STATUSES = ("finished", "diverged")
GOES_ON = "the same command goes on from where it stopped"
TRIAL = "a trial on sample data, and no evidence about the benchmark"

_GIVEN_NAME = f"{TAG}name."  # with a changed metric name's suffix, the key of the tag that holds the original name
_MAX_NAME, _SUFFIX = 250, 8  # characters
_OPTIONAL_JSON = ("changes", "search", "margin", "bridges", "departures", "samples", "needs", "auto_seeds")
_NOT_REPORTED = {
    "task_identity",
    "mixer_identity",
    "current",
    "is_trial",
    "family",
    "departures",
    "samples",
    "experiment_id",
    "params",
    "metrics",
    "tags",
}


class Place(NamedTuple):
    """Where a run stands among its matrix's. Reports follow this order, whichever cell happened to start first."""

    scheduled_at: int  # in milliseconds, and the same for all cells that a command schedules together
    position: int  # among those cells


@dataclass(frozen=True, kw_only=True)
class Record:
    """What a report knows of a cell."""

    task: str
    mixer: str
    label: str
    seed: int
    fold: int | None
    status: str  # an outcome's, or "running" or "interrupted"
    metric: str
    score: float | None
    higher_is_better: bool
    run_id: str
    reason: str | None
    preset: str
    dataset: str
    split: str
    sample_data: bool
    description: str  # the mixer or pattern, with the options that were changed
    marks: list[str]
    notes: list[str]
    parameters: int | None
    step_time_ms: float | None
    identity: str
    task_identity: str  # the part of the identity that the task, its settings and its data make
    mixer_identity: str  # the part that the mixer, its version and its options make
    current: bool  # this run stands for its cell in the comparison
    variant: str = ""  # the swept settings with their values
    changes: dict[str, Any] = field(default_factory=dict)  # to the settings, by matching and tuning
    match: str | None = None
    mismatch: float | None = None
    search: dict[str, Any] | None = None  # the learning rates that were tried, their scores, and the one chosen
    margin: dict[str, Any] | None = None
    macs: float | None = None
    bridges: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)  # what its mixers asked of the trainer
    auto_seeds: bool = False
    implementation: str = ""
    hardware: str = ""
    extra: dict[str, float] = field(default_factory=dict)
    command: str = ""  # that repeats the run
    is_trial: bool = False
    family: str = ""  # shared by the variants of a sweep
    departures: list[str] | None = None  # the settings that are not the preset's; None if that was not recorded
    samples: dict[str, int] = field(default_factory=dict)
    experiment_id: str = ""
    params: Mapping[str, str] = field(default_factory=dict, repr=False)
    metrics: Mapping[str, float] = field(default_factory=dict, repr=False)
    tags: Mapping[str, str] = field(default_factory=dict, repr=False)  # ours, without their prefix

    @property
    def column(self) -> str:
        return column_name(self.task, self.variant)

    @property
    def name(self) -> str:
        return f"{self.column}/{self.label}/{self.seed}"

    @property
    def title(self) -> str:
        return self.name if self.fold is None else f"{self.name}, fold {self.fold}"

    @classmethod
    def of(cls, run: Any) -> "Record":
        """Read one of MLflow's `Run` objects."""
        return cls.from_parts(run.info.run_id, run.info.experiment_id, run.data.params, run.data.metrics, run.data.tags)

    @classmethod
    def from_parts(
        cls,
        run_id: str,
        experiment_id: str,
        params: Mapping[str, Any],
        metrics: Mapping[str, float],
        all_tags: Mapping[str, str],
    ) -> "Record":
        tags: dict[str, Any] = {key.removeprefix(TAG): value for key, value in all_tags.items() if key.startswith(TAG)}
        if int(tags["format"]) > FORMAT:
            raise UsageError(f"the run {run_id} was written by a later mixmatrix; upgrade this one")
        extra = {given_name(name, all_tags): value for name, value in metrics.items() if name.startswith("extra/")}
        return cls(
            **{key: params[key] for key in ("task", "mixer", "label", "preset", "dataset", "split")},
            **{key: tags[key] for key in ("metric", "description", "identity")},
            task_identity=tags["setup"],
            mixer_identity=tags["contender"],
            **{key: json.loads(tags[key]) for key in ("higher_is_better", "sample_data", "marks", "notes", "current")},
            status=shown_status(tags["status"], tags.get("reason", "")),
            seed=int(params["seed"]),
            fold=int(params["fold"]) if "fold" in params else None,
            score=metrics.get("score", metrics.get("trial/score")) if tags["status"] == "finished" else None,
            run_id=run_id,
            reason=tags.get("reason") or None,
            parameters=int(metrics["cost/parameters"]) if "cost/parameters" in metrics else None,
            step_time_ms=metrics.get("cost/step_time_ms"),
            # An older or unfinished run may lack the fields from here on.
            **{key: json.loads(tags[key]) for key in _OPTIONAL_JSON if key in tags},
            **{key: tags[key] for key in ("match", "implementation", "hardware", "family", "command") if key in tags},
            variant=params.get("variant", ""),
            mismatch=metrics.get("cost/mismatch"),
            macs=metrics.get("cost/macs"),
            extra={name.removeprefix("extra/"): value for name, value in extra.items()},
            is_trial=tags.get("kind") == "trial",
            experiment_id=experiment_id,
            params=params,
            metrics=metrics,
            tags=tags,
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that reports show. JSON has no NaN, so an extra score that is not finite becomes None."""
        extra = {name: value if math.isfinite(value) else None for name, value in self.extra.items()}
        return {name: value for name, value in vars(self).items() if name not in _NOT_REPORTED} | {"extra": extra}


def shown_status(status: str, reason: str) -> str:
    """Return "interrupted" for a cell that was stopped from outside. Its process reports "failed", as old runs do."""
    was_stopped = reason.startswith((INTERRUPTED.reason, STOPPED.reason, CUT_OFF))
    return "interrupted" if status == "failed" and was_stopped else status


def read_records(store: Store, experiment_id: str) -> list[Record]:
    """Return the records of an experiment, oldest first."""
    return as_records(store.runs([experiment_id]))


def current_records(store: Store, experiment: Any) -> list[Record]:
    """Return the runs that are in the experiment's comparison."""
    return [record for record in read_records(store, experiment.experiment_id) if record.current]


def as_records(runs: Sequence[Any]) -> list[Record]:
    """Read the runs in the order of their places. Skip those that mixmatrix did not write, or had only begun to."""
    written = [run for run in runs if f"{TAG}format" in run.data.tags and "task" in run.data.params]
    return [Record.of(run) for run in sorted(written, key=_place_of)]


def _place_of(run: Any) -> Place:
    return Place(*json.loads(run.data.tags[PLACE])) if PLACE in run.data.tags else Place(run.info.start_time, 0)


def find_record(store: Store, run: str, matrix: str | None) -> Record:
    """Find a run by its id in any matrix, or by its name, `task/label/seed`, in the given or the latest matrix."""
    experiment = store.experiment(matrix)
    current = current_records(store, experiment)
    named = [record for record in current if run in (record.name, record.title)]
    if len(named) > 1:
        raise UsageError(f"{run} has several folds; name one: {', '.join(repr(record.title) for record in named)}")
    if named:
        return named[0]
    if not re.fullmatch("[0-9a-f]{32}", run):
        names = {record.name for record in current}
        raise UsageError(f"in the matrix {experiment.name!r}, {unknown_name('run', run, names)}")
    for experiment_id in store.matrix_ids():
        for record in read_records(store, experiment_id):
            if record.run_id == run:
                return record
    raise UsageError(f"there is no run {run} in {store}")


def metric_name(given: str) -> str:
    """Return a name that MLflow accepts. A name that has to change gets a hash as its suffix, to stay unique."""
    parts = [re.sub(r"[^\w\- .:]", "_", part).strip(".") for part in given.split("/")]
    allowed = "/".join(part for part in parts if part)
    if allowed == given and 0 < len(given) <= _MAX_NAME:
        return given
    suffix = hashlib.sha256(ascii(given).encode()).hexdigest()[:_SUFFIX]
    return f"{allowed[: _MAX_NAME - _SUFFIX - 1]}.{suffix}".lstrip(".")


def metric_prefix(column: str) -> str:
    """Return a column as it stands in a metric's name. The punctuation of a sweep is replaced without any suffix."""
    return re.sub(r"[\[\]=,]", "_", column)


def name_tags(given_names: Iterable[str]) -> dict[str, str]:
    """Return the tags that keep the original of each name that `metric_name` changes."""
    return {_GIVEN_NAME + metric_name(name)[-_SUFFIX:]: name for name in given_names if metric_name(name) != name}


def given_name(stored: str, tags: Mapping[str, str]) -> str:
    """Undo `metric_name`, with the help of a run's tags."""
    return tags.get(_GIVEN_NAME + stored[-_SUFFIX:], stored)
