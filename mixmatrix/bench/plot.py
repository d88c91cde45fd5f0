"""Time and memory against length, a column of panels for each mode."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from mixmatrix.bench.points import Results
from mixmatrix.bench.workloads import MODES
from mixmatrix.registry.builtin import CONTROL
from mixmatrix.report.charts import colours_of

MOST_TICKS = 6


def draw(results: Results, path: Path) -> None:
    modes, colours = results.modes, colours_of(results.labels, results.baseline, CONTROL)
    width = max(3.3 * len(modes), 7)
    figure = Figure(figsize=(width, 6 + 0.2 * (len(results.labels) // int(width / 1.8))), layout="constrained")
    panels = figure.subplots(2, len(modes), squeeze=False, sharex=True)
    for mode, times, memories in zip(modes, *panels, strict=True):
        times.set_title(MODES[mode], size=10)
        memories.set_xlabel("tokens before it" if mode == "decode" else "tokens")
        for label in results.labels:
            _draw_line(results, mode, label, colours[label], times, memories)
    lengths = sorted({point.tokens for point in results.points if point.tokens}) or [1]
    for axes in panels.flat:
        _style(axes, lengths)
    panels[0, 0].set_ylabel("milliseconds")
    panels[1, 0].set_ylabel("peak memory, MB")

    handles = [Line2D([], [], color=colours[label], marker="o", markersize=4) for label in results.labels]
    key = {"loc": "outside lower center", "ncols": int(width / 1.8), "frameon": False, "fontsize": 9}
    for text in figure.legend(handles, [label[:40] for label in results.labels], **key).get_texts():  # type: ignore[call-overload]
        text.set_parse_math(False)
    signs = f"Bands: the middle half of the repeats. Dotted: overtakes {results.baseline}. ×: out of memory past here."
    lines = (f"{results.subject[0].upper()}{results.subject[1:]}. On {results.hardware}.", signs)
    figure.suptitle("\n".join(textwrap.fill(line, int(14 * width)) for line in lines), size=9, parse_math=False)
    figure.savefig(path, dpi=110)


def _draw_line(results: Results, mode: str, label: str, colour: str, times: Axes, memories: Axes) -> None:
    line = results.line(mode, label)
    if not (measured := [point for point in line if point.times]):
        return
    tokens, (low, median, high) = [point.tokens for point in measured], np.transpose([p.quartiles for p in measured])
    megabytes = [(point.memory or np.nan) / 2**20 for point in measured]
    times.fill_between(tokens, low, high, color=colour, alpha=0.2, linewidth=0)
    for axes, values in ((times, median), (memories, megabytes)):
        axes.plot(tokens, values, color=colour, marker="o", markersize=3, linewidth=1.3)
        if line[-1].status == "out of memory":
            axes.plot(tokens[-1], values[-1], color=colour, marker="x", markersize=11)
    overtakes = results.crossover(mode, label)[0]
    if overtakes and overtakes > tokens[0] and label != results.baseline:
        times.axvline(overtakes, color=colour, linestyle=":", linewidth=1)


def _style(axes: Axes, lengths: list[int]) -> None:
    axes.set_xscale("log")
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high / 12), high)  # so that two powers of ten, or one and its neighbours, show
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: ""))
    ticks = lengths[:: -(-len(lengths) // MOST_TICKS)]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(color="0.92")
