"""Size the blocks that hold a mixer to those of the baseline.

Their MLPs are widened or narrowed. Where an MLP would have to be narrower than the model, the model is narrowed first,
by as little as possible.
"""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mixmatrix.errors import Unsupported, UsageError
from mixmatrix.matrix.building import build
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.survey import survey
from mixmatrix.registry.costs import parameters
from mixmatrix.registry.slots import blocks_of

TOLERANCE = 0.02
WIDTH = "model.dim"


class Match(NamedTuple):
    changes: dict[str, Any]
    mismatch: float  # that remains, as a share of the baseline's blocks


def match_budget(cell: Cell, live: bool, device: torch.device) -> Match:
    """Raises `Unsupported` if the mixer's MACs are unknown."""
    budget = cell.setup.budget
    assert budget is not None
    try:
        target = _cost(replace(cell, contender=budget.baseline), live, device)
    except Unsupported as error:
        raise UsageError(f"nothing can be matched to the baseline, {budget.baseline.label}: {error}") from error
    if abs(natural := _cost(cell, live, device) / target - 1) <= TOLERANCE:
        return Match({}, natural)

    def changed(width: int, ratio: float) -> dict[str, Any]:
        return ({} if width == dim else {WIDTH: width}) | {budget.mlp_setting: ratio}

    @functools.cache
    def cost(width: int, ratio: float) -> float:
        return _cost(replace(cell, changes=changed(width, ratio)), live, device)

    model = cell.settings["model"]
    dim = model["dim"]
    narrowest = min(model.get("mlp_ratio", 1), 1) or 1 / dim  # a model with no MLPs gets them only as needed
    width = _widest(
        dim,
        math.lcm(4, 2 * model.get("heads", 1)),
        lambda width: cost(width, narrowest) <= target * (1 + TOLERANCE / 2),
    )
    least = max(round(narrowest * width), 1)
    per_unit = (cost(width, (least + width) / width) - cost(width, least / width)) / width
    ratio = max(least + round((target - cost(width, least / width)) / per_unit), least) / width
    return Match(changed(width, ratio), cost(width, ratio) / target - 1)


def _widest(dim: int, step: int, fits: Callable[[int], bool]) -> int:
    """`dim` if that fits, or else the widest multiple of `step` that does, or else the narrowest."""
    widths = range(step, dim, step)
    if fits(dim) or not widths:
        return dim
    return widths[max(bisect.bisect_left(widths, True, key=lambda width: not fits(width)) - 1, 0)]


def _cost(cell: Cell, live: bool, device: torch.device) -> float:
    assert cell.setup.budget is not None
    try:
        model, info = build(cell, live)
    except UsageError as error:
        if not cell.changes:
            raise
        tried = ", ".join(f"{key}={value:g}" for key, value in cell.changes.items())
        raise Unsupported(f"its size cannot be matched, since with {tried}: {error}") from error
    if cell.setup.budget.measure == "params":
        return parameters(blocks_of(model))
    seen = survey(model.to(device), info)
    if "cost/block_macs" not in seen.costs:
        raise Unsupported(f"its MACs are unknown, since {seen.uncounted}; declare them with a method count_macs")
    return seen.costs["cost/block_macs"]
