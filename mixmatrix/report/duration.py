"""Estimate how long a matrix will take, from the preflight's timing of each model."""

from mixmatrix.matrix.cell.folder import CellFolder, JournalReader
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.plan.matrix_file import AUTO, FIRST_LOOK, LAST_LOOK
from mixmatrix.matrix.progress import duration_text, expected_seconds
from mixmatrix.matrix.runner import Runner


def expected_duration(runner: Runner) -> str:
    """Say in a sentence or two how long the pending cells will take. Under `--seeds auto`, give both extremes."""
    cells = [cell for cell in runner.pending if runner.preflights[cell.pair].passed]
    trials = [trial for group in runner.needed_trials().values() for trial in group]
    times = [seconds_left(runner, cell) for cell in (*trials, *cells)]
    known_times = [seconds for seconds in times if seconds is not None]

    # Cells run side by side, but the matrix cannot end before its longest cell does.
    workers = 1 if runner.placement.on_slurm else len(runner.placement.slots.gpus)
    total = max([sum(known_times) / workers, *known_times])
    if runner.placement.on_slurm:
        text = f"About {duration_text(total)} of one core here; a node's GPU will differ greatly."
    else:
        text = f"About {duration_text(total)} in all, {runner.placement}, judging by a few passes of each model."

    if runner.matrix.seeds == AUTO:
        one_seed = sum(_seconds(runner, cell, 0) or 0 for cell in runner.cells if cell.seed == 0) / workers
        longest = duration_text(total + (LAST_LOOK - FIRST_LOOK) * one_seed)
        text += f" That is for {FIRST_LOOK} seeds; it is {longest} if every comparison needs {LAST_LOOK}."
    if len(known_times) < len(times):
        text += f" {len(times) - len(known_times)} cells could not be timed, and are left out."
    return text


def steps_done(runner: Runner, cell: Cell) -> int:
    """Return roughly the step from which the cell will resume, or 0 if it has no checkpoint."""
    folder = CellFolder(runner.store.work / cell.identity)
    steps = [measured.step for measured, _ in JournalReader(folder.journal).read_new()]
    return steps[-1] if steps and folder.checkpoint.exists() else 0


def seconds_left(runner: Runner, cell: Cell) -> float | None:
    """Return how long the cell will still take, or None if it could not be timed."""
    return _seconds(runner, cell, steps_done(runner, cell))


def _seconds(runner: Runner, cell: Cell, first_step: int) -> float | None:
    # A pair with nothing to train has had no preflight, so the time that its finished run took serves instead.
    if cell.pair not in runner.preflights:
        return (runner.finished | runner.reused)[cell].metrics.get("cost/seconds")
    return expected_seconds(cell, runner.preflights[cell.pair], first_step)
