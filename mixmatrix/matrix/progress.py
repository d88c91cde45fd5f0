"""Tell the user how a matrix stands while it trains: the time that is left, and each task's scores once it has them."""

from collections.abc import Hashable, Mapping, Sequence

from mixmatrix.matrix.events import PreflightResult
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.store.records import Record

OVERHEAD_SECONDS = 1  # to start a cell and to log it


def expected_seconds(cell: Cell, preflight: PreflightResult, first_step: int = 0) -> float | None:
    """Return how long the cell will take from this step on, or None if its preflight did not time it."""
    if preflight.timing is None:
        return None
    return (cell.steps - first_step) * preflight.timing.step + preflight.timing.scoring + OVERHEAD_SECONDS


def duration_text(seconds: float) -> str:
    """Write a duration in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{max(seconds, 1):,.0f} s"


class TimeLeft:
    """Estimates the rest of a matrix. The cells that have finished correct the preflight's timing of the others.

    Args:
        expected: the seconds that each piece of work should take.
        slots: how many run at once.
    """

    def __init__(self, expected: Mapping[Hashable, float], slots: int) -> None:
        self.expected, self.slots = expected, slots
        self.share_left = dict.fromkeys(expected, 1.0)
        self.taken: dict[Hashable, float] = {}  # seconds, by the work that has been trained to its end

    def advance(self, work: Hashable, share_done: float) -> None:
        if work in self.share_left:
            self.share_left[work] = 1 - share_done

    def end(self, work: Hashable, training_seconds: float | None) -> None:
        if self.share_left.pop(work, None) is not None and training_seconds:
            self.taken[work] = training_seconds + OVERHEAD_SECONDS

    @property
    def seconds(self) -> float:
        correction = sum(self.taken.values()) / sum(self.expected[work] for work in self.taken) if self.taken else 1
        rests = [correction * self.expected[work] * share for work, share in self.share_left.items()]
        return max([sum(rests) / self.slots, *rests])  # the matrix cannot end before its longest cell does

    def __str__(self) -> str:
        return f"about {duration_text(self.seconds)} left" if self.share_left else ""


def standings(ended: Cell, cells: Sequence[Cell], records: Mapping[Cell, Record]) -> str | None:
    """If `ended` was the last cell of its task and seed, return a line with their scores, the best first."""
    group = [cell for cell in cells if cell.task is ended.task and cell.seed == ended.seed]
    if len(group) < 2 or any(cell not in records for cell in group):
        return None
    task, runs = ended.task, [records[cell] for cell in group]
    scored = [run for run in runs if run.score is not None]
    scored.sort(key=lambda run: run.score or 0, reverse=task.higher_is_better)
    results = [f"{run.label} {run.score:.4f}{'*' if run.marks else ''}" for run in scored]
    results += [f"{run.label} {run.status}" for run in runs if run.score is None]

    terms = [f"seed {ended.seed}"]
    if task.fold is not None:
        terms.append(f"fold {task.fold}")
    if task.is_sample_data:
        terms.append("sample data")
    arrow = "↑" if task.higher_is_better else "↓"
    return f"{task.column}, {task.metric} {arrow} ({', '.join(terms)}): {', '.join(results)}"
