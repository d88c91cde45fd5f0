"""Fit each mixer's error against its size over a sweep, and say whether its gap to the baseline grows or shrinks.

The fit is the power law error = a * size^b, by least squares on the logarithms. The error is the score where a lower
one is better, and 1 - score where a higher one is. Each seed gets a fit of its own, so the exponent's interval is over
the seeds, and exponents are compared seed by seed, as scores are for a verdict.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from mixmatrix.matrix.plan.rows import parse_values
from mixmatrix.matrix.store.records import Record
from mixmatrix.report.entries import Entries, Entry
from mixmatrix.report.stats import ALPHA, MIN_SEEDS, Estimate, estimate, holm, p_not_zero

AXES: dict[str, Callable[[Record], float | None]] = {"params": lambda run: run.parameters, "macs": lambda run: run.macs}
MIN_SIZES, MIN_SPAN = 3, 2  # for a fit: the number of sizes, and the largest over the smallest
MIN_SIZES_TO_EXTRAPOLATE, MIN_SPAN_TO_EXTRAPOLATE = 4, 4
EXTRAPOLATION = 2  # times the largest size


class Prediction(NamedTuple):
    size: float
    score: float
    low: float
    high: float


@dataclass
class Fit:
    """One mixer's power law over one sweep, against one of `AXES`."""

    sweep: str  # the task, with any swept settings that are not the model's
    family: str  # keeps apart the sweeps of one task that differ in other settings
    row: str
    axis: str
    entries: list[Entry]  # from the smallest model to the largest
    sizes: np.ndarray
    log_errors: np.ndarray  # [seeds, sizes]
    seeds: list[int]
    trend: str = ""  # of the gap to the baseline; see `_judge_trends`

    @property
    def lines(self) -> np.ndarray:
        """Each seed's exponent and log a, as [2, seeds]."""
        return np.polyfit(np.log(self.sizes), self.log_errors.T, 1)

    @property
    def exponent(self) -> Estimate:
        return estimate(self.lines[0])

    def log_error_at(self, size: float) -> float:
        return float(np.polyval(self.lines.mean(1), np.log(size)))

    def score_at(self, size: float) -> float:
        return self._as_score(self.log_error_at(size))

    @property
    def prediction(self) -> Prediction | None:
        """The score beyond the largest size, or None if too few sizes, or too close ones, would have to carry it.

        The interval is that of a new point on a line through the sizes' means, so it widens where the law fits badly.
        """
        n, x = len(self.sizes), np.log(self.sizes)
        if len(set(self.sizes)) < MIN_SIZES_TO_EXTRAPOLATE or self.sizes[-1] < MIN_SPAN_TO_EXTRAPOLATE * self.sizes[0]:
            return None
        size = float(EXTRAPOLATION * self.sizes[-1])
        residuals = self.log_errors.mean(0) - np.polyval(self.lines.mean(1), x)
        leverage = 1 + 1 / n + (np.log(size) - x.mean()) ** 2 / np.square(x - x.mean()).sum()
        half_width = special.stdtrit(n - 2, 1 - ALPHA / 2) * np.sqrt(np.square(residuals).sum() / (n - 2) * leverage)
        low, high = sorted(self._as_score(self.log_error_at(size) + sign * half_width) for sign in (-1, 1))
        return Prediction(size, self.score_at(size), low, high)

    def _as_score(self, log_error: float) -> float:
        error = float(np.exp(log_error))
        return max(1 - error, 0) if self.entries[0].example.higher_is_better else error


class Scaling(NamedTuple):
    fits: list[Fit]
    refusals: list[str]  # for each mixer that has a sweep over sizes and no fit


def fit_scaling(entries: Entries, baseline: str) -> Scaling:
    """Fit every mixer over every sweep that changes the size of its model."""
    fits, refusals = [], []
    for (sweep, family, row), swept in _sweeps(entries).items():
        if len({entry.example.parameters for entry in swept if entry.example.parameters}) < 2:
            continue
        for axis in AXES:
            fit = _fit(sweep, family, row, axis, swept)
            if isinstance(fit, Fit):
                fits.append(fit)
            elif axis == "params":
                refusals.append(f"{row} has no scaling fit on {sweep}: {fit}")
                break
    _judge_trends(fits, baseline)
    return Scaling(fits, refusals)


def _sweeps(entries: Entries) -> dict[tuple[str, str, str], list[Entry]]:
    """Group each row's entries that differ only in swept settings of the model."""
    columns = {entry.column: entry.example for entry in entries.values()}
    sweeps = defaultdict(list)
    for entry in entries.values():
        run = columns[entry.column]
        if run.family:
            others = [
                f"{key}={value}" for key, value in parse_values(run.variant).items() if not key.startswith("model.")
            ]
            sweep = f"{run.task}[{','.join(others)}]" if others else run.task
            sweeps[sweep, run.family, entry.row].append(entry)
    return sweeps


def _fit(sweep: str, family: str, row: str, axis: str, entries: Sequence[Entry]) -> Fit | str:
    """Return the fit, or the reason why there is none."""
    if any(entry.unfinished for entry in entries):
        return "some of its runs have no score"
    size_of = {id(entry): AXES[axis](entry.example) or 0 for entry in entries}
    entries = sorted(entries, key=lambda entry: size_of[id(entry)])
    sizes = np.array([size_of[id(entry)] for entry in entries], float)
    if sizes[0] == 0 or len(set(sizes)) < MIN_SIZES or sizes[-1] < MIN_SPAN * sizes[0]:
        return f"it needs {MIN_SIZES} sizes, the largest at least {MIN_SPAN} times the smallest"

    seeds = sorted(set.intersection(*(set(entry.by_seed) for entry in entries)))
    scores = np.array([[entry.by_seed[seed] for entry in entries] for seed in seeds])
    errors = 1 - scores if entries[0].example.higher_is_better else scores
    if not seeds or (errors <= 0).any():
        return "a power law needs one seed at every size, and an error above zero"
    return Fit(sweep, family, row, axis, entries, sizes, np.log(errors), seeds)


def _judge_trends(fits: Sequence[Fit], baseline: str) -> None:
    """Test each fit's exponent against the baseline's. Holm's correction is over all the fits of one mixer."""
    of_the_baseline = {(fit.sweep, fit.family, fit.axis): fit for fit in fits if fit.row == baseline}
    tested = defaultdict(list)
    for fit in fits:
        other = of_the_baseline.get((fit.sweep, fit.family, fit.axis))
        if other is None or other is fit:
            continue
        differences, _ = _paired_lines(fit, other)
        if len(differences) < MIN_SEEDS:
            fit.trend = f"a trend needs {MIN_SEEDS} seeds"
        elif max(fit.sizes[0], other.sizes[0]) >= min(fit.sizes[-1], other.sizes[-1]):
            fit.trend = "their sizes do not overlap"
        else:
            tested[fit.row].append((fit, other, p_not_zero(differences)))

    for tests in tested.values():
        for (fit, other, _), p_value in zip(tests, holm([p_value for *_, p_value in tests]), strict=True):
            fit.trend = _describe_gap(fit, other) if p_value < ALPHA else "no change is shown"


def _describe_gap(fit: Fit, baseline: Fit) -> str:
    """Compare the two errors at equal size, at both ends of the range that the fits share.

    The mixer counts as ahead or behind at an end only if the gap's interval there leaves out zero.
    """
    ends = max(fit.sizes[0], baseline.sizes[0]), min(fit.sizes[-1], baseline.sizes[-1])
    differences = _paired_lines(fit, baseline)
    small, large = (estimate(np.expm1(np.polyval(differences, np.log(size)))) for size in ends)
    sides = [np.sign(gap.mean) if abs(gap.mean) > (gap.half_width or 0) else 0 for gap in (small, large)]
    gains = large.mean < small.mean
    if sides[0] * sides[1] < 0:
        trend = "it overtakes" if gains else "it is overtaken"
    elif sum(sides) < 0:
        trend = f"its lead {'grows' if gains else 'shrinks'}"
    elif sum(sides) > 0:
        trend = f"its deficit {'shrinks' if gains else 'grows'}"
    else:
        trend = f"it {'gains' if gains else 'loses'} ground"
    before, after = (f"{gap.mean:+.1%} ± {gap.half_width:.1%}" for gap in (small, large))
    return f"{trend}: in error, from {before} to {after}"


def _paired_lines(fit: Fit, baseline: Fit) -> np.ndarray:
    """Return the differences of the exponents and of log a, as [2, seeds], for the seeds that both fits have."""
    _, own, theirs = np.intersect1d(fit.seeds, baseline.seeds, return_indices=True)
    return fit.lines[:, own] - baseline.lines[:, theirs]
