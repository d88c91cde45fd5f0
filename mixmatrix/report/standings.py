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

    def __call__(self, score: float) -> float:
        return (score - self.control) / (self.baseline - self.control)


@dataclass
class Standing:
    row: str
    lacks: list[str]  # columns that count, and in which it has no result; it is then not ranked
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
            scales[column] = Scale(bottom.score.mean, top.score.mean)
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
    floors = {
        column: min(
            [0, *(scale(s) for (_, at), place in places.items() if at == column for s in place.by_seed.values())]
        )
        for column, scale in scales.items()
    }

    def scaled(row: str, column: str) -> dict[int, float]:
        """A seed that failed or diverged counts as the control, or as the column's worst run if that is lower."""
        place = places.get((row, column))
        if place is None or place.folds != places[baseline, column].folds:
            return {}
        lost = dict.fromkeys(place.lost_seeds, floors[column])
        return {seed: scales[column](score) for seed, score in place.by_seed.items()} | lost

    standings, reference = [], [scaled(baseline, column) for column in scales]
    for row in rows:
        own = [scaled(row, column) for column in scales]
        pairs = list(zip(own, reference, strict=True))
        differences = [np.array([a[seed] - b[seed] for seed in a if seed in b]) for a, b in pairs]
        standing = Standing(row, [column for column, each in zip(scales, differences, strict=True) if not len(each)])
        if not standing.lacks:
            ahead = weighted_estimate(differences, weights)
            level = float(np.dot(weights, [np.mean(list(each.values())) for each in reference]))
            chances = [probability_of_improvement(*(np.array(list(each.values())) for each in pair)) for pair in pairs]
            standing.scaled = Estimate(level + ahead.mean, None if row == baseline else ahead.half_width)
            standing.improvement = None if row == baseline else float(np.dot(weights, chances))
            standing.lost = sum(len(places[row, column].lost_seeds) for column in scales)
        standings.append(standing)

    means = [standing.scaled.mean for standing in standings if standing.scaled]
    for standing in standings:
        standing.rank = standing.scaled and 1 + sum(mean > standing.scaled.mean for mean in means)
    return sorted(standings, key=lambda standing: standing.rank or len(rows) + 1)
