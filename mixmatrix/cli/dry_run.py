"""`mixmatrix run --dry-run`."""

from mixmatrix.cli.output import console, table
from mixmatrix.matrix.duration import as_duration, expected_duration, seconds_left, steps_done
from mixmatrix.matrix.runner import Runner
from mixmatrix.matrix.sweeps import worded


def list_cells(runner: Runner) -> int:
    """Returns the exit status."""
    cells = table("cell", "data", "parameters", "state", "time")
    for cell in runner.cells:
        seconds = None
        if record := runner.finished.get(cell) or runner.reused.get(cell):
            parameters = float(record.parameters or 0)
            state = f"{record.status} earlier" + f", in the run {record.run_id}" * (cell in runner.reused)
            state += f": {record.reason}" if record.reason else ""
        else:
            fit, done = runner.fits[cell.pair].outcome, steps_done(runner, cell)
            parameters, state = fit.metrics.get("cost/parameters", 0), f"{fit.status}: {fit.reason}"
            if fit.status == "finished":
                what = f"to go on from about step {done}" if done else "to train"
                state = "; ".join([what, *filter(None, [worded(fit.changes)]), *fit.marks])
                seconds = seconds_left(runner, cell)
        dataset = cell.setup.dataset + (" (sample data)" if cell.setup.sample else "")
        duration = "" if seconds is None else as_duration(seconds)
        cells.add_row(cell.title, dataset, f"{parameters:,.0f}" if parameters else "", state, duration)
    console().print(cells)
    if trials := [trial for grid in runner.trials(runner.pending).values() for trial in grid]:
        console().print(f"Before these, up to {len(trials)} trials choose the learning rates.")
    if any(fit.outcome.status == "finished" for fit in runner.fits.values()):
        console().print(expected_duration(runner), soft_wrap=True)
    return int(any(fit.outcome.status == "failed" for fit in runner.fits.values()))
