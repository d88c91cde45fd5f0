"""The report's charts, as SVG."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from mixmatrix.report.grid import Place
from mixmatrix.report.wording import direction

Colours = Mapping[str, str]
Curves = Mapping[str, Mapping[int, float]]  # by run, then by step

COSTS: dict[str, Callable[[Place], float | None]] = {
    "parameters": lambda place: place.example.parameters,
    "MACs a sample": lambda place: place.example.macs,
    "ms a training step": lambda place: place.step_time_ms,
}
MOST_NAMED = 10  # points; among more, only the Pareto front is


def colours_of(rows: Sequence[str], baseline: str, control: str) -> dict[str, str]:
    shades = matplotlib.colormaps["tab20"]
    palette = [
        matplotlib.colors.to_hex(shades(i)) for i in (*range(0, 20, 2), *range(1, 20, 2)) if i // 2 != 7
    ]  # no grey
    others = [row for row in rows if row not in (baseline, control)]
    return {row: palette[index % len(palette)] for index, row in enumerate(others)} | {
        baseline: "#000",
        control: "#999",
    }


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """Of (cost, merit), those that nothing as cheap beats, from the cheapest up."""
    front: list[int] = []
    for index in sorted(range(len(points)), key=lambda index: (points[index][0], -points[index][1])):
        if not front or points[index][1] > points[front[-1]][1] or points[index] == points[front[-1]]:
            front.append(index)
    return front


def quality_against_cost(places: Sequence[Place], colours: Colours) -> str:
    """Times are shown only if all are from one kind of hardware."""
    same_hardware = len({place.example.hardware for place in places}) == 1
    costs = {
        name: cost for name, cost in COSTS.items() if any(map(cost, places)) and (same_hardware or "ms" not in name)
    }
    figure, panels = _figure(max(len(costs), 1))
    for axes, (name, cost) in zip(panels, costs.items(), strict=False):
        shown = [(place, x, place.score) for place in places if (x := cost(place)) and place.score]
        xs, ys = [x for _, x, _ in shown], [score.mean for *_, score in shown]
        sign = 1 if places[0].example.higher_is_better else -1
        front, shades = (
            pareto_front([(x, sign * y) for x, y in zip(xs, ys, strict=True)]),
            [colours[p.row] for p, *_ in shown],
        )
        axes.step(
            [xs[i] for i in front], [ys[i] for i in front], where="post", color="0.6", linestyle="--", linewidth=1
        )
        axes.scatter(xs, ys, c=shades, s=28, zorder=3)
        lows, highs = np.transpose([score.interval or (score.mean,) * 2 for *_, score in shown])
        axes.vlines(xs, lows, highs, shades, alpha=0.5)
        for index in range(len(shown)) if len(shown) <= MOST_NAMED else front:
            label = shown[index][0].row[:24] + "*" * bool(shown[index][0].marks)
            side, shift = ("right", -4) if xs[index] > 0.9 * max(xs) else ("left", 4)
            style: dict[str, Any] = {"textcoords": "offset points", "ha": side, "size": 8, "parse_math": False}
            axes.annotate(label, (xs[index], ys[index]), (shift, 4), **style)
        _cost_axis(axes, name, xs)
    _score_axis(panels[0], places[0])
    return _svg(figure)


def scaling(places: Sequence[Place], colours: Colours) -> str:
    """One task's variants: each mixer's score against each swept number, or else against its size."""
    values = [_swept_numbers(place) for place in places]
    keys = (
        [key for key in values[0] if all(key in each for each in values)]
        if "," not in places[0].example.variant
        else []
    )
    panels_of = {key: [each[key] for each in values] for key in keys}
    if len(set(sizes := [float(place.example.parameters or 0) for place in places])) > len({p.row for p in places}):
        panels_of["parameters"] = sizes
    if not panels_of:
        return ""
    figure, panels = _figure(len(panels_of))
    for axes, (name, xs) in zip(panels, panels_of.items(), strict=True):
        lines = defaultdict(list)
        for place, x in zip(places, xs, strict=True):
            if score := place.score:
                lines[place.row].append((x, score.mean, *(score.interval or (score.mean,) * 2)))
        for row, points in lines.items():
            _band(axes, *np.array(sorted(points)).T, colour=colours[row], marker="o")
        _cost_axis(axes, name, xs)
        if name != "parameters":
            axes.set_xticks(ticks := sorted(set(xs)), [f"{tick:g}" for tick in ticks])
    _score_axis(panels[0], places[0])
    return _svg(figure)


def learning_curves(places: Sequence[Place], curves: Mapping[str, Curves], colours: Colours) -> str:
    """For each metric, the mean over the seeds and the band from their lowest to their highest."""
    figure, panels = _figure(len(curves))
    for axes, (metric, by_run) in zip(panels, curves.items(), strict=True):
        for place in places:
            by_step: dict[int, list[float]] = defaultdict(list)
            for run in place.runs:
                for step, value in by_run.get(run.run_id, {}).items():
                    by_step[step] += [value] * math.isfinite(value)
            points = [(step, sum(v) / len(v), min(v), max(v)) for step, v in sorted(by_step.items()) if v]
            if points:
                _band(axes, *np.array(points).T, colour=colours[place.row], marker="o" if len(points) < 12 else "")
        axes.set_xlabel("step")
        axes.set_title(metric, size=9, parse_math=False)
    return _svg(figure)


def _swept_numbers(place: Place) -> dict[str, float]:
    key, _, value = place.example.variant.partition("=")
    try:
        return {key: float(value)}
    except ValueError:
        return {}


def _figure(count: int) -> tuple[Figure, list[Axes]]:
    width = 0.9 + 3.7 * count
    figure = Figure(figsize=(width, 2.9))
    spacing = {"left": 0.7 / width, "right": 1 - 0.5 / width, "bottom": 0.16, "top": 0.91, "wspace": 0.28}
    panels = list(figure.subplots(1, count, squeeze=False, gridspec_kw=spacing)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return figure, panels


def _band(axes: Axes, *line: np.ndarray, colour: str, marker: str) -> None:
    x, mean, low, high = line
    axes.plot(x, mean, color=colour, linewidth=1.3, marker=marker, markersize=3)
    if (high > low).any():
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)


def _cost_axis(axes: Axes, name: str, values: Sequence[float]) -> None:
    axes.set_xlabel(name, size=9, parse_math=False)
    if min(values) > 0 and max(values) >= 8 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
    elif 0 < max(values) < 1.2 * min(values):  # or sizes that were matched would look far apart
        axes.set_xlim(0.9 * min(values), 1.1 * max(values))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _score_axis(axes: Axes, place: Place) -> None:
    axes.set_ylabel(f"{place.example.metric} {direction(place.example)}", size=9, parse_math=False)


def _svg(figure: Figure) -> str:
    """As the address of an image, in which nothing can run."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mixmatrix"}):
        figure.savefig(drawn := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()
