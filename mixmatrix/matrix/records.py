"""A cell as an MLflow run: the stored format, in both directions."""

import dataclasses
import functools
import json
import platform
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixmatrix import __version__
from mixmatrix.errors import UsageError, unknown
from mixmatrix.matrix.events import Outcome
from mixmatrix.matrix.store import Store
from mixmatrix.matrix.validation import flattened

if TYPE_CHECKING:
    from mixmatrix.matrix.cells import Cell

FORMAT = 1
TAG = "mixmatrix."
CURRENT = f"{TAG}current"  # "true" on the one run that stands for a task, label, seed and fold
TRIAL = "a trial on sample data, and no evidence about the benchmark"

_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "diverged": "FAILED", "unsupported": "KILLED"}
_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "mlflow", "timm", "transformers", "numpy")
_LONGEST_TEXT = 1000


@dataclass(frozen=True, kw_only=True)
class Record:
    """What a report knows of a cell."""

    task: str
    mixer: str
    label: str
    seed: int
    fold: int | None
    status: str  # an outcome's, or "running"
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
    setup: str  # the part of the identity that the task, its settings and its data make
    contender: str  # the part that the mixer, its version and its options make
    current: bool

    @classmethod
    def of(cls, run: Any) -> "Record":
        params, metrics = run.data.params, run.data.metrics
        tags = {key.removeprefix(TAG): value for key, value in run.data.tags.items() if key.startswith(TAG)}
        if int(tags["format"]) > FORMAT:
            raise UsageError(f"the run {run.info.run_name} was written by a later mixmatrix; upgrade this one")
        return cls(
            **{key: params[key] for key in ("task", "mixer", "label", "preset", "dataset", "split")},
            **{key: tags[key] for key in ("status", "metric", "description", "identity", "setup", "contender")},
            **{key: json.loads(tags[key]) for key in ("higher_is_better", "sample_data", "marks", "notes", "current")},
            seed=int(params["seed"]),
            fold=int(params["fold"]) if "fold" in params else None,
            score=metrics.get("score") if tags["status"] == "finished" else None,
            run_id=run.info.run_id,
            reason=tags.get("reason") or None,
            parameters=int(metrics["cost/parameters"]) if "cost/parameters" in metrics else None,
            step_time_ms=metrics.get("cost/step_time_ms"),
        )

    def as_dict(self) -> dict[str, Any]:
        hidden = ("setup", "contender", "current")
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in hidden}


def read_records(store: Store, experiment_id: str) -> list[Record]:
    """Oldest first. Runs that mixmatrix did not write, or had only begun to, are passed over."""
    runs = store.runs(experiment_id)
    return [Record.of(run) for run in runs if f"{TAG}format" in run.data.tags and "task" in run.data.params]


def find_record(store: Store, run: str, matrix: str | None) -> Record:
    """By its id in any matrix, or by its name, `task/label/seed`, in the given or the latest one."""
    experiment = store.experiment(matrix)
    named = {f"{r.task}/{r.label}/{r.seed}": r for r in read_records(store, experiment.experiment_id) if r.current}
    if run in named:
        return named[run]
    if not re.fullmatch("[0-9a-f]{32}", run):
        raise UsageError(f"in the matrix {experiment.name!r}, {unknown('run', run, named)}")
    for each in store.experiments():
        if found := [record for record in read_records(store, each.experiment_id) if record.run_id == run]:
            return found[0]
    raise UsageError(f"there is no run {run} in {store}")


def log_metrics(client: Any, run_id: str, metrics: Mapping[str, float], step: int = 0) -> None:
    from mlflow.entities import Metric

    now = int(1000 * time.time())
    client.log_batch(run_id, metrics=[Metric(_metric_name(name), value, now, step) for name, value in metrics.items()])


class Run:
    """The MLflow run of a cell that is under way."""

    def __init__(self, store: Store, experiment_id: str, cell: "Cell", fit: Outcome) -> None:
        from mlflow.entities import Param

        self.client, self.cell = store.client, cell
        self.id = self.client.create_run(experiment_id, tags=_tags(cell, fit), run_name=cell.name).info.run_id
        params = [Param(key, str(value)[:_LONGEST_TEXT]) for key, value in _params(cell).items()]
        self.client.log_batch(self.id, params=params)

    def log(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Values with no curve go to step 0, where the UI draws them as bars and not as lone dots."""
        log_metrics(self.client, self.id, metrics, step)

    def close(self, outcome: Outcome, folder: Path) -> Record:
        """The status is written last, so a run that says finished is whole."""
        setup = self.cell.setup
        _write_provenance(self.cell, folder)
        self.client.log_artifacts(self.id, str(folder))
        if "score" in outcome.metrics:
            headline = {f"{setup.task.name}/{setup.metric}": outcome.metrics["score"]}
            self.log(outcome.metrics | headline)
        reason, notes = outcome.reason[:_LONGEST_TEXT], [*setup.notes, *outcome.notes]
        about = [reason, f"{setup.dataset}: {TRIAL}." if setup.sample else "", *notes]
        tags = {
            "mlflow.note.content": "\n".join(f"    {line[:_LONGEST_TEXT]}" for line in about[:7] if line),  # as code
            f"{TAG}notes": _notes(notes),
            f"{TAG}hardware": outcome.hardware,
            f"{TAG}reason": reason,
            f"{TAG}status": outcome.status,
        }
        for key, value in tags.items():
            if value:
                self.client.set_tag(self.id, key, value)
        self.client.set_terminated(self.id, _MLFLOW_STATUS[outcome.status])
        return Record.of(self.client.get_run(self.id))


def _params(cell: "Cell") -> dict[str, Any]:
    setup, contender = cell.setup, cell.contender
    options = {f"options.{choice.mixer.name}": choice.options for choice in contender.pattern if choice.options}
    return flattened({**setup.settings, **(options if len(contender.pattern) == 1 else {})}) | {
        "task": setup.task.name,
        "mixer": contender.mixer,
        "label": contender.label,
        "seed": cell.seed,
        **({} if setup.fold is None else {"fold": setup.fold}),
        "preset": setup.preset,
        "dataset": f"{setup.dataset} (sample data)" if setup.sample else setup.dataset,
        "split": setup.split,
    }


def _tags(cell: "Cell", fit: Outcome) -> dict[str, str]:
    setup, contender = cell.setup, cell.contender
    tags = {
        "format": str(FORMAT),
        "kind": "final",
        "status": "running",
        "current": "true",
        "identity": cell.identity,
        "setup": setup.identity,
        "contender": contender.identity,
        "description": contender.description[:_LONGEST_TEXT],
        "metric": setup.metric,
        "higher_is_better": json.dumps(setup.higher_is_better),
        "sample_data": json.dumps(setup.sample),
        "data_fingerprint": setup.fingerprint,
        "marks": json.dumps(fit.marks),
        "bridges": json.dumps(fit.bridges),
        "notes": _notes(setup.notes),
        "version.task": setup.task.version,
        "version.mixer": "+".join(choice.mixer.version for choice in contender.pattern),
        **_library_versions(),
    }
    return {TAG + key: value for key, value in tags.items()}


def _notes(notes: Sequence[str]) -> str:
    """As many as fit into a tag. All of them are in config.json."""
    text = json.dumps([note[:_LONGEST_TEXT] for note in notes], ensure_ascii=False)
    return text if len(text) <= 5000 else _notes(notes[:-1])


@functools.cache
def _library_versions() -> dict[str, str]:
    versions = {"mixmatrix": __version__, "python": platform.python_version()}
    return {
        f"version.{name}": value for name, value in (versions | {name: version(name) for name in _LIBRARIES}).items()
    }


def _write_provenance(cell: "Cell", folder: Path) -> None:
    """The whole configuration, and the source of each plugin as the cell ran it."""
    setup, pattern = cell.setup, cell.contender.pattern
    config = {
        "task": {"name": setup.task.name, "version": setup.task.version},
        "preset": setup.preset,
        "label": cell.contender.label,
        "pattern": [{"name": c.mixer.name, "version": c.mixer.version, "options": c.options} for c in pattern],
        "seed": cell.seed,
        "data": {"name": setup.dataset, "fingerprint": setup.fingerprint, "scored": setup.split, "notes": setup.notes},
        "settings": setup.settings,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, default=repr))
    for snapshot in (setup.task, *(choice.mixer for choice in pattern)):
        if snapshot.folder is not None:
            junk = shutil.ignore_patterns("__pycache__")
            shutil.copytree(snapshot.folder, folder / "source", ignore=junk, dirs_exist_ok=True)


def _metric_name(name: str) -> str:
    """MLflow takes few characters in a name, and no odd path."""
    parts = [re.sub(r"[^\w\- .]", "_", part).strip(".") for part in name.split("/")]
    return "/".join(part for part in parts if part)[:250] or "_"
