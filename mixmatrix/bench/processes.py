"""Measure each mode at each length in a process of its own, so that a mixer that crashes is only a result."""

import functools
import math
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mixmatrix.bench.passes import MODES, Case
from mixmatrix.bench.results import OVER_LIMIT, Point, PointStatus, Results
from mixmatrix.bench.timing import CaseMeasured, CaseRunning, Conditions, time_cases
from mixmatrix.console import say
from mixmatrix.errors import UsageError
from mixmatrix.matrix.events import Event, Outcome
from mixmatrix.matrix.processes import Work, run_in_processes


class CaseGroup(NamedTuple):
    """The cases that are timed side by side: every mixer at one length, or in one variant of a task."""

    cases: Sequence[Case]
    variant: str = ""


class Benchmark:
    """Runs the processes. One that is still running at the `deadline`, a time of `time.monotonic`, is stopped."""

    def __init__(self, conditions: Conditions, scratch: Path, deadline: float = math.inf) -> None:
        self.conditions, self.deadline = conditions, deadline
        self.log = scratch / "log.txt"
        self.hardware = ""  # the processes report it

    def run(self, groups: Sequence[CaseGroup], modes: Sequence[str], baseline: str, subject: str) -> Results:
        """Measure every group in every mode. The groups must be ordered from short to long."""
        points: list[Point] = []
        for mode in modes:
            over_limit: dict[str, Point] = {}  # by label: the point that stands for a mixer at all greater lengths
            for cases, variant in groups:
                tokens = cases[0].tokens  # 0 for a task's model, whose length is known only once it has run
                title = f"{tokens:,} tokens" if tokens else subject
                say(f"{MODES[mode]}, {variant or title}")

                measured = self._measure([case for case in cases if case.label not in over_limit], mode)
                point_of = over_limit | measured
                if tokens:
                    over_limit |= self._over_limit(measured)
                else:
                    tokens = max((point.tokens for point in measured.values() if point.times), default=0)
                points += [replace(point_of[case.label], tokens=tokens, variant=variant) for case in cases]
        return Results(points, baseline, subject, self.hardware)

    def _measure(self, cases: list[Case], mode: str) -> dict[str, Point]:
        """Return a point for each case. If a case crashes the process, the others are measured again without it."""
        points: dict[str, Point] = {}
        while cases:
            points |= self._run_process(cases, mode)
            cases = [case for case in cases if case.label not in points]
        return points

    def _run_process(self, cases: list[Case], mode: str) -> dict[str, Point]:
        """Return a point for each case or, if the process crashes, only for the case that was running."""
        events: list[Event] = []
        time_limit = max(self.deadline - time.monotonic(), 0.1)
        work = Work(functools.partial(time_cases, cases, mode, self.conditions), self.log, time_limit)
        run_in_processes([work], lambda _, event: events.append(event), jobs=1)
        outcome = events[-1]
        assert isinstance(outcome, Outcome)
        if outcome.status == "finished":
            self.hardware = outcome.hardware
            return {event.point.label: event.point for event in events if isinstance(event, CaseMeasured)}

        started = [event.label for event in events if isinstance(event, CaseRunning)]
        if outcome.bad_usage or not started:
            raise UsageError(outcome.reason)
        label = started[-1]
        status: PointStatus = "out of memory" if signal.SIGKILL.name in outcome.reason else "failed"
        return {label: Point(label=label, mode=mode, tokens=0, status=status, reason=outcome.reason)}

    def _over_limit(self, points: dict[str, Point]) -> dict[str, Point]:
        """Return a stand-in point for each mixer that ran out of memory, or took too long to be tried any further."""
        stand_ins = {}
        for label, point in points.items():
            if point.status in OVER_LIMIT:
                stand_ins[label] = point
            elif point.times and point.quartiles[1] > 1000 * self.conditions.patience:
                reason = f"not tried past {point.tokens:,} tokens, where a pass took {point.quartiles[1] / 1000:.3g} s"
                stand_ins[label] = Point(label=label, mode=point.mode, tokens=0, status="too slow", reason=reason)
        return stand_ins
