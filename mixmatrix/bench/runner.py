"""Run a benchmark of single layers or of a task's whole model.

This file turns what the user asked for into *cases* (`workloads.py`). `processes.py` starts a process for each mode and
length, in which `timing.py` measures the cases. The measurements come back as `Results` (`results.py`).
"""

import itertools
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mixmatrix.bench.passes import MODES, Shape, squarest_grid
from mixmatrix.bench.processes import Benchmark, CaseGroup
from mixmatrix.bench.results import Results
from mixmatrix.bench.timing import Conditions
from mixmatrix.bench.workloads import LayerCase, ModelCase
from mixmatrix.devices import device_of, visible_gpus, warn_of_an_unseen_gpu
from mixmatrix.errors import UsageError, unknown_name
from mixmatrix.matrix.plan.matrix_file import Matrix, MixerEntry
from mixmatrix.matrix.plan.planner import plan, resolve_names
from mixmatrix.matrix.plan.rows import make_rows, sweep_entries
from mixmatrix.matrix.processes import start_server
from mixmatrix.mixers.site import Site
from mixmatrix.registry.builtin import BASELINE
from mixmatrix.registry.plugins.loader import load_plugins
from mixmatrix.tasks.settings import TrainSettings
from mixmatrix.trained.onnx_files import require_onnx
from mixmatrix.validation import validated

DEFAULT_MIXERS = ("pom", "padre")
DEFAULT_MODES = ("forward", "backward", "causal", "decode")
DEFAULT_LENGTHS = (64, 256, 1024, 4096, 16384)
TASK_MODES = ("forward", "backward")
ONNX_MODES = ("forward", "causal")
PRELOAD = ["mixmatrix.bench.timing", "mixmatrix.bench.workloads"]  # for the fork server of a benchmark of layers


def bench_layers(
    matrix: Matrix,
    lengths: Sequence[int],
    modes: Sequence[str],
    shape: Shape,
    train: Mapping[str, Any],
    limits: Mapping[str, Any],
    in_onnx: bool = False,
) -> Results:
    """Measure one layer of each of the matrix's mixers, and of attention, on random tokens.

    Args:
        train: the settings of `train` that say where and how a model runs, such as its device.
        limits: the other fields of `Conditions`.
        in_onnx: export each layer, and time it in ONNX Runtime.
    """
    if in_onnx:
        require_onnx()
        if train.keys() - {"threads"}:
            raise UsageError("--onnx runs on the CPU in float32, so leave out --device, --precision and --compile")
        modes = _check_modes(modes or ONNX_MODES, ONNX_MODES, "mode of --onnx")
        train = {**train, "device": "cpu"}
    modes = _check_modes(modes or DEFAULT_MODES, list(MODES), "mode")
    lengths = sorted(set(lengths or DEFAULT_LENGTHS))
    Site(dim=shape.dim, heads=shape.heads)  # raises if the heads do not divide the width
    train_settings = validated(TrainSettings, {"precision": "mixed", **train}, "arguments")  # bfloat16 on CUDA alone
    device_of(train_settings)  # raises if the device is missing
    warn_of_an_unseen_gpu(train_settings)

    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        # Without a task, `--set` and `--sweep` can only name options of mixers.
        _, entries = resolve_names(_with_baseline(matrix))
        entries, other_swept_keys = sweep_entries(entries, matrix.sweep)
        mixers, other_set_keys = make_rows(entries, matrix.set, Path(scratch))
        unknown_keys = [*other_set_keys, *other_swept_keys]
        if unknown_keys:
            raise UsageError(
                f"{unknown_keys[0]} is no option of these mixers, as pom.degree is; a task's settings need --task"
            )

        start_server([], PRELOAD)
        groups = [CaseGroup([LayerCase(mixer, tokens, shape, in_onnx) for mixer in mixers]) for tokens in lengths]
        baseline = _baseline_label([mixer.label for mixer in mixers])
        benchmark = Benchmark(Conditions(train_settings, **limits), Path(scratch))
        subject = _describe_layer(shape, lengths) + (
            "; in ONNX Runtime, where attention is not fused" if in_onnx else ""
        )
        return benchmark.run(groups, modes, baseline, subject)


def bench_task(matrix: Matrix, modes: Sequence[str], train: Mapping[str, Any], limits: Mapping[str, Any]) -> Results:
    """Measure the whole model of the matrix's one task, with each mixer and in each variant of a sweep."""
    modes = _check_modes(modes or TASK_MODES, TASK_MODES, "mode of a task")
    usual = {"train.precision": "mixed"} if visible_gpus() else {}
    overrides = usual | matrix.set | {f"train.{key}": value for key, value in train.items()}
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        cells = plan(_with_baseline(matrix).model_copy(update={"set": overrides}), Path(scratch), in_processes=True)
        if (
            len({(cell.train.device, cell.train.threads, cell.train.precision, cell.train.compile) for cell in cells})
            > 1
        ):
            raise UsageError("a benchmark has one device, precision, compilation and number of threads; sweep none")
        task, train_settings = cells[0].task, cells[0].train
        device_of(train_settings)  # raises if the device is missing
        warn_of_an_unseen_gpu(train_settings)

        # A task with folds has several cells for each pair, of which one is enough.
        cells_of = {variant: list(group) for variant, group in itertools.groupby(cells, lambda cell: cell.task.variant)}
        groups = []
        for variant, variant_cells in cells_of.items():
            case_of = {cell.pair: ModelCase(cell) for cell in variant_cells}
            groups.append(CaseGroup(list(case_of.values()), variant))

        baseline = _baseline_label([cell.mixer.label for cell in cells])
        subject = f"the whole {task.name} model of the {task.preset} preset, on one batch of {task.dataset}"
        results = Benchmark(Conditions(train_settings, **limits), Path(scratch)).run(groups, modes, baseline, subject)

    # The variants' lengths are known only now that they have run.
    points = sorted(results.points, key=lambda point: (modes.index(point.mode), point.tokens or math.inf))
    return results._replace(points=points)


def _check_modes(modes: Sequence[str], known: Sequence[str], kind: str) -> list[str]:
    """Return the modes without repeats, or raise `UsageError` if one is unknown."""
    for mode in modes:
        if mode not in known:
            raise UsageError(unknown_name(kind, mode, known))
    return list(dict.fromkeys(modes))


def _with_baseline(matrix: Matrix) -> Matrix:
    """Return the matrix with attention as its first mixer. If it names none, the defaults and the plugins follow."""
    entries = matrix.mixers
    if not entries:
        entries = [MixerEntry(name=name) for name in (*DEFAULT_MIXERS, *load_plugins(matrix.plugins).mixers)]
    others = [entry for entry in entries if entry.name != BASELINE]
    return matrix.model_copy(update={"mixers": [MixerEntry(name=BASELINE), *others]})


def _baseline_label(labels: Sequence[str]) -> str:
    """Return attention's label or, if one of its options is swept, the label of its first variant."""
    return next(label for label in labels if label.partition("[")[0] == BASELINE)


def _describe_layer(shape: Shape, lengths: Sequence[int]) -> str:
    text = f"one layer of width {shape.dim} with {shape.heads} heads, batch {shape.batch}"
    if shape.grid_dims > 1:
        grids = [" x ".join(map(str, squarest_grid(tokens, shape.grid_dims))) for tokens in lengths]
        text += f"; unless causal, tokens form grids of {', '.join(grids)}"
    return text
