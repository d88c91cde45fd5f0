"""`mixmatrix run`."""

from mixmatrix.api import run_and_publish
from mixmatrix.cli.output import command_name, console, table, ui_command
from mixmatrix.matrix.progress import say
from mixmatrix.matrix.runner import Runner, prepared
from mixmatrix.matrix.spec import Matrix
from mixmatrix.matrix.sweeps import worded
from mixmatrix.report.comparison import compare
from mixmatrix.report.table import print_table
from mixmatrix.report.views import current_records


def run_command(matrix: Matrix, dry_run: bool, debug: bool) -> int:
    """Returns the exit status."""
    with prepared(matrix, debug) as runner:
        if dry_run:
            _list_cells(runner)
            return int(any(fit.outcome.status == "failed" for fit in runner.fits.values()))
        records = run_and_publish(runner)
    # With every seed that the store has of these pairs, so that asking for fewer cannot hide one.
    current = current_records(runner.store, runner.store.experiment(matrix.experiment))
    order = {pair: index for index, pair in enumerate(dict.fromkeys(cell.pair for cell in runner.cells))}
    shown = sorted(
        (r for r in current if (r.column, r.label) in order), key=lambda r: (order[r.column, r.label], r.seed)
    )
    print_table(compare(matrix.experiment, shown, matrix.baseline), console())
    if others := len(current) - len(shown):
        say(f"\nThis matrix holds {others} more runs. `{command_name()} report` judges all of them together.")
    say(f"\nCompare the runs in MLflow: {ui_command(runner.store)}")
    return int(any(record.status in ("failed", "diverged") for record in records))


def _list_cells(runner: Runner) -> None:
    cells = table("cell", "data", "parameters", "state")
    for cell in runner.cells:
        if record := runner.finished.get(cell):
            parameters, state = float(record.parameters or 0), f"{record.status} earlier"
        else:
            fit = runner.fits[cell.pair].outcome
            parameters = fit.metrics.get("cost/parameters", 0)
            state = (
                "; ".join(["to train", *filter(None, [worded(fit.changes)]), *fit.marks])
                if fit.status == "finished"
                else f"{fit.status}: {fit.reason}"
            )
        dataset = cell.setup.dataset + (" (sample data)" if cell.setup.sample else "")
        cells.add_row(cell.title, dataset, f"{parameters:,.0f}" if parameters else "", state)
    console().print(cells)
    if trials := [trial for grid in runner.trials(runner.pending).values() for trial in grid]:
        console().print(f"Before these, up to {len(trials)} trials choose the learning rates.")
