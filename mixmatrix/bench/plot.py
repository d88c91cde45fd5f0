"""Plot a benchmark. Each mode gets a column, with time against length above and memory against length below."""

import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from mixmatrix.bench.passes import MODES
from mixmatrix.bench.results import Results
from mixmatrix.registry.builtin import CONTROL
from mixmatrix.report.charts import colours_of

MAX_TICKS = 6


def save_plot(results: Results, path: Path) -> None:
    colours = colours_of(results.labels, results.baseline, CONTROL)
    width = max(3.3 * len(results.modes), 7)  # inches
    legend_columns = int(width / 1.8)
    height = 6 + 0.2 * (len(results.labels) // legend_columns)
    figure = Figure(figsize=(width, height), layout="constrained")

    # The curves.
    panels = figure.subplots(2, len(results.modes), squeeze=False, sharex=True)
    for mode, time_axes, memory_axes in zip(results.modes, *panels, strict=True):
        time_axes.set_title(MODES[mode], size=10)
        memory_axes.set_xlabel("tokens before it" if mode == "decode" else "tokens")
        for label in results.labels:
            _draw_curve(results, mode, label, colours[label], time_axes, memory_axes)
    lengths = sorted({point.tokens for point in results.points if point.tokens}) or [1]
    for axes in panels.flat:
        _style_axes(axes, lengths)
    panels[0, 0].set_ylabel("milliseconds")
    panels[1, 0].set_ylabel("peak memory, MB")

    # The legend and the title. A dollar sign in a label must not be read as mathematics.
    handles = [Line2D([], [], color=colours[label], marker="o", markersize=4) for label in results.labels]
    labels = [label[:40] for label in results.labels]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    lines = [
        f"{results.subject[0].upper()}{results.subject[1:]}. On {results.hardware}.",
        f"Bands: the middle half of the repeats. Dotted: overtakes {results.baseline}. ×: out of memory past here.",
    ]
    figure.suptitle("\n".join(textwrap.fill(line, int(14 * width)) for line in lines), size=9, parse_math=False)
    figure.savefig(path, dpi=110)


def _draw_curve(results: Results, mode: str, label: str, colour: str, time_axes: Axes, memory_axes: Axes) -> None:
    curve = results.curve(mode, label)
    measured = [point for point in curve if point.times]
    if not measured:
        return
    tokens = [point.tokens for point in measured]
    low, median, high = np.transpose([point.quartiles for point in measured])
    megabytes = [point.memory_mb or np.nan for point in measured]

    time_axes.fill_between(tokens, low, high, color=colour, alpha=0.2, linewidth=0)
    for axes, values in ((time_axes, median), (memory_axes, megabytes)):
        axes.plot(tokens, values, color=colour, marker="o", markersize=3, linewidth=1.3)
        if curve[-1].status == "out of memory":
            axes.plot(tokens[-1], values[-1], color=colour, marker="x", markersize=11)
    crossover = results.crossover(mode, label).tokens
    if crossover and crossover > tokens[0] and label != results.baseline:
        time_axes.axvline(crossover, color=colour, linestyle=":", linewidth=1)


def _style_axes(axes: Axes, lengths: list[int]) -> None:
    axes.set_xscale("log")
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high / 12), high)  # spanning over a factor of ten, the axis always has a labelled tick
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: ""))
    ticks = lengths[:: math.ceil(len(lengths) / MAX_TICKS)]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(color="0.92")
