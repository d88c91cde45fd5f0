"""The benchmark's results, and where each mixer overtakes the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

PointStatus = Literal["measured", "out of memory", "too slow", "unsupported", "failed"]
GAVE_OUT = ("out of memory", "too slow")


@dataclass(frozen=True, kw_only=True)
class Point:
    """One mixer in one mode at one length."""

    label: str
    mode: str
    tokens: int
    status: PointStatus = "measured"
    reason: str = ""
    variant: str = ""  # of a task: the swept settings with their values
    times: tuple[float, ...] = ()  # milliseconds a pass, one for each round
    memory: int | None = None  # bytes
    marks: tuple[str, ...] = ()

    @property
    def quartiles(self) -> tuple[float, float, float]:
        low, median, high = np.quantile(self.times, [0.25, 0.5, 0.75]).tolist()
        return low, median, high


class Results(NamedTuple):
    points: list[Point]  # by mode, and then from short to long
    baseline: str
    subject: str  # what was timed
    hardware: str

    @property
    def modes(self) -> list[str]:
        return list(dict.fromkeys(point.mode for point in self.points))

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(point.label for point in self.points))

    def line(self, mode: str, label: str) -> list[Point]:
        return [point for point in self.points if (point.mode, point.label) == (mode, label)]

    def against(self, point: Point) -> Point:
        place = point.tokens, point.variant
        return next(other for other in self.line(point.mode, self.baseline) if (other.tokens, other.variant) == place)

    def speedup(self, point: Point) -> float | None:
        """The median over the rounds, in each of which the two ran side by side."""
        theirs = self.against(point).times
        return float(np.median(np.divide(theirs, point.times))) if theirs and point.times else None

    def crossover(self, mode: str, label: str) -> tuple[float | None, str]:
        """The length from which a mixer stays ahead of the baseline, estimated if need be, and the same in words."""
        line = [point for point in self.line(mode, label) if self._lead(point) is not None]
        if not line or self._has_lengths_twice(mode):
            return None, ""
        behind = [index for index, point in enumerate(line) if (self._lead(point) or 0) <= 1]
        longest, theirs = line[-1], self.against(line[-1])
        if longest.times and theirs.times and longest.quartiles[2] >= theirs.quartiles[0]:  # within the spread
            behind.append(len(line) - 1)
        if not behind:
            return line[0].tokens, f"already at {line[0].tokens:,}"
        if behind[-1] == len(line) - 1:
            return None, f"not at {line[-1].tokens:,}"
        last, first = line[behind[-1] : behind[-1] + 2]
        below, above = self.speedup(last), self.speedup(first)
        if below is None or above is None:
            return first.tokens, f"by {first.tokens:,}"
        estimate = float(f"{last.tokens * (first.tokens / last.tokens) ** math.log(1 / below, above / below):.2g}")
        return estimate, f"at about {estimate:,.0f}"

    def _lead(self, point: Point) -> float | None:
        """The speed-up, which is 0 or infinite where only one of the two gave out."""
        theirs = self.against(point)
        if point.times and theirs.status in GAVE_OUT:
            return math.inf
        return 0 if theirs.times and point.status in GAVE_OUT else self.speedup(point)

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for point in self.points:
            low, median, high = point.quartiles if point.times else (None,) * 3
            figures = {"ms": median, "ms_low": low, "ms_high": high, "speedup": self.speedup(point)}
            memory = None if point.memory is None else point.memory / 2**20
            named = {key: getattr(point, key) for key in ("label", "mode", "tokens", "variant", "status", "reason")}
            rows.append(named | figures | {"memory_mb": memory, "marks": "; ".join(point.marks)})
        return rows

    def notes(self) -> list[str]:
        said: dict[tuple[str, str], list[str]] = {}
        for mode in self.modes:
            for label in self.labels:
                line = self.line(mode, label)
                for text in (*_lasting_marks(line), *[p.reason for p in line if p.reason][:1]):
                    said.setdefault((label, text), []).append(mode)
        notes = [f"{label} ({', '.join(modes)}): {text}" for (label, text), modes in said.items()]
        if any(map(self._has_lengths_twice, self.modes)):
            notes.append("Some swept values have the same number of tokens, so read the table and not the curves.")
        return notes

    def _has_lengths_twice(self, mode: str) -> bool:
        lengths = [point.tokens for point in self.line(mode, self.baseline) if point.tokens]
        return len(set(lengths)) < len(lengths)


def _lasting_marks(line: Sequence[Point]) -> tuple[str, ...]:
    return next((point.marks for point in reversed(line) if point.times), ())
