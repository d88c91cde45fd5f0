"""Write a cell as an MLflow run. `records.py` reads it back."""

import functools
import json
import platform
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mixmatrix import __version__
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.events import Measured, Outcome
from mixmatrix.matrix.liveness import BEAT_EVERY, HEARTBEAT, WORK, is_running, work_tag
from mixmatrix.matrix.records import CURRENT, FORMAT, MLFLOW_STATUS, RESUMABLE, TAG, TRIAL, Record
from mixmatrix.matrix.store import Store
from mixmatrix.matrix.tuning import Search
from mixmatrix.matrix.validation import flattened

_NOTE = "mlflow.note.content"
# The tags that a copy does not take from its source.
_OF_ITS_PLACE = ("status", "current", "family", "departures", "auto_seeds")
_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "mlflow", "timm", "transformers", "numpy")
_LONGEST_TEXT = 1000


def log_metrics(client: Any, run_id: str, metrics: Mapping[str, float], step: int = 0) -> None:
    from mlflow.entities import Metric

    now = int(1000 * time.time())
    client.log_batch(run_id, metrics=[Metric(metric_name(name), value, now, step) for name, value in metrics.items()])


class Run:
    """The MLflow run of a cell that is under way. Whatever is written to it can be written again."""

    def __init__(self, store: Store, experiment_id: str, cell: Cell, alike: Sequence[Any]) -> None:
        """`alike` are the store's runs with the cell's identity. One that was cut off is taken up again."""
        self.store, self.client, self.experiment_id, self.cell = store, store.client, experiment_id, cell
        self.earlier = [
            run for run in alike if (run.info.experiment_id, run.info.run_name) == (experiment_id, cell.name)
        ]
        cut_off = [run for run in self.earlier if is_running(run) or run.data.tags.get(RESUMABLE) == "true"]
        self.continued = cut_off[-1] if cut_off else None

    def open(self, fit: Outcome, search: Search | None, source: Record | None) -> None:
        """With a `source`, it is to be a copy of that run."""
        from mlflow.entities import Param

        tags, params = _tags(self.cell, fit, search), _params(self.cell)
        if source is not None:
            tags = {key: value for key, value in tags.items() if key.removeprefix(TAG) in _OF_ITS_PLACE} | _inherited(
                source
            )
            params = {key: value for key, value in source.params.items() if key != "variant"} | {
                key: value for key, value in params.items() if key in ("label", "variant", "preset")
            }
        tags |= {WORK: work_tag(self.store), HEARTBEAT: str(time.time())}
        self.notes, self.beaten_at = fit.notes, time.monotonic()
        if self.continued is None:
            self.id = self.client.create_run(self.experiment_id, tags=tags, run_name=self.cell.name).info.run_id
        else:
            self.id = self.continued.info.run_id
            self.client.update_run(self.id, "RUNNING")
            self._tag(tags | {f"{TAG}reason": "", RESUMABLE: "false", _NOTE: ""})
            # A param cannot be changed, and the threads or the devices may have been.
            params = {key: value for key, value in params.items() if key not in self.continued.data.params}
        self.client.log_batch(self.id, params=[Param(key, str(value)[:_LONGEST_TEXT]) for key, value in params.items()])
        self.log(fit.metrics)
        for run in self.earlier:
            if run.info.run_id != self.id:
                self.client.set_tag(run.info.run_id, CURRENT, "false")

    def log(self, metrics: Mapping[str, float]) -> None:
        """Values with no curve go to step 0, where the UI draws them as bars and not as lone dots."""
        logged = {} if self.continued is None else self.continued.data.metrics
        log_metrics(self.client, self.id, {name: value for name, value in metrics.items() if logged.get(name) != value})

    def log_curves(self, points: Sequence[tuple[Measured, int]]) -> None:
        """With the times at which they were measured, by which MLflow knows those that it already has."""
        from mlflow.entities import Metric

        metrics = [
            Metric(metric_name(name), v, at, point.step) for point, at in points for name, v in point.metrics.items()
        ]
        if metrics:
            self.client.log_batch(self.id, metrics=metrics)
        if time.monotonic() - self.beaten_at > BEAT_EVERY:
            self.client.set_tag(self.id, HEARTBEAT, time.time())
            self.beaten_at = time.monotonic()

    def close(self, outcome: Outcome, folder: Path) -> Record:
        setup = self.cell.setup
        self.store.patiently(lambda: _write_provenance(self.cell, folder))
        self.client.log_artifacts(self.id, str(folder))
        if (score := outcome.metrics.get("score")) is not None and self.cell.is_trial:
            self.log({"trial/score": score, "cost/seconds": outcome.metrics["cost/seconds"]})
        elif score is not None:
            self.log(outcome.metrics | {f"{setup.column}/{setup.metric}": score})
        reason, notes = outcome.reason[:_LONGEST_TEXT], [*setup.notes, *self.notes, *outcome.notes]
        about = [reason, f"{setup.dataset}: {TRIAL}." if setup.sample else "", *notes]
        tags = {
            _NOTE: "\n".join(f"    {line[:_LONGEST_TEXT]}" for line in about[:7] if line),  # as code
            f"{TAG}notes": _notes(notes),
            f"{TAG}hardware": outcome.hardware,
            f"{TAG}reason": reason,
            RESUMABLE: "true" * outcome.stopped,
        }
        return self.end(outcome.status, {key: value for key, value in tags.items() if value})

    def end(self, status: str, tags: Mapping[str, str]) -> Record:
        """The status is written last, so a run that says finished is whole."""
        self._tag({**tags, f"{TAG}status": status})
        self.client.set_terminated(self.id, MLFLOW_STATUS[status])
        return Record.of(self.client.get_run(self.id))

    def _tag(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        self.client.log_batch(self.id, tags=[RunTag(*tag) for tag in tags.items()])


def _inherited(source: Record) -> dict[str, str]:
    tags = {TAG + key: value for key, value in source.tags.items() if key not in (*_OF_ITS_PLACE, "resumable")}
    origin = source.tags.get("reused_from", source.run_id)
    return tags | {f"{TAG}reused_from": origin, _NOTE: f"    a copy of the run {origin}"}


def _params(cell: Cell) -> dict[str, Any]:
    setup, contender = cell.setup, cell.contender
    options = {f"options.{choice.mixer.name}": choice.options for choice in contender.pattern if choice.options}
    return flattened({**cell.settings, **(options if len(contender.pattern) == 1 else {})}) | {
        "task": setup.task.name,
        "mixer": contender.mixer,
        "label": contender.label,
        "seed": cell.seed,
        **({} if setup.fold is None else {"fold": setup.fold}),
        **({"variant": setup.variant} if setup.variant else {}),
        "preset": setup.preset,
        "dataset": f"{setup.dataset} (sample data)" if setup.sample else setup.dataset,
        "split": _trial_split(setup.samples) if cell.is_trial else setup.split,
    }


def _trial_split(samples: Mapping[str, int]) -> str:
    return "val" if {"val", "test"} <= samples.keys() else "held-out train"


def _tags(cell: Cell, fit: Outcome, search: Search | None) -> dict[str, str]:
    setup, contender = cell.setup, cell.contender
    tags = {
        "format": str(FORMAT),
        "kind": "trial" if cell.is_trial else "final",
        "status": "running",
        "current": json.dumps(not cell.is_trial),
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
        "needs": _notes(fit.needs),
        "auto_seeds": "true" * setup.auto_seeds,
        "implementation": fit.implementation,
        "notes": _notes(setup.notes),
        "samples": json.dumps(setup.samples),
        "departures": json.dumps(setup.departures),
        "family": setup.family,
        "changes": json.dumps(cell.changes),
        "match": setup.budget.measure if setup.budget else "",
        "search": json.dumps(search._asdict()) if search else "",
        "margin": json.dumps(setup.margin) if setup.margin else "",
        "version.task": setup.task.version,
        "version.mixer": "+".join(choice.mixer.version for choice in contender.pattern),
        **library_versions(),
    }
    return {TAG + key: value for key, value in tags.items() if value}


def _notes(notes: Sequence[str]) -> str:
    """As many as fit into a tag. All of them are in config.json."""
    text = json.dumps([note[:_LONGEST_TEXT] for note in notes], ensure_ascii=False)
    return text if len(text) <= 5000 else _notes(notes[:-1])


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"mixmatrix": __version__, "python": platform.python_version()}
    return {
        f"version.{name}": value for name, value in (versions | {name: version(name) for name in _LIBRARIES}).items()
    }


def _write_provenance(cell: Cell, folder: Path) -> None:
    """The whole configuration, and the source of each plugin as the cell ran it."""
    setup, pattern = cell.setup, cell.contender.pattern
    config = {
        "task": {"name": setup.task.name, "version": setup.task.version},
        "preset": setup.preset,
        "label": cell.contender.label,
        "pattern": [{"name": c.mixer.name, "version": c.mixer.version, "options": c.options} for c in pattern],
        "seed": cell.seed,
        "data": {"name": setup.dataset, "fingerprint": setup.fingerprint, "scored": setup.split, "notes": setup.notes},
        "settings": cell.settings,
        "changes": cell.changes,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, default=repr))
    for snapshot in (setup.task, *(choice.mixer for choice in pattern)):
        if snapshot.folder is not None:
            junk = shutil.ignore_patterns("__pycache__")
            shutil.copytree(snapshot.folder, folder / "source", ignore=junk, dirs_exist_ok=True)


def metric_name(name: str) -> str:
    """MLflow takes few characters in a name, and no odd path."""
    parts = [re.sub(r"[^\w\- .]", "_", part).strip(".") for part in name.split("/")]
    return "/".join(part for part in parts if part)[:250] or "_"
