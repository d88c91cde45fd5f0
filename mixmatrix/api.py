"""The matrix from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mixmatrix.matrix.runner import prepared
from mixmatrix.report.auto_seeds import run_matrix
from mixmatrix.report.publishing import publish

if TYPE_CHECKING:
    import pandas

PathLike = str | os.PathLike[str]


def run(
    matrix: PathLike | None = None,
    *,
    mixers: str | Sequence[str | Mapping[str, Any]] | None = None,
    tasks: str | Sequence[str] | None = None,
    preset: str | None = None,
    seeds: int | str | None = None,
    plugins: Sequence[PathLike] = (),
    data: Mapping[str, PathLike] | None = None,
    set: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    name: str | None = None,
    store: PathLike | None = None,
    debug: bool = False,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    match: str | None = None,
    tune: bool | Mapping[str, Any] | None = None,
    margin: str | float | Mapping[str, str | float] | None = None,
    baseline: str | None = None,
    reuse: bool | None = None,
    timeout: str | None = None,
    executor: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    claim: bool | None = None,
) -> "pandas.DataFrame":
    """Run a matrix as `mixmatrix run` does, and return a row for each cell.

    The keywords are the keys of a matrix file, and override those of `matrix`. Raises `UsageError` before any
    training if they are wrong. A cell that fails raises nothing, unless `debug` is set: see its status and reason.
    """
    flags = {
        "mixers": mixers,
        "tasks": tasks,
        "preset": preset,
        "seeds": seeds,
        "plugins": [os.fspath(plugin) for plugin in ([plugins] if isinstance(plugins, str | os.PathLike) else plugins)],
        "data": {task: os.fspath(place) for task, place in (data or {}).items()},
        "set": set,
        "jobs": jobs,
        "name": name,
        "store": store and os.fspath(store),
        "sweep": sweep,
        "match": match,
        "tune": tune,
        "margin": margin,
        "baseline": baseline,
        "reuse": reuse,
        "timeout": timeout,
        "executor": executor,
        "slurm": slurm,
        "claim": claim,
    }
    with prepared(matrix, flags, debug) as runner:
        records = run_matrix(runner)
    publish(runner.store, runner.matrix.experiment, runner.matrix.baseline)

    import pandas

    return pandas.DataFrame([record.as_dict() for record in records])
