"""A benchmark's measurements, and the length at which each mixer overtakes the baseline."""

import json
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

PointStatus = Literal["measured", "out of memory", "too slow", "unsupported", "failed"]
OVER_LIMIT = ("out of memory", "too slow")  # the statuses after which a mixer is not tried at greater lengths


@dataclass(frozen=True, kw_only=True)
class Point:
    """The measurement of one mixer in one mode at one length."""

    label: str
    mode: str
    tokens: int
    status: PointStatus = "measured"
    reason: str = ""
    variant: str = ""  # when a task is timed: the swept settings with their values
    times: tuple[float, ...] = ()  # the milliseconds that a pass took, in each round
    memory: int | None = None  # bytes
    marks: tuple[str, ...] = ()

    @property
    def quartiles(self) -> tuple[float, float, float]:
        times = self.times * 2 if len(self.times) == 1 else self.times
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        return low, median, high

    @property
    def memory_mb(self) -> float | None:
        return None if self.memory is None else self.memory / 2**20


class Crossover(NamedTuple):
    """The length from which a mixer stays faster than the baseline."""

    tokens: float | None  # None if it is not faster at the greatest length, or if the two cannot be compared
    text: str  # as in "at about 400"


class Results(NamedTuple):
    points: list[Point]  # by mode, and then from short to long
    baseline: str
    subject: str  # says what was timed
    hardware: str

    @property
    def modes(self) -> list[str]:
        return list(dict.fromkeys(point.mode for point in self.points))

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(point.label for point in self.points))

    def curve(self, mode: str, label: str) -> list[Point]:
        """Return one mixer's points in one mode, from short to long."""
        return [point for point in self.points if point.mode == mode and point.label == label]

    def speedup(self, point: Point) -> float | None:
        """Return the baseline's time over this point's. It is the median over the rounds, in each of which both ran."""
        baseline = self._baseline_of(point)
        if not baseline.times or not point.times:
            return None
        return statistics.median(theirs / ours for theirs, ours in zip(baseline.times, point.times, strict=True))

    def crossover(self, mode: str, label: str) -> Crossover:
        points = [point for point in self.curve(mode, label) if self._is_faster(point) is not None]
        if not points or self._has_repeated_lengths(mode):
            return Crossover(None, "")

        # At the greatest length, a lead counts only if it is larger than the spread of the two mixers' times.
        longest = points[-1]
        if not self._is_faster(longest) or self._overlaps_baseline(longest):
            return Crossover(None, f"not at {longest.tokens:,}")
        slower = [index for index, point in enumerate(points) if not self._is_faster(point)]
        if not slower:
            return Crossover(points[0].tokens, f"already at {points[0].tokens:,}")

        # The crossover lies between the last slower point and the next. Interpolate on log-log axes, to two digits.
        before, after = points[slower[-1]], points[slower[-1] + 1]
        speedup_before, speedup_after = self.speedup(before), self.speedup(after)
        if speedup_before is None or speedup_after is None:
            return Crossover(after.tokens, f"by {after.tokens:,}")
        fraction = math.log(1 / speedup_before, speedup_after / speedup_before)
        tokens = float(f"{before.tokens * (after.tokens / before.tokens) ** fraction:.2g}")
        return Crossover(tokens, f"at about {tokens:,.0f}")

    def notes(self) -> list[str]:
        """Return a line for each mark of a mixer, and for the reason why it could not be measured."""
        modes_of = defaultdict(list)
        for mode in self.modes:
            for label in self.labels:
                curve = self.curve(mode, label)
                marks = next((point.marks for point in reversed(curve) if point.times), ())
                reasons = [point.reason for point in curve if point.reason]
                for text in (*marks, *reasons[:1]):
                    modes_of[label, text].append(mode)
        notes = [f"{label} ({', '.join(modes)}): {text}" for (label, text), modes in modes_of.items()]
        if any(map(self._has_repeated_lengths, self.modes)):
            notes.append("Some swept values have the same number of tokens, so read the table and not the curves.")
        return notes

    def fields_of(self, point: Point) -> dict[str, Any]:
        """Return a point's figures under the names that JSON and MLflow give them."""
        low, median, high = point.quartiles if point.times else (None, None, None)
        return {
            "label": point.label,
            "mode": point.mode,
            "tokens": point.tokens,
            "variant": point.variant,
            "status": point.status,
            "reason": point.reason,
            "ms": median,
            "ms_low": low,
            "ms_high": high,
            "speedup": self.speedup(point),
            "memory_mb": point.memory_mb,
            "marks": "; ".join(point.marks),
        }

    def as_json(self) -> str:
        crossovers = []
        for mode in self.modes:
            for label in self.labels:
                if label != self.baseline:
                    tokens, text = self.crossover(mode, label)
                    crossovers.append({"label": label, "mode": mode, "tokens": tokens, "words": text})
        report = {
            "subject": self.subject,
            "hardware": self.hardware,
            "baseline": self.baseline,
            "points": [self.fields_of(point) for point in self.points],
            "crossovers": crossovers,
        }
        return json.dumps(report, indent=2) + "\n"

    def _baseline_of(self, point: Point) -> Point:
        curve = self.curve(point.mode, self.baseline)
        return next(other for other in curve if other.tokens == point.tokens and other.variant == point.variant)

    def _is_faster(self, point: Point) -> bool | None:
        """Compare a point with the baseline's. One that was measured beats one that was out of memory or too slow."""
        baseline = self._baseline_of(point)
        if point.times and baseline.status in OVER_LIMIT:
            return True
        if baseline.times and point.status in OVER_LIMIT:
            return False
        speedup = self.speedup(point)
        return None if speedup is None else speedup > 1

    def _overlaps_baseline(self, point: Point) -> bool:
        """Return whether the point's upper quartile reaches the baseline's lower one."""
        baseline = self._baseline_of(point)
        if not point.times or not baseline.times:
            return False
        return point.quartiles[2] >= baseline.quartiles[0]

    def _has_repeated_lengths(self, mode: str) -> bool:
        lengths = [point.tokens for point in self.curve(mode, self.baseline) if point.tokens]
        return len(set(lengths)) < len(lengths)
