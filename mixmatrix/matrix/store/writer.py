"""Write a cell as an MLflow run. `records.py` reads runs back."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixmatrix import __version__
from mixmatrix.errors import without_credentials
from mixmatrix.matrix.events import Measured, Outcome, PreflightResult
from mixmatrix.matrix.plan.cells import Cell, MixerConfig
from mixmatrix.matrix.plan.repeat import repeat_command, request_of
from mixmatrix.matrix.store.connection import Refused, Store
from mixmatrix.matrix.store.liveness import HEARTBEAT, HEARTBEAT_SECONDS, WORK, is_running, work_tag
from mixmatrix.matrix.store.records import (
    COMMAND,
    CURRENT,
    FORMAT,
    GOES_ON,
    MLFLOW_STATUS,
    NOTE_TAG,
    PLACE,
    RESUMABLE,
    TAG,
    TRIAL,
    Place,
    Record,
    metric_name,
    metric_prefix,
    name_tags,
    shown_status,
)
from mixmatrix.registry.plugins.snapshots import write_source
from mixmatrix.validation import flattened

EXTRAS = f"{TAG}extras"  # a hash that says which further measures the run has

# The tags that a copy has by its own matrix.
_NOT_COPIED = ("status", "current", "family", "departures", "auto_seeds", "request", "command")
_DROPPED = ("resumable", "kept_from", "place")  # tags that a copy does not have
_LIBRARIES = ("torch", "torchvision", "pytorch-lightning", "torchmetrics", "mlflow", "timm", "transformers", "numpy")
_MAX_TEXT, _MAX_TAG = 1000, 5000  # characters
_MAX_NOTE_LINES = 7


class RunWriter:
    """Writes the MLflow run of a cell that is under way. Every write can be repeated, so a command may die at any time.

    Args:
        runs_of_cell: the store's runs that have the cell's identity. If one in this experiment was cut off, it is
            continued, and no new run is created.
    """

    def __init__(self, store: Store, experiment_id: str, cell: Cell, runs_of_cell: Sequence[Any]) -> None:
        self.store, self.client, self.experiment_id, self.cell = store, store.client, experiment_id, cell
        self.earlier = [
            run for run in runs_of_cell if run.info.experiment_id == experiment_id and run.info.run_name == cell.name
        ]
        cut_off = [run for run in self.earlier if is_running(run) or run.data.tags.get(RESUMABLE) == "true"]
        self.continued = cut_off[-1] if cut_off else None
        self.id = ""  # until the run is opened

    def open(
        self, preflight: PreflightResult, search: Mapping[str, Any] | None, source: Record | None, place: Place
    ) -> None:
        """Create or continue the run, and write what is known before training.

        Args:
            preflight: what the preflight found.
            search: what tuning found, if the cell was tuned.
            source: a finished run of which this one is to be a copy.
            place: where a new run stands among its matrix's.
        """
        from mlflow.entities import Param

        tags, params = _tags(self.cell, preflight, search), _params(self.cell)
        if source is not None:
            tags, params = _as_copy_of(source, tags, params)
        tags |= {WORK: work_tag(self.store), HEARTBEAT: str(time.time())}
        self.preflight_notes = preflight.notes
        self.last_heartbeat = time.monotonic()

        if self.continued is None:
            tags[PLACE] = json.dumps(place)
            self.id = self.client.create_run(self.experiment_id, tags=tags, run_name=self.cell.name).info.run_id
        else:
            self.id = self.continued.info.run_id
            self.client.update_run(self.id, "RUNNING")
            self.store.set_tags(self.id, tags | {f"{TAG}reason": "", RESUMABLE: "false", NOTE_TAG: ""})
            # MLflow refuses to change a param, and the threads or the devices may differ in this attempt.
            params = {key: value for key, value in params.items() if key not in self.continued.data.params}
        self.client.log_batch(self.id, params=[Param(key, str(value)[:_MAX_TEXT]) for key, value in params.items()])
        self.log(preflight.metrics)
        if not self.cell.is_trial:
            _store_command(self.store, self.cell, self.id)

        if source is None and preflight.passed:  # write a file now, to find out before training if the store takes none
            with tempfile.TemporaryDirectory(prefix="mixmatrix-") as folder:
                _write_config(self.cell, Path(folder))
                self.store.log_artifacts(self.id, Path(folder))
        for run in self.earlier:
            if run.info.run_id != self.id:
                self.client.set_tag(run.info.run_id, CURRENT, "false")

    def log(self, metrics: Mapping[str, float]) -> None:
        """Log values that have no curve. They go to step 0, where the UI draws them as bars and not as lone dots."""
        logged = self.continued.data.metrics if self.continued else {}
        new = {name: value for name, value in metrics.items() if logged.get(metric_name(name)) != value}
        log_metrics(self.client, self.id, new)

    def log_curves(self, measurements: Sequence[tuple[Measured, int]]) -> None:
        """Log measurements with the times at which they were taken. By those, MLflow skips any that it already has."""
        points = [
            (name, value, timestamp, measured.step)
            for measured, timestamp in measurements
            for name, value in measured.metrics.items()
        ]
        if points:
            _log_points(self.client, self.id, points)
        if time.monotonic() - self.last_heartbeat > HEARTBEAT_SECONDS:
            self.client.set_tag(self.id, HEARTBEAT, time.time())
            self.last_heartbeat = time.monotonic()

    def close(self, outcome: Outcome, artifacts: Path) -> Record:
        """Write the cell's files, its score and its notes, and end the run."""
        task = self.cell.task
        self.store.with_retries(lambda: _write_provenance(self.cell, artifacts))
        self.store.log_artifacts(self.id, artifacts)

        score = outcome.metrics.get("score")
        if score is not None and self.cell.is_trial:
            self.log({"trial/score": score, "cost/seconds": outcome.metrics["cost/seconds"]})
        elif score is not None:
            self.log(outcome.metrics | {f"{metric_prefix(task.column)}/{task.metric}": score})

        status = shown_status(outcome.status, outcome.reason)
        reason = outcome.reason[:_MAX_TEXT]
        if status == "interrupted":
            reason += f"; {GOES_ON}"
        notes = [*task.notes, *self.preflight_notes, *outcome.notes]
        sample_warning = f"{task.dataset}: {TRIAL}." if task.is_sample_data else ""
        has_extras = any(name.startswith("extra/") for name in outcome.metrics)
        tags = {
            NOTE_TAG: _as_code([reason, sample_warning, *notes][:_MAX_NOTE_LINES]),
            f"{TAG}notes": _json_list(notes),
            f"{TAG}hardware": outcome.hardware,
            f"{TAG}implementation": outcome.kernels,  # the preflight saw only the plain forms
            f"{TAG}reason": reason,
            RESUMABLE: "true" if outcome.stopped else "",
            EXTRAS: task.extras if has_extras else "",
        }
        return self.end(status, {key: value for key, value in tags.items() if value})

    def postpone(self, preflight: PreflightResult, refusal: Refused) -> Record:
        """Leave the cell for a later command, after the store has refused a write. The run says so, if it can."""
        reason = f"{refusal}; nothing is lost, and {GOES_ON}"
        tags = {f"{TAG}status": "interrupted", f"{TAG}reason": reason, RESUMABLE: "true", NOTE_TAG: _as_code([reason])}
        if self.id:
            with contextlib.suppress(Refused):
                self.store.set_tags(self.id, tags)
                self.client.set_terminated(self.id, MLFLOW_STATUS["interrupted"])
        # The record is not read back from the store, which may have refused the run's params.
        record = planned_record(self.cell, preflight, tags)
        return replace(record, run_id=self.id, experiment_id=self.experiment_id)

    def end(self, status: str, tags: Mapping[str, str]) -> Record:
        """Write the status. It comes after all else, so that a run that says it is finished is whole."""
        self.store.set_tags(self.id, {**tags, f"{TAG}status": status})
        self.client.set_terminated(self.id, MLFLOW_STATUS[status])
        return Record.of(self.client.get_run(self.id))


def _store_command(store: Store, cell: Cell, run_id: str) -> None:
    command = repeat_command(cell, run_id, without_credentials(store.given) if store.given else None)
    if len(command) <= _MAX_TAG:  # MLflow would cut a longer one short
        store.client.set_tag(run_id, COMMAND, command)


def note_moved_data(store: Store, cell: Cell, run: Record) -> None:
    """Tell a run that finished earlier where its cell has found its data, if that is another place than it knows."""
    path = cell.settings["data"]["path"]
    if path is None or path == run.tags.get("data_path", run.params.get("data.path")) or not run.run_id:
        return
    request = _tags(cell, PreflightResult(), None).get(f"{TAG}request")
    with contextlib.suppress(Refused):  # the run has just been deleted, or belongs to another user
        store.set_tags(run.run_id, {f"{TAG}data_path": path} | ({f"{TAG}request": request} if request else {}))
        _store_command(store, cell.with_changes(run.changes), run.run_id)


def log_metrics(client: Any, run_id: str, metrics: Mapping[str, float], step: int = 0) -> None:
    """Log metrics under any names. A name that MLflow would refuse is changed, and a tag keeps the original."""
    now = int(1000 * time.time())
    _log_points(client, run_id, [(name, value, now, step) for name, value in metrics.items()])


def _log_points(client: Any, run_id: str, points: Sequence[tuple[str, float, int, int]]) -> None:
    """Each point is a name, a value, a time in milliseconds and a step."""
    from mlflow.entities import Metric, RunTag

    names = {name for name, *_ in points}
    tags = [RunTag(key, name[:_MAX_TEXT]) for key, name in name_tags(names).items()]
    client.log_batch(run_id, metrics=[Metric(metric_name(name), *rest) for name, *rest in points], tags=tags)


# What a run holds


def planned_record(cell: Cell, preflight: PreflightResult, further_tags: Mapping[str, str]) -> Record:
    """Return the record that the cell's run will have when it is opened."""
    params = {key: str(value)[:_MAX_TEXT] for key, value in _params(cell).items()}
    return Record.from_parts("", "", params, {}, {**_tags(cell, preflight, None), **further_tags})


def _params(cell: Cell) -> dict[str, Any]:
    task, mixer = cell.task, cell.mixer
    values = flattened(cell.settings) | option_params(cell.sized_mixer)
    params = {metric_name(key): value for key, value in values.items()}

    split = task.split
    if cell.is_trial:
        split = "val" if {"val", "test"} <= task.samples.keys() else "held-out train"
    dataset = f"{task.dataset} (sample data)" if task.is_sample_data else task.dataset
    params.update(task=task.name, mixer=mixer.name, label=mixer.label, seed=cell.seed)
    params.update(preset=task.preset, dataset=dataset, split=split)
    if task.fold is not None:
        params["fold"] = task.fold
    if task.variant:
        params["variant"] = task.variant
    return params


def option_params(mixer: MixerConfig) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for index, layer in enumerate(mixer.pattern):
        owner = layer.name if len(mixer.pattern) == 1 else f"{index}.{layer.name}"
        values |= {f"options.{owner}.{name}": value for name, value in layer.all_options.items()}
    return values


def _tags(cell: Cell, preflight: PreflightResult, search: Mapping[str, Any] | None) -> dict[str, str]:
    task, mixer = cell.task, cell.mixer
    request = json.dumps(request_of(cell), default=repr)
    tags = {
        "format": str(FORMAT),
        "kind": "trial" if cell.is_trial else "final",
        "status": "running",
        "current": json.dumps(not cell.is_trial),
        "identity": cell.identity,
        "setup": task.identity,
        "contender": mixer.identity,
        "description": mixer.description[:_MAX_TEXT],
        "metric": task.metric,
        "higher_is_better": json.dumps(task.higher_is_better),
        "sample_data": json.dumps(task.is_sample_data),
        "data_fingerprint": task.fingerprint,
        "marks": json.dumps(preflight.marks),
        "bridges": json.dumps(preflight.bridges),
        "needs": _json_list(preflight.needs),
        "auto_seeds": "true" if task.auto_seeds else "",
        "shapes": preflight.shapes,
        "pass_size": str(task.pass_size) if preflight.depends_on_pass_size else "",
        "implementation": preflight.implementation,
        "notes": _json_list(task.notes),
        "samples": json.dumps(task.samples),
        "departures": json.dumps(task.departures),
        "family": task.family,
        "changes": json.dumps(cell.changes),
        "match": task.budget.measure if task.budget else "",
        "search": json.dumps(search) if search else "",
        "margin": json.dumps(task.margin) if task.margin else "",
        "request": request if len(request) <= _MAX_TAG else "",
        "version.task": task.snapshot.version,
        "version.mixer": "+".join(snapshot.version for snapshot in mixer.snapshots),
        **library_versions(),
    }
    return {TAG + key: value for key, value in tags.items() if value}


def _as_copy_of(source: Record, tags: dict[str, str], params: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the source's tags and params, except for those that place a run in its own matrix."""
    origin = source.tags.get("reused_from", source.run_id)
    copied_tags = {TAG + key: value for key, value in source.tags.items() if key not in (*_NOT_COPIED, *_DROPPED)}
    copied_tags |= {key: value for key, value in tags.items() if key.removeprefix(TAG) in _NOT_COPIED}
    copied_tags |= {f"{TAG}reused_from": origin, NOTE_TAG: _as_code([f"a copy of the run {origin}"])}
    copied_params = {key: value for key, value in source.params.items() if key != "variant"}
    copied_params |= {key: value for key, value in params.items() if key in ("label", "variant", "preset")}
    return copied_tags, copied_params


def _as_code(lines: Sequence[str]) -> str:
    """Indent the lines as a Markdown code block, so that the UI shows a user's text as plain text."""
    return "\n".join(f"    {line[:_MAX_TEXT]}" for line in lines if line)


def _json_list(texts: Sequence[str]) -> str:
    """Return as many of the texts as fit into one tag. All the notes about the data are in config.json too."""
    encoded = json.dumps([text[:_MAX_TEXT] for text in texts], ensure_ascii=False)
    return encoded if len(encoded) <= _MAX_TAG else _json_list(texts[:-1])


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"version.mixmatrix": __version__, "version.python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # some are optional
            versions[f"version.{name}"] = importlib.metadata.version(name)
    return versions


def _write_provenance(cell: Cell, folder: Path) -> None:
    """Write the whole configuration, and the source of each plugin as the cell ran it."""
    _write_config(cell, folder)
    shutil.rmtree(folder / "source", ignore_errors=True)  # an earlier attempt's plugins may have lain elsewhere
    write_source(cell.snapshots, folder / "source")


def _write_config(cell: Cell, folder: Path) -> None:
    task = cell.task
    pattern = [
        {"name": layer.name, "version": layer.snapshot.version, "options": layer.all_options}
        for layer in cell.sized_mixer.pattern
    ]
    config = {
        "task": {"name": task.name, "version": task.snapshot.version},
        "preset": task.preset,
        "label": cell.mixer.label,
        "pattern": pattern,
        "seed": cell.seed,
        "data": {"name": task.dataset, "fingerprint": task.fingerprint, "scored": task.split, "notes": task.notes},
        "settings": cell.settings,
        "changes": cell.changes,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, default=repr))
