"""Keep a plugin's runs after an edit that changed no result, once that has been checked on every run's weights.

The stored code and the edited code each load a run's weights in a process of their own (`behaviour.py`). If they agree
on every run, each run gets a *twin*: a copy under the identity that the edited code gives. The originals stay as they
were, and stop being current.
"""

import functools
import json
import pickle
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mixmatrix.console import say
from mixmatrix.cores import usable_cores
from mixmatrix.devices import using_threads
from mixmatrix.errors import CheckFailed, UsageError, unknown_name
from mixmatrix.matrix.cell.checkpoint import load_checkpoint
from mixmatrix.matrix.cell.folder import save_atomically
from mixmatrix.matrix.events import Emit, Event, Outcome
from mixmatrix.matrix.plan.cells import MixerConfig, cell_identity
from mixmatrix.matrix.plan.matrix_file import MixerEntry
from mixmatrix.matrix.plan.rows import make_rows
from mixmatrix.matrix.processes import PRELOAD, Work, run_in_processes, start_server
from mixmatrix.matrix.store.connection import CHECKPOINT_FILE, Store
from mixmatrix.matrix.store.copies import copy_files, create_twin
from mixmatrix.matrix.store.liveness import close_dead_runs
from mixmatrix.matrix.store.records import CURRENT, FINAL_STATUSES, TAG, Record, metric_name, read_records
from mixmatrix.matrix.store.writer import option_params
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.plugins.loader import load_plugins
from mixmatrix.registry.plugins.snapshots import plugins_in, write_source
from mixmatrix.trained.behaviour import first_difference, observe
from mixmatrix.trained.saved_model import open_saved_model

NOTE = "trained with earlier code, which was checked to compute the same; its times and MACs are that code's"
_REPLACED_FILES = (CHECKPOINT_FILE, "config.json", "source")


class _Candidate(NamedTuple):
    run: Record
    row: MixerConfig  # as the edited code gives it
    folder: Path  # holds the twin's own files


def keep_runs(
    store: Store, matrix: str | None, mixer: str, plugins: Sequence[str], data: Mapping[str, list[str]], scratch: Path
) -> list[Record]:
    """Check the runs of the mixer from before its last edit, give each a twin, and return those runs.

    Args:
        data: for any task whose data has moved, the places where its data sets lie now.

    Raises:
        CheckFailed: if the edit changes anything. The store is then left as it was.
    """
    store.require_writable()
    experiment_id = store.experiment(matrix).experiment_id
    close_dead_runs(store)
    runs = [run for run in read_records(store, experiment_id) if not run.is_trial]
    start_server(list({run.task for run in runs}), [*PRELOAD, __name__])
    problems = load_plugins(plugins).problems
    if problems:
        raise UsageError(problems[0])

    candidates = _candidates(runs, mixer, scratch)
    finished = [candidate for candidate in candidates if candidate.run.status == "finished"]
    for number, candidate in enumerate(finished, 1):
        run = candidate.run
        last_known_place = [run.tags["data_path"]] if "data_path" in run.tags else []
        _check(store, candidate, plugins, [*data.get(run.task, ()), *last_known_place])
        say(f"[{number}/{len(finished)}] {run.title}: the same")

    # A label has one version at a time, so all its other runs leave the comparison.
    new_identity_of = {candidate.run.label: candidate.row.identity for candidate in candidates}
    kept_cells = {_cell_of(candidate.run) for candidate in candidates}
    for run in runs:
        has_other_code = run.label in new_identity_of and run.mixer_identity != new_identity_of[run.label]
        if run.current and (has_other_code or _cell_of(run) in kept_cells):
            store.client.set_tag(run.run_id, CURRENT, "false")
    for candidate in candidates:
        _write_twin(store, candidate)
    return [candidate.run for candidate in candidates]


def _cell_of(run: Record) -> tuple[object, ...]:
    return run.column, run.task_identity, run.label, run.seed, run.fold


def _candidates(runs: Sequence[Record], mixer: str, scratch: Path) -> list[_Candidate]:
    """Return the runs to keep in every row that has the mixer."""
    by_label = defaultdict(list)
    for run in runs:
        if mixer in run.mixer.split("+"):
            by_label[run.label].append(run)
    if not by_label:
        known = {name for run in runs for name in run.mixer.split("+")}
        raise UsageError(f"this matrix has no run of that mixer: {unknown_name('mixer', mixer, known)}")
    if MIXERS.get(mixer).built_in:
        raise UsageError(f"{mixer} is a built-in; keep is for a plugin that you have edited")

    task_now = {run.column: run.task_identity for run in runs if run.current}
    candidates = []
    for own_runs in by_label.values():
        if any(run.status == "running" for run in own_runs):
            raise UsageError(f"{own_runs[0].label} is being trained; stop that command first")
        in_present_columns = [
            run for run in own_runs if task_now.get(run.column, run.task_identity) == run.task_identity
        ]
        candidates += _candidates_in_row(in_present_columns, scratch)
    if not candidates:
        raise UsageError(f"there is nothing to keep: no finished run of {mixer} lacks one with its present code")
    return candidates


def _candidates_in_row(runs: Sequence[Record], scratch: Path) -> list[_Candidate]:
    """Return the row's runs with its last code before the present one, except where the present one has a result."""
    runs = sorted((run for run in runs if "request" in run.tags), key=lambda run: run.current)
    if not runs:
        return []
    [row], _ = make_rows([MixerEntry(**json.loads(runs[-1].tags["request"])["mixer"])], {}, scratch)
    older = [run for run in runs if run.mixer_identity != row.identity and run.status == "finished"]
    if not older:
        return []

    done = {_cell_of(run) for run in runs if run.mixer_identity == row.identity and run.status in FINAL_STATUSES}
    of_that_code = [run for run in runs if run.mixer_identity == older[-1].mixer_identity and _cell_of(run) not in done]
    by_cell = {_cell_of(run): run for run in sorted(of_that_code, key=lambda run: run.status in FINAL_STATUSES)}

    # A seed that failed or diverged has no weights. It goes with the others, so that no verdict rests on survivors.
    checked_columns = {run.column for run in by_cell.values() if run.status == "finished"}
    kept = [run for run in by_cell.values() if run.column in checked_columns and run.status != "interrupted"]
    return [_Candidate(run, row, scratch / run.run_id / "twin") for run in kept]


def _check(store: Store, candidate: _Candidate, plugins: Sequence[str], places: Sequence[str]) -> None:
    """Compare the stored code with the edited code on one run's weights, and leave the twin's files in its folder."""
    run, row, twin = candidate
    twin.mkdir(parents=True)
    work = twin.parent
    old_checkpoint = store.artifact(run.run_id, CHECKPOINT_FILE, work)
    old_source = store.artifact(run.run_id, "source", work)

    # The twin's checkpoint and configuration name the edited code, with the options that it has.
    pattern = row.with_changes(run.changes).pattern
    layers = [{"version": layer.snapshot.version, "options": layer.all_options} for layer in pattern]
    layers = json.loads(json.dumps(layers, default=repr))
    checkpoint = load_checkpoint(old_checkpoint)
    for saved_mixer in checkpoint["mixers"].values():
        saved_mixer |= layers[saved_mixer["site"]["layer"] % len(layers)]
    save_atomically(twin / CHECKPOINT_FILE, checkpoint)
    config = json.loads(store.artifact(run.run_id, "config.json", work).read_text())
    config["pattern"] = [old | new for old, new in zip(config["pattern"], layers, strict=True)]
    (twin / "config.json").write_text(json.dumps(config, indent=2))

    sides = {
        "stored": functools.partial(_observe_stored_code, old_checkpoint, old_source, places, work / "stored"),
        "edited": functools.partial(_observe, twin / CHECKPOINT_FILE, plugins, places, work / "edited", twin),
    }

    def handle(index: int, event: Event) -> None:
        if isinstance(event, Outcome) and event.status != "finished":
            raise CheckFailed(f"{run.title} fails with the {list(sides)[index]} code: {event.reason}")

    run_in_processes([Work(side, work / f"{name}.txt") for name, side in sides.items()], handle, usable_cores())
    difference = first_difference(*(pickle.loads((work / name).read_bytes()) for name in sides))
    if difference:
        raise CheckFailed(f"the edit changes {run.title}: {difference}")


def _observe_stored_code(checkpoint: Path, source: Path, places: Sequence[str], output: Path, emit: Emit) -> Outcome:
    sys.dont_write_bytecode = True  # the source may lie in the store itself
    return _observe(checkpoint, plugins_in(source), places, output, None, emit)


def _observe(
    checkpoint: Path, plugins: Sequence[str], places: Sequence[str], output: Path, twin: Path | None, emit: Emit
) -> Outcome:
    """Write what the plugins do with the checkpoint to `output`, and their source into the folder `twin`."""
    with open_saved_model(checkpoint, None, None, plugins) as saved, using_threads(1):
        if saved.warnings:  # the loaded code is not the one that the checkpoint names
            raise UsageError(f"{saved.warnings[0]}; only an edit to a mixer can be kept")
        output.write_bytes(pickle.dumps(observe(saved, places)))
        if twin:
            write_source(saved.snapshots, twin / "source")
    return Outcome("finished")


def _write_twin(store: Store, candidate: _Candidate) -> None:
    run, row, folder = candidate
    original = store.client.get_run(run.run_id)
    own_tags = {
        "identity": cell_identity(run.task_identity, row.identity, run.seed, run.fold),
        "contender": row.identity,
        "description": row.description,
        "version.mixer": "+".join(snapshot.version for snapshot in row.snapshots),
        "kept_from": run.run_id,
        "notes": json.dumps(list(dict.fromkeys([*run.notes, NOTE])), ensure_ascii=False),
        "current": "true",
    }
    tags = original.data.tags | {TAG + key: value for key, value in own_tags.items()}
    params = {key: value for key, value in original.data.params.items() if not key.startswith("options.")}
    params |= {metric_name(key): str(value) for key, value in option_params(row.with_changes(run.changes)).items()}

    # No command reads a run that lacks its format, so the twin appears whole or not at all.
    run_format = tags.pop(f"{TAG}format")
    twin_id = create_twin(store, original, store, run.experiment_id, tags, params)
    is_checked = run.status == "finished"
    copy_files(store, run.run_id, store, twin_id, without=_REPLACED_FILES if is_checked else ())
    if is_checked:
        store.log_artifacts(twin_id, folder)
    store.client.set_tag(twin_id, f"{TAG}format", run_format)
