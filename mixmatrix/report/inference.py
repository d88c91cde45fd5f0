"""The statistics, on plain numbers. They take seeds to be independent, and paired differences to be about normal."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

LEVEL = 0.05  # the chance of any wrong verdict about one mixer, over all its tasks and looks
POWER = 0.8
FEWEST_SEEDS, MOST_SEEDS = 3, 100


class Estimate(NamedTuple):
    mean: float
    half_width: float | None  # of the 95% interval; None from a single value

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.half_width is None else (self.mean - self.half_width, self.mean + self.half_width)


class Look(NamedTuple):
    p_value: float  # divided by the look's share of the error rate
    mean: float  # of the differences that it saw


def estimate(values: Sequence[float] | np.ndarray) -> Estimate:
    return weighted_estimate([np.asarray(values)], [1])


def weighted_estimate(samples: Sequence[np.ndarray], weights: Sequence[float]) -> Estimate:
    """A weighted sum of the means of independent samples, with Welch and Satterthwaite's t interval."""
    mean = float(np.dot(weights, [sample.mean() for sample in samples]))
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return Estimate(mean, None)
    variances = np.square(weights) * [sample.var(ddof=1) for sample in samples] / sizes
    if not (total := variances.sum()):
        return Estimate(mean, 0.0)
    freedom = 1 / (np.square(variances / total) / (sizes - 1)).sum()
    return Estimate(mean, float(special.stdtrit(freedom, 1 - LEVEL / 2) * math.sqrt(total)))


def p_above_zero(differences: np.ndarray) -> float:
    """Of the one-sided t-test. Without any spread t is not defined, and the sign test stands in."""
    n, mean = len(differences), differences.mean()
    if np.ptp(differences) <= 1e-12 * abs(mean):
        return 0.5**n if mean > 0 else 1.0
    return float(special.stdtr(n - 1, -mean / differences.std(ddof=1) * math.sqrt(n)))


def p_within(slack: np.ndarray) -> float:
    """That differences plus a margin are above zero. A perfect tie must not fare worse than a near one."""
    return float(slack[0] <= 0) if np.ptp(slack) <= 1e-12 * abs(slack.mean()) else p_above_zero(slack)


def p_not_zero(differences: np.ndarray) -> float:
    return min(2 * p_above_zero(differences), 2 * p_above_zero(-differences), 1.0)


def holm(p_values: Sequence[float], passed_on_at: Sequence[float] | None = None) -> list[float]:
    """Adjusted, so that rejecting those below LEVEL makes any false rejection at most that likely.

    The tests start with equal shares of LEVEL, and one that rejects passes its share on to the others. Where two tests
    use the same share, it is passed on only when both reject: `passed_on_at` is then the larger of their p-values.
    """
    ascending = np.sort(p_values if passed_on_at is None else passed_on_at)
    sharing = np.arange(len(ascending), 0, -1)  # tests that still share the level, as one after another passes it on
    reached_at = np.maximum.accumulate(np.append(0, ascending * sharing))[:-1]  # the level that each stage needs
    return [min(float(np.maximum(reached_at, p_value * sharing).min()), 1.0) for p_value in p_values]


def over_looks(test: Callable[[np.ndarray], float], differences: np.ndarray, shares: Mapping[int, float]) -> Look:
    """The most telling look at the first n differences, where `shares` gives each n its share of the error rate."""
    looks = [Look(test(differences[:n]) / share, float(differences[:n].mean())) for n, share in shares.items()]
    return min(looks)


def seeds_needed(differences: np.ndarray, comparisons: int, share: float = 1) -> int | None:
    """To tell a difference of this size and spread from zero, four times in five. None if over MOST_SEEDS.

    `share` is that of the error rate which is left for the test.
    """
    n, level = np.arange(FEWEST_SEEDS, MOST_SEEDS + 1), share * LEVEL / max(comparisons, 1) / 2
    if spread := differences.std(ddof=1):
        shift = np.minimum(abs(differences.mean()) / spread * np.sqrt(n), 1e3)
        enough = np.nan_to_num(special.nctdtr(n - 1, shift, special.stdtrit(n - 1, 1 - level))) <= 1 - POWER
    else:
        enough = (0.5**n < level) & (differences.mean() != 0)
    enough &= n > len(differences)
    return int(n[enough.argmax()]) if enough.any() else None


def unseen_share(seeds: int) -> float:
    """The largest share of runs that could go wrong without any of these seeds being likely to show it."""
    return 1 - LEVEL ** (1 / seeds)


def probability_of_improvement(ours: np.ndarray, theirs: np.ndarray) -> float:
    """That a run of ours beats one of theirs, with ties as a half: Mann and Whitney's U as a share."""
    return float(np.mean((ours[:, None] > theirs) + (ours[:, None] == theirs) / 2))
