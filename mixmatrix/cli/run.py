"""`mixmatrix run`: train a matrix and print its comparison, or with `--dry-run` only list its cells.

`report/` is imported once the matrix has been checked, so that a typo is answered before torch and scipy load.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixmatrix.cli.output import command_line, console, new_table
from mixmatrix.console import say
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.plan.rows import format_values
from mixmatrix.matrix.progress import duration_text
from mixmatrix.matrix.runner import Runner, prepared


def run_command(file: Path | None, flags: Mapping[str, Any], dry_run: bool, debug: bool) -> int:
    """Run the matrix, and return the exit status."""
    with prepared(file, flags, debug, estimates=dry_run) as runner:
        if dry_run:
            return _list_cells(runner)

        from mixmatrix.report.auto_seeds import run_matrix

        records = run_matrix(runner)
    _publish_and_print(runner)
    return int(any(record.status in ("failed", "diverged", "interrupted") for record in records))


def _publish_and_print(runner: Runner) -> None:
    from mixmatrix.report.comparison import compare
    from mixmatrix.report.mlflow_results import publish
    from mixmatrix.report.terminal import print_comparison

    matrix = runner.matrix
    whole = publish(runner.store, matrix.experiment)
    current = whole.records

    # Show this command's pairs with every seed that the store has of them, so that asking for fewer cannot hide one.
    pairs = dict.fromkeys(cell.pair for cell in runner.cells)
    position_of = {pair: position for position, pair in enumerate(pairs)}
    shown = [record for record in current if (record.column, record.label) in pairs]
    shown.sort(key=lambda record: (position_of[record.column, record.label], record.seed))
    say("")
    print_comparison(replace(compare(matrix.experiment, shown, matrix.baseline), changes=whole.changes), console())

    others = len(current) - len(shown)
    if others:
        report = command_line("report", runner.store)
        say(f"\nThis matrix holds {others} more runs. `{report}` judges all of them together.")
    say(f"\nCompare the runs in MLflow: {command_line('ui', runner.store)}")


def _list_cells(runner: Runner) -> int:
    """Print what a run would do with each cell and how long that would take. Return the exit status."""
    from mixmatrix.report.duration import expected_duration

    table = new_table("cell", "data", "parameters", "state", "time")
    for cell in runner.cells:
        dataset = f"{cell.task.dataset} (sample data)" if cell.task.is_sample_data else cell.task.dataset
        parameters, state, duration = _describe_cell(runner, cell)
        table.add_row(cell.title, dataset, f"{parameters:,.0f}" if parameters else "", state, duration)
    console().print(table)

    trials = sum(len(group) for group in runner.needed_trials().values())
    if trials:
        console().print(f"Before these, up to {trials} trials choose the learning rates.")
    preflights = runner.preflights.values()
    if any(result.passed for result in preflights):
        console().print(expected_duration(runner), soft_wrap=True)
    return int(any(result.failure and result.failure.status == "failed" for result in preflights))


def _describe_cell(runner: Runner, cell: Cell) -> tuple[float | None, str, str]:
    """Return a cell's number of parameters, its state, and the time that it still needs."""
    from mixmatrix.report.duration import seconds_left, steps_done

    record = runner.finished.get(cell) or runner.reused.get(cell)
    if record:
        state = f"{record.status} earlier"
        if cell in runner.reused:
            state += f", in the run {record.run_id}"
        if record.reason:
            state += f": {record.reason}"
        return record.parameters, state, ""

    preflight = runner.preflights[cell.pair]
    parameters = preflight.metrics.get("cost/parameters")
    if preflight.failure:
        return parameters, f"{preflight.failure.status}: {preflight.failure.reason}", ""

    step = steps_done(runner, cell)
    parts = [f"to go on from about step {step}" if step else "to train"]
    if preflight.changes:
        parts.append(format_values(preflight.changes))
    seconds = seconds_left(runner, cell)
    return parameters, "; ".join([*parts, *preflight.marks]), "" if seconds is None else duration_text(seconds)
