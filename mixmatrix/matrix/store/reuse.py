"""Decide which cells need no training, and which earlier runs stay in the comparison.

A cell's *identity* is a hash of all that can change its score (see `plan/cells.py`).

A cell is *finished* if its own matrix has a run with the cell's identity. It is *reused* if another matrix has one, or
another label does: that run is then copied, so that every experiment is complete by itself.

Runs that differ in data, settings or a mixer's code must never meet in one table, so the older ones stop being
*current*. They stay in the store (see `earlier.py`), and become current again when their matrix is run again.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mixmatrix.matrix.events import PreflightResult
from mixmatrix.matrix.plan.cells import DATA_SET, Cell, Pair
from mixmatrix.matrix.plan.rows import parse_values
from mixmatrix.matrix.store.connection import Refused, Store
from mixmatrix.matrix.store.copies import copy_files, copy_metrics
from mixmatrix.matrix.store.earlier import Change, changes_behind
from mixmatrix.matrix.store.records import (
    CURRENT,
    FINAL_STATUSES,
    TAG,
    Record,
    as_records,
    metric_name,
    metric_prefix,
    read_records,
)
from mixmatrix.matrix.store.writer import RunWriter, planned_record

_RANKING_METRICS = ("scaled/", "reach/", "overall/")  # these depend on the other runs of a matrix, and are not copied


def finished_runs(cells: Sequence[Cell], own_runs: Sequence[Record]) -> dict[Cell, Record]:
    """Return the run of each cell that has finished or diverged under the same column and label."""
    ended = {(run.column, run.label, run.identity): run for run in own_runs if run.status in FINAL_STATUSES}
    keys = {cell: (*cell.pair, cell.identity) for cell in cells}
    return {cell: ended[key] for cell, key in keys.items() if key in ended}


def under_their_present_names(cells: Sequence[Cell], own_runs: Sequence[Record]) -> list[Cell]:
    """Keep a data set in the column that it has, when it is given with other sets than before, or alone."""

    def without_data_set(variant: str) -> dict[str, str]:
        return {key: value for key, value in parse_values(variant).items() if key != DATA_SET}

    planned = {cell.task.column for cell in cells}
    elsewhere = {run.task_identity: run for run in own_runs if run.current and run.column not in planned}
    present = {run.column for run in own_runs if run.current}
    twin_of = {}
    for task in {cell.task.column: cell.task for cell in cells if cell.task.column not in present}.values():
        run = elsewhere.get(task.identity)
        if run and without_data_set(run.variant) == without_data_set(task.variant):
            twin_of[task.column] = elsewhere.pop(task.identity)

    renamed = {}
    for cell in cells:
        task = cell.task
        if id(task) not in renamed and twin_of:
            columns = [twin_of[name].column if name in twin_of else name for name in task.request["columns"]]
            variant = twin_of[task.column].variant if task.column in twin_of else task.variant
            renamed[id(task)] = replace(task, variant=variant, request={**task.request, "columns": columns})
    return [replace(cell, task=renamed.get(id(cell.task), cell.task)) for cell in cells]


def reusable_runs(cells: Sequence[Cell], runs: Sequence[Record]) -> dict[Cell, Record]:
    """Return a finished run for each cell whose identity has one, under any label."""
    finished = {run.identity: run for run in runs if run.status == "finished"}
    return {cell: finished[cell.identity] for cell in cells if cell.identity in finished}


def runs_in_any_matrix(store: Store, cells: Sequence[Cell]) -> list[Record]:
    """Return every run in the store that has the task, settings and data of one of these cells."""
    experiment_ids = store.matrix_ids()
    records = []
    for identity in dict.fromkeys(cell.task.identity for cell in cells):
        # The tag `setup` holds a run's task identity.
        records += as_records(store.runs(experiment_ids, {f"{TAG}setup": identity}))
    return records


def still_valid(runs: Sequence[Record], cells: Sequence[Cell], shapes: Mapping[Pair, str]) -> list[Record]:
    """Drop the runs that have the identity of one of these cells, and yet had another model than the cell would train.

    That happens in two ways. A mixer's weights may now have other shapes, for instance because the mixer reads its
    size from the environment. Or a mixer looks at all samples of a pass together, and the pass now has another size.

    Args:
        shapes: the hash of the weights' shapes that the preflight found, for the pairs that have had one.
    """
    cell_of = {(cell.task.identity, cell.mixer.identity): cell for cell in cells if cell.seed == cells[0].seed}

    def is_valid(run: Record) -> bool:
        cell = cell_of.get((run.task_identity, run.mixer_identity))
        if cell is None:
            return True
        expected = {"shapes": shapes.get(cell.pair), "pass_size": str(cell.task.pass_size)}
        # A run has the tag `pass_size` only if its mixer depends on that, and old runs have neither tag.
        return all(run.tags[tag] == value for tag, value in expected.items() if value and tag in run.tags)

    return [run for run in runs if is_valid(run)]


def copy_run(store: Store, source: Record, copy: RunWriter) -> Record:
    """Give an opened run the metrics and the artifacts of a finished one, and end it."""
    task = copy.cell.task

    # The metric that is named after the source's column gets the name of the copy's column.
    headline = metric_name(f"{metric_prefix(source.column)}/{source.metric}")
    names = [name for name in source.metrics if name != headline and not name.startswith(_RANKING_METRICS)]
    copy_metrics(store, source.run_id, store, copy.id, names)
    if headline in source.metrics:
        copy.log({f"{metric_prefix(task.column)}/{task.metric}": source.metrics[headline]})
    copy_files(store, source.run_id, store, copy.id)
    return copy.end("finished", {})


def tag_current_runs(
    store: Store, experiment_id: str, cells: Sequence[Cell], shapes: Mapping[Pair, str]
) -> list[Change]:
    """Tag the runs that can be compared with these cells as current. Return the changes that have put any out."""
    runs = [run for run in read_records(store, experiment_id) if not run.is_trial]
    current = _comparable_runs(cells, still_valid(runs, cells, shapes))
    changed = [run for run in runs if run.current != (run.run_id in current)]
    for run in changed:
        with contextlib.suppress(Refused):  # the run has just been deleted, or belongs to another user
            store.client.set_tag(run.run_id, CURRENT, "false" if run.current else "true")

    left = {run.run_id for run in changed if run.current}
    if not left:
        return []
    cell_of = {cell.pair: cell for cell in cells}
    present = [planned_record(cell, PreflightResult(shapes=shapes.get(pair, "")), {}) for pair, cell in cell_of.items()]
    present += [run for run in runs if run.run_id in current]
    return changes_behind([run for run in runs if run.run_id in left], runs, present)


def _comparable_runs(cells: Sequence[Cell], runs: Sequence[Record]) -> set[str]:
    """Return the id of one run for each column, label, seed and fold."""
    # A column or a label means what these cells say. If they do not have it, it keeps its present meaning.
    task_of = {run.column: run.task_identity for run in runs if run.current}
    task_of |= {cell.task.column: cell.task.identity for cell in cells}
    mixer_of = {run.label: run.mixer_identity for run in runs if run.current}
    mixer_of |= {cell.mixer.label: cell.mixer.identity for cell in cells}

    # A run with a result outranks a running one, which outranks a failed one. Among equals the latest wins.
    chosen = {}
    for run in sorted(runs, key=lambda run: (run.status in FINAL_STATUSES, run.status == "running")):
        if task_of.get(run.column) == run.task_identity and mixer_of.get(run.label) == run.mixer_identity:
            chosen[run.column, run.label, run.seed, run.fold] = run.run_id
    return set(chosen.values())
