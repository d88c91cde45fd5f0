"""Draw a card: as a page, and as one picture that holds the same panels and sentences."""

import io
import textwrap
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from mixmatrix.diagnose.panels import SOLVED, Panel, Plot
from mixmatrix.registry.builtin import BASELINE, LOCAL_CONTROL
from mixmatrix.report.charts import as_data_url

PLOT_WIDTH, PLOT_HEIGHT = 3.1, 2.1  # inches
CHARACTERS_PER_PLOT = 47  # of a sentence in the picture, which is wrapped by counting characters

_STYLE: Any = {"font.size": 8, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}


@dataclass(frozen=True)
class Card:
    labels: list[str]  # the mixer that is diagnosed, and then those that are drawn beside it
    panels: list[Panel]
    notes: list[str]

    def style_of(self, label: str) -> dict[str, Any]:
        if label == self.labels[0]:
            return {"color": "#d62728", "marker": "o", "linewidth": 2, "zorder": 3}
        colour, marker = {BASELINE: ("#000000", "s"), LOCAL_CONTROL: ("#999999", "v")}.get(label, ("#1f77b4", "D"))
        return {"color": colour, "marker": marker, "linewidth": 1}


@matplotlib.rc_context(_STYLE)
def as_page(card: Card) -> str:
    """Return an HTML file that fetches nothing."""

    def picture(plot: Plot) -> str:
        figure = Figure(figsize=(PLOT_WIDTH, PLOT_HEIGHT), layout="constrained")
        _draw_plot(figure.add_subplot(), plot, card)
        return as_data_url(figure)

    template = files(__package__).joinpath("card.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(card=card, picture=picture)


@matplotlib.rc_context(_STYLE)
def as_picture(card: Card) -> bytes:
    """Return a PNG file."""
    figure = Figure(figsize=(4 * PLOT_WIDTH, 3 * (PLOT_HEIGHT + 1.1)), layout="constrained")
    grid = figure.add_gridspec(3, 4)
    places = [grid[0, :2], grid[0, 2:], grid[1, :2], grid[1, 2:], grid[2, :1], grid[2, 1:]]
    for panel, place in zip(card.panels, places, strict=True):
        part = figure.add_subfigure(place)
        sentence = textwrap.fill(f"{panel.title}. {panel.sentence}", CHARACTERS_PER_PLOT * len(place.colspan))
        part.suptitle(sentence, x=0.02, ha="left", size=8.5)
        for number, plot in enumerate(panel.plots, 1):
            _draw_plot(part.add_subplot(1, len(panel.plots), number), plot, card)
    handles = [Line2D([], [], **card.style_of(label), markersize=4) for label in card.labels]
    figure.legend(handles, card.labels, loc="outside upper center", ncols=len(handles), frameon=False, fontsize=11)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def _draw_plot(axes: Axes, plot: Plot, card: Card) -> None:
    for label, curve in plot.lines.items():
        axes.plot(list(curve), list(curve.values()), **card.style_of(label), markersize=3.5)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    xs = sorted({x for curve in plot.lines.values() for x in curve})
    if not xs:
        return
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_locator(NullLocator())
    if all(list(curve) == xs[: len(curve)] for curve in plot.lines.values()):  # the lines share their points
        axes.set_xticks(xs)
    if plot.log_y:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.yaxis.set_minor_locator(NullLocator())
    elif "accuracy" in plot.y_label:
        axes.set_ylim(0, 1.05)
        if plot.y_label == "accuracy":
            axes.axhline(SOLVED, color="0.6", linewidth=0.6, linestyle=":", zorder=1)
    if plot.trained_up_to and plot.trained_up_to < xs[-1]:
        axes.axvspan(plot.trained_up_to, xs[-1], color="0.94", zorder=0)
