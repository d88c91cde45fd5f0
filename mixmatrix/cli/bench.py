"""`mixmatrix bench`: run a benchmark, print its tables, and store it in MLflow."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mixmatrix.bench.mlflow_runs import PLOT_FILE, log_benchmark
from mixmatrix.bench.passes import MODES, Shape
from mixmatrix.bench.plot import save_plot
from mixmatrix.bench.results import Point, Results
from mixmatrix.bench.runner import bench_layers, bench_task
from mixmatrix.cli.output import command_line, console, new_table
from mixmatrix.console import say
from mixmatrix.errors import UsageError
from mixmatrix.matrix.plan.matrix_file import Matrix
from mixmatrix.matrix.store.connection import Store
from mixmatrix.registry.factory import default_heads

PLOT_FORMATS = (".png", ".svg", ".pdf")


def bench_command(
    matrix: Matrix,
    lengths: list[int],
    modes: list[str],
    shape: Mapping[str, int],
    train: Mapping[str, Any],
    limits: Mapping[str, Any],
    format: str,
    plot: Path | None,
    in_onnx: bool,
) -> int:
    """Run the benchmark, and return the exit status.

    Args:
        shape: the fields of `Shape` that the user gave.
        train: the device, threads, precision and compilation that the user gave, as settings of `train`.
        limits: the repeats, memory and patience, as fields of `Conditions`.
    """
    # Find out now, and not after the measuring, if the plot cannot be written or the store cannot be opened.
    if plot and (plot.suffix.lower() not in PLOT_FORMATS or not os.access(plot.parent, os.W_OK) or plot.is_dir()):
        raise UsageError(f"--plot takes a {', '.join(PLOT_FORMATS)} file in a folder that can be written, not {plot}")
    store = Store(matrix.store)
    store.experiments()

    # Measure a task's whole model, or else single layers.
    if matrix.tasks:
        if len(matrix.tasks) > 1 or matrix.tasks == ["all"]:
            raise UsageError("--task takes one task")
        if in_onnx:
            raise UsageError("--onnx times single layers; `mixmatrix export` writes a trained model as ONNX")
        if lengths or shape:
            raise UsageError("a task's settings fix its sizes, as in --sweep model.context=128,512 --set model.dim=64")
        results = bench_task(matrix, modes, train, limits)
        params = {"task": matrix.tasks[0], "preset": matrix.preset}
    else:
        if matrix.data or "preset" in matrix.model_fields_set:
            raise UsageError("--preset and --data need --task")
        layer_shape = Shape(**{"heads": default_heads(shape.get("dim", Shape.dim)), **shape})
        results = bench_layers(matrix, lengths, modes, layer_shape, train, limits, in_onnx)
        params = dataclasses.asdict(layer_shape) | ({"runtime": "onnx"} if in_onnx else {})

    # Show the results, and store them.
    if format == "json":
        print(results.as_json(), end="")
    else:
        _print_results(results)
    if plot:
        save_plot(results, plot)
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as folder:
        save_plot(results, Path(folder) / PLOT_FILE)
        experiment_id = store.get_or_create_experiment(matrix.name or "bench")
        log_benchmark(store, experiment_id, results, {**params, **train, **limits, **matrix.set}, Path(folder))
    say(f"\nThe plot and the curves are in MLflow: {command_line('ui', store)}")
    return int(any(point.status == "failed" for point in results.points))


def _print_results(results: Results) -> None:
    """Print a table for each mode. A mixer's name and its crossover stand in the first of its rows."""
    out = console()
    out.print(f"{results.subject}\n{results.hardware}", soft_wrap=True)
    for mode in results.modes:
        headings = ["mixer", "tokens", "ms", "middle half", "speed-up", "peak MB", f"overtakes {results.baseline}"]
        table = new_table(*headings)
        for column in table.columns[1:-1]:
            column.justify = "right"
        for label in results.labels:
            first, *others = results.curve(mode, label)
            crossover = "" if label == results.baseline else results.crossover(mode, label).text
            table.add_row(label, *_point_texts(results, first), crossover)
            for point in others:
                table.add_row("", *_point_texts(results, point), "")
        out.print(f"\n{MODES[mode]}")
        out.print(table)
    out.print("\n".join(results.notes()), soft_wrap=True)


def _point_texts(results: Results, point: Point) -> list[str]:
    """Return the texts of the columns from "tokens" to "peak MB"."""
    tokens = f"{point.tokens:,}" if point.tokens else "?"
    length = f"{point.variant}  {tokens}".strip()
    if not point.times:
        return [length, point.status, "", "", ""]
    low, median, high = map(_number_text, point.quartiles)
    speedup = None if point.label == results.baseline else results.speedup(point)
    speedup_text = "" if speedup is None else f"{_number_text(speedup)}x"
    memory_text = "" if point.memory_mb is None else _number_text(point.memory_mb)
    return [length, median, f"{low} to {high}", speedup_text, memory_text]


def _number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
