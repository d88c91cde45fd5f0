"""Figures that papers report, for runs that follow the same protocol."""

import functools
from typing import Any, NamedTuple

from mixmatrix.configs import task_config
from mixmatrix.report.grid import Place


class Published(NamedTuple):
    value: str
    source: str


def published_for(place: Place) -> Published | None:
    """Only for the `paper` preset on the whole benchmark, in a published size, with nothing else changed."""
    run = place.example
    benchmark = _benchmarks().get(run.task)
    if benchmark is None or run.preset != "paper" or run.departures is None or run.match or run.search:
        return None
    if run.sample_data or not benchmark["samples"].items() <= run.samples.items():
        return None
    if benchmark.get("dataset", "") not in run.dataset.lower() or place.folds != set(benchmark.get("folds", [None])):
        return None
    for model in benchmark["models"]:
        settings = model.get("settings", {})
        is_same = set(run.departures) <= {*settings, *benchmark.get("free", ())}
        if is_same and all(run.params.get(key) == str(value) for key, value in settings.items()):
            value, source = model["scores"].get(run.description, (None, None))
            if value is not None:
                read_out = (
                    " (ours pools its tokens)" if run.params.get("model.readout", "published") != "published" else ""
                )
                return Published(f"{value:.3f}", f"{model['name']} in {source}{read_out}")
    return None


@functools.cache
def _benchmarks() -> dict[str, Any]:
    return task_config("published")["benchmarks"]
