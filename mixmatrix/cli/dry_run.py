"""`mixmatrix run --dry-run`."""

from collections.abc import Sequence

from mixmatrix.cli.output import console, table
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.devices import train_of
from mixmatrix.matrix.estimate import SCORING, STEP
from mixmatrix.matrix.runner import Runner
from mixmatrix.matrix.sweeps import worded
from mixmatrix.matrix.work.folder import CellFolder
from mixmatrix.matrix.work.journal import JournalReader


def list_cells(runner: Runner) -> int:
    """Returns the exit status."""
    cells, times = table("cell", "data", "parameters", "state", "time"), []
    for cell in runner.cells:
        seconds = None
        if record := runner.finished.get(cell) or runner.reused.get(cell):
            parameters = float(record.parameters or 0)
            state = f"{record.status} earlier" + f", in the run {record.run_id}" * (cell in runner.reused)
            state += f": {record.reason}" if record.reason else ""
        else:
            fit, done = runner.fits[cell.pair].outcome, _steps_done(runner, cell)
            parameters, state = fit.metrics.get("cost/parameters", 0), f"{fit.status}: {fit.reason}"
            if fit.status == "finished":
                what = f"to go on from about step {done}" if done else "to train"
                state = "; ".join([what, *filter(None, [worded(fit.changes)]), *fit.marks])
                times.append(seconds := _seconds(runner, cell, done))
        dataset = cell.setup.dataset + (" (sample data)" if cell.setup.sample else "")
        cells.add_row(cell.title, dataset, f"{parameters:,.0f}" if parameters else "", state, _worded(seconds))
    console().print(cells)
    if trials := [trial for grid in runner.trials(runner.pending).values() for trial in grid]:
        console().print(f"Before these, up to {len(trials)} trials choose the learning rates.")
    if times:
        console().print(_total(runner, times + [_seconds(runner, trial, 0) for trial in trials]), soft_wrap=True)
    return int(any(fit.outcome.status == "failed" for fit in runner.fits.values()))


def _steps_done(runner: Runner, cell: Cell) -> int:
    folder = CellFolder(runner.store.work / cell.identity)
    steps = [measured.step for measured, _ in JournalReader(folder.journal).news()]
    return steps[-1] if steps and folder.checkpoint.exists() else 0


def _seconds(runner: Runner, cell: Cell, done: int) -> float | None:
    measured = runner.fits[cell.pair].outcome.metrics
    steps = train_of(cell).total_steps(cell.setup.samples["train"])
    return (steps - done) * measured[STEP] + measured[SCORING] if STEP in measured else None


def _total(runner: Runner, times: Sequence[float | None]) -> str:
    known = [seconds for seconds in times if seconds is not None]
    missing = f" {len(times) - len(known)} cells could not be timed, and are left out." * (len(known) < len(times))
    if runner.placement.on_slurm:
        return f"About {_worded(sum(known))} of one core here; a node's GPU will differ greatly.{missing}"
    longest = max([sum(known) / len(runner.placement.lanes.gpus), *known])
    return f"About {_worded(longest)} in all, {runner.placement}, judging by a few passes of each model.{missing}"


def _worded(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = next(
        (unit for unit in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * unit[1]), ("s", 1)
    )
    return f"{max(seconds / size, 1):,.0f} {unit}"
