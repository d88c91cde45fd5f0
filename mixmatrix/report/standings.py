"""Scores of unlike tasks on one scale, where the control is 0 and the baseline is 1, and their mean for each mixer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mixmatrix.report.grid import Place
from mixmatrix.report.inference import (
    FEWEST_SEEDS,
    LEVEL,
    Estimate,
    p_above_zero,
    probability_of_improvement,
    weighted_estimate,
)
from mixmatrix.report.verdicts import gains

Places = Mapping[tuple[str, str], Place]


class Scale(NamedTuple):
    control: float
    baseline: float
    lost: float = 0  # what a seed that failed or diverged counts as: the control, or the worst run if that is lower

    def __call__(self, score: float) -> float:
        return (score - self.control) / (self.baseline - self.control)


@dataclass
class Standing:
    row: str
    lacks: list[str]  # columns that count, and in which it lacks any of the baseline's runs; it is then not ranked
    scaled: Estimate | None = None
    improvement: float | None = None  # the probability that a run of it beats one of the baseline
    lost: int = 0  # seeds that failed or diverged
    rank: int | None = None


def scales_of(
    places: Places, columns: Sequence[str], baseline: str, control: str
) -> tuple[dict[str, Scale], list[str]]:
    """Of the columns where the baseline beats the control, and those where it does not."""
    scales, blunt = {}, []
    for column in columns:
        top, bottom = places.get((baseline, column)), places.get((control, column))
        if not (top and bottom and top is not bottom and top.score and bottom.score and top.folds == bottom.folds):
            continue
        gain = gains(top, bottom)
        is_ahead = (top.score.mean - bottom.score.mean) * (1 if top.example.higher_is_better else -1) > 0
        is_tested = len(gain) >= FEWEST_SEEDS and np.ptp(gain) > 0
        if is_ahead and not (is_tested and p_above_zero(gain) >= LEVEL):
            scale = Scale(bottom.score.mean, top.score.mean)
            scores = [score for (_, at), place in places.items() if at == column for score in place.by_seed.values()]
            scales[column] = scale._replace(lost=min(0, *(scale(score) for score in scores)))
        else:
            blunt.append(column)
    return scales, blunt


def standings_of(places: Places, rows: Sequence[str], scales: Mapping[str, Scale], baseline: str) -> list[Standing]:
    """The best first. Every task weighs the same, and its variants share that weight."""
    if not scales:
        return []
    task_of = {column: places[baseline, column].example.task for column in scales}
    variants = Counter(task_of.values())
    weights = [1 / (len(variants) * variants[task_of[column]]) for column in scales]

    def scaled(row: str, column: str) -> dict[int, float]:
        place, scale = places.get((row, column)), scales[column]
        if place is None or place.folds != places[baseline, column].folds:
            return {}
        return {seed: scale(score) for seed, score in place.by_seed.items()} | dict.fromkeys(
            place.lost_seeds, scale.lost
        )

    standings, reference = [], [scaled(baseline, column) for column in scales]
    for row in rows:
        pairs = list(zip((scaled(row, column) for column in scales), reference, strict=True))
        standing = Standing(row, [column for column, (a, b) in zip(scales, pairs, strict=True) if b.keys() - a.keys()])
        if not standing.lacks and not any(places[row, column].by_seed for column in scales):
            standing.lacks = list(scales)
        if not standing.lacks:
            values = [(np.array(list(a.values())), np.array(list(b.values()))) for a, b in pairs]
            ahead = weighted_estimate([np.array([a[seed] - b[seed] for seed in b]) for a, b in pairs], weights)
            mean = float(np.dot(weights, [ours.mean() for ours, _ in values]))
            standing.scaled = Estimate(mean, None if row == baseline else ahead.half_width)
            if row != baseline and min(len(theirs) for _, theirs in values) >= FEWEST_SEEDS:  # one pair says 0 or 1
                standing.improvement = float(np.dot(weights, [probability_of_improvement(*pair) for pair in values]))
            standing.lost = sum(len(places[row, column].lost_seeds) for column in scales)
        standings.append(standing)

    means = [standing.scaled.mean for standing in standings if standing.scaled]
    for standing in standings:
        standing.rank = standing.scaled and 1 + sum(mean > standing.scaled.mean for mean in means)
    return sorted(standings, key=lambda standing: standing.rank or len(rows) + 1)
