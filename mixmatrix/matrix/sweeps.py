"""Expand a matrix's `sweep`: over mixer options into more rows, and over task settings into more columns."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mixmatrix.errors import UsageError
from mixmatrix.matrix.spec import MOST_CELLS, Entry

Sweep = Mapping[str, Sequence[Any]]


def combinations(sweep: Sweep) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, sweep.values()))) > MOST_CELLS:
        raise UsageError(f"this sweep has {count:,} combinations, and a matrix may have {MOST_CELLS:,} cells")
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def worded(values: Mapping[str, Any]) -> str:
    def word(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)

    return ",".join(f"{key}={word(value)}" for key, value in values.items())


def sweep_entries(entries: Sequence[Entry], sweep: Sweep) -> tuple[list[Entry], Sweep]:
    """Apply the keys `MIXER.OPTION` and `LABEL.OPTION`, and return the others with the entries."""
    swept: list[Entry] = []
    used: set[str] = set()
    for entry in entries:
        scopes = {layer.name for layer in entry.layers} | ({entry.label} if entry.name else set())
        own = {key: values for key, values in sweep.items() if key.rpartition(".")[0] in scopes}
        used |= own.keys()
        swept += [_with_options(entry, chosen) for chosen in combinations(own)] if own else [entry]
        if len(swept) > MOST_CELLS:
            raise UsageError(f"this sweep makes more than {MOST_CELLS:,} cells; split it")
    return swept, {key: values for key, values in sweep.items() if key not in used}


def _with_options(entry: Entry, chosen: Mapping[str, Any]) -> Entry:
    def options_for(*scopes: str | None) -> dict[str, Any]:
        return {key.rpartition(".")[2]: value for key, value in chosen.items() if key.rpartition(".")[0] in scopes}

    stem = entry.label or "+".join(layer.name for layer in entry.layers)
    if entry.name:
        options = options_for(entry.name, entry.label)
        return entry.model_copy(update={"label": f"{stem}[{worded(options)}]", "options": entry.options | options})
    pattern = [layer.model_copy(update={"options": layer.options | options_for(layer.name)}) for layer in entry.pattern]
    return entry.model_copy(update={"label": f"{stem}[{worded(chosen)}]", "pattern": pattern})
