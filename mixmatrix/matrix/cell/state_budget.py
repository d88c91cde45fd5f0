"""`--match state`: give a mixer a recurrent state as large as the baseline's, by the option that it names for that.

The size is that of all layers together, at the length that the model is built for. So attention's is its full cache.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mixmatrix.errors import Unsupported, UsageError
from mixmatrix.matrix.cell.budget import TOLERANCE, Match
from mixmatrix.matrix.cell.model import build_model, load_pattern
from mixmatrix.matrix.plan.cells import OPTION, Budget, Cell
from mixmatrix.registry.slots import slots_of
from mixmatrix.registry.states import state_option, state_size

DEFAULT_TOKENS = 1024  # for a model that is built for no particular length
MAX_DOUBLINGS = 10  # of an option, up or down
BISECTIONS = 12


def match_state(cell: Cell, budget: Budget, debug: bool) -> Match:
    """Scale the options that set the state's size. A mixer that names none keeps its size."""
    model, _ = build_model(cell, debug)
    sites = [slot.site for slot in slots_of(model).values()]

    def size_of(sized: Cell) -> int:
        pattern = load_pattern(sized, debug)
        return sum(
            state_size(*pattern[site.layer % len(pattern)], site, site.max_len or DEFAULT_TOKENS) for site in sites
        )

    try:
        target = size_of(replace(cell, mixer=budget.baseline))
    except Unsupported as error:
        raise UsageError(f"no state can be matched to the baseline, {budget.baseline.label}: {error}") from error
    if target == 0:
        raise UsageError(f"the baseline, {budget.baseline.label}, keeps no state; name another with --baseline")
    mismatch = size_of(cell) / target - 1

    values = _state_options(cell, debug)
    if abs(mismatch) <= TOLERANCE or not values:
        return Match({}, mismatch)

    @functools.cache
    def mismatch_at(changes: tuple[tuple[str, Any], ...]) -> float:
        try:
            return size_of(cell.with_changes(dict(changes))) / target - 1
        except UsageError:  # the mixer refuses this value
            return math.inf if dict(changes) != values and mismatch < 0 else -math.inf

    def changes_at(exponent: float) -> dict[str, Any]:
        return {key: _scaled(value, 2**exponent) for key, value in values.items()}

    exponent = _closest_to_zero(lambda exponent: mismatch_at(tuple(changes_at(exponent).items())))
    changes = changes_at(exponent)
    return Match(changes if changes != values else {}, mismatch_at(tuple(changes.items())))


def _state_options(cell: Cell, debug: bool) -> dict[str, Any]:
    """Return the present value of each option that sets a state's size, by its key in `Cell.changes`."""
    values = {}
    for layer in cell.mixer.pattern:
        option = state_option(layer.snapshot.plugin(debug))
        if option:
            values[f"{OPTION}{layer.name}.{option}"] = layer.all_options[option]
    return values


def _scaled(value: float, factor: float) -> float:
    return max(round(value * factor), 1) if isinstance(value, int) else float(f"{value * factor:.4g}")


def _closest_to_zero(rising: Callable[[float], float]) -> float:
    """Walk from 0 in whole steps until the function changes its sign, and then bisect. Of equals, 0 itself wins."""
    step = 1 if rising(0) < 0 else -1
    tried: list[float] = [0]
    while len(tried) <= MAX_DOUBLINGS and step * rising(tried[-1]) < 0:
        tried.append(tried[-1] + step)

    low, high = sorted(tried[-2:]) if len(tried) > 1 else (0, 0)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        tried.append(middle)
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return min(tried, key=lambda exponent: abs(rising(exponent)))
