"""Pack a matrix for a colleague: its runs as a store of their own, its plugins, and a matrix file that adds to them."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from mixmatrix.errors import UsageError
from mixmatrix.matrix.plan.matrix_file import AUTO
from mixmatrix.matrix.plan.repeat import matrix_files
from mixmatrix.matrix.store.connection import BASELINE_TAG, CHECKPOINT_FILE, DEFAULT_FOLDER, Store
from mixmatrix.matrix.store.copies import copy_files, create_twin
from mixmatrix.matrix.store.liveness import HEARTBEAT, WORK, close_dead_runs
from mixmatrix.matrix.store.plugins import is_built_in
from mixmatrix.matrix.store.records import TAG, Record, as_records
from mixmatrix.registry.plugins.snapshots import merge_sources
from mixmatrix.tasks.common.readers.cache import with_progress

PLUGINS_FOLDER = "plugins"
_UNDER_WAY = ("running", "interrupted")  # these runs go on from a work folder, which stays here
_HEADER = """\
# In this folder, `mixmatrix report` and `mixmatrix ui` show the results, and run none of the plugins' code.
# `mixmatrix run {file} --seeds N` runs that code, and trains the seeds that are missing.
"""


def pack(store: Store, matrix: str | None, path: Path | None, with_weights: bool) -> tuple[Path, list[str]]:
    """Write the pack as a zip file or a folder, whole or not at all. Return its path, and notes for the user."""
    experiment = store.experiment(matrix)
    path = path or Path("".join(c if c.isalnum() else "-" for c in experiment.name) + ".zip")
    is_zip = path.suffix.lower() == ".zip"
    if path.suffix and not is_zip:
        raise UsageError(f"a pack is a .zip file or a folder with no suffix, and not {path}")
    if os.path.lexists(path):
        raise UsageError(f"{path} exists; remove it, or name another with -o")

    close_dead_runs(store)
    runs = store.runs([experiment.experiment_id])
    records = as_records(runs)
    ended = [record for record in records if record.status not in _UNDER_WAY]
    if not ended:
        raise UsageError(f"the matrix {experiment.name!r} has no run that has ended, so there is nothing to pack")

    try:
        with tempfile.TemporaryDirectory(prefix=".mixmatrix-", dir=path.parent) as scratch:
            folder = Path(scratch, "pack", path.stem)
            folder.mkdir(parents=True)
            ended_ids = {record.run_id for record in ended}
            packed = [run for run in runs if run.info.run_id in ended_ids]
            _copy_runs(store, experiment, packed, Store(folder / DEFAULT_FOLDER), with_weights)
            current = [record for record in ended if record.current]
            notes = _write_plugins(store, current, folder / PLUGINS_FOLDER, Path(scratch))
            notes += _write_matrix_files(experiment.name, current, folder)
            whole = shutil.make_archive(str(Path(scratch, "archive")), "zip", folder.parent) if is_zip else folder
            os.rename(whole, path)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from error
    return path, [_contents(records, ended, with_weights), *notes]


def _copy_runs(store: Store, experiment: Any, runs: Iterable[Any], target: Store, with_weights: bool) -> None:
    """Copy the runs one by one. A copy of the database would hold the store's other matrices too."""
    experiment_id = target.begin_matrix(experiment.name)
    if BASELINE_TAG in experiment.tags:
        target.client.set_experiment_tag(experiment_id, BASELINE_TAG, experiment.tags[BASELINE_TAG])

    twin_of = {}
    kept_from = {}
    for run in with_progress(runs, "packing"):
        tags = {key: value for key, value in run.data.tags.items() if key not in (WORK, HEARTBEAT)}
        twin_id = twin_of[run.info.run_id] = create_twin(store, run, target, experiment_id, tags, run.data.params)
        copy_files(store, run.info.run_id, target, twin_id, without=() if with_weights else [CHECKPOINT_FILE])
        kept_from[twin_id] = tags.get(f"{TAG}kept_from")
    for twin_id, original in kept_from.items():
        if original in twin_of:
            target.client.set_tag(twin_id, f"{TAG}kept_from", twin_of[original])


def _write_plugins(store: Store, runs: Sequence[Record], folder: Path, scratch: Path) -> list[str]:
    """Put the source of all the runs' plugins into one folder. Return a note for each file that they disagree on."""
    sources = []
    covered: set[str] = set()
    for run in reversed(runs):
        versions = {run.tags.get("version.task", ""), *run.tags.get("version.mixer", "").split("+")}
        of_plugins = {version for version in versions if not is_built_in(version)}
        if of_plugins - covered and "source" in [file.path for file in store.client.list_artifacts(run.run_id)]:
            covered |= of_plugins
            (scratch / run.run_id).mkdir()
            sources.append(store.artifact(run.run_id, "source", scratch / run.run_id))
    return [
        f"The runs used several versions of {file}, and {PLUGINS_FOLDER}/ has the latest. With it, the mixers of the "
        "others are trained anew."
        for file in (merge_sources(sources, folder) if sources else ())
    ]


def _write_matrix_files(name: str, runs: Sequence[Record], folder: Path) -> list[str]:
    """Write `matrix.yaml`, and further files if one cannot say it all. Return notes on what they need or lack."""
    notes = []
    known = [run for run in runs if "request" in run.tags]
    if len(known) < len(runs):
        notes.append(f"{len(runs) - len(known)} runs do not say how they were asked for, so no file adds to them.")

    for number, keys in enumerate(matrix_files([json.loads(run.tags["request"]) for run in known]), 1):
        own_runs = [run for run in known if run.task in keys["tasks"]]
        seeds = AUTO if any(run.auto_seeds for run in own_runs) else 1 + max(run.seed for run in own_runs)
        plugins = {"plugins": [PLUGINS_FOLDER]} if (folder / PLUGINS_FOLDER).exists() else {}
        file = "matrix.yaml" if number == 1 else f"matrix-{number}.yaml"

        text = io.StringIO()
        YAML().dump({"name": name, "store": DEFAULT_FOLDER, **plugins, "seeds": seeds, **keys}, text)
        (folder / file).write_text(_HEADER.format(file=file) + text.getvalue(), encoding="utf-8")
        if number > 1:
            notes.append(f"{file} has further columns of {', '.join(keys['tasks'])}, which ran on other terms.")
        for task, places in keys.get("data", {}).items():
            notes.append(f"The data of {task} is not packed. To add seeds, {file} needs {' and '.join(places)}.")
    return notes


def _contents(records: Sequence[Record], packed: Sequence[Record], with_weights: bool) -> str:
    earlier = sum(not run.current and not run.is_trial for run in packed)
    text = f"Packed {len(packed)} runs, {'with' if with_weights else 'without'} their weights."
    if earlier:
        text += f" {earlier} of them are no longer current, and hold their own plugins' source."
    if len(packed) < len(records):
        text += f" {len(records) - len(packed)} unfinished runs are left out."
    return text
