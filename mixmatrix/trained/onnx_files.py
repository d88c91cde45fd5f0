"""Export a model's network as an ONNX file, and verify that onnxruntime gives PyTorch's results with it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mixmatrix.errors import Unsupported, one_line
from mixmatrix.extras import require
from mixmatrix.tasks.predictor import Predictor

FreeAxes = Mapping[str, Mapping[int, str]]  # for each input, the names of the axes whose size may vary

TOLERANCE = 1e-3  # as a share of the largest output
# A file is verified at these sizes, and traced at the first. Each is a batch size and a share of the full lengths.
EXAMPLE_SIZES = ((2, 1), (1, 0.57), (3, 0.23), (1, 0))
EXAMPLES_PER_SIZE = 3


class _WrongOnTracedShapes(Unsupported):
    """The file is wrong on the very shapes that were traced. With fewer free axes it could pass only by chance."""


class OnnxExport(NamedTuple):
    inputs: dict[str, list[int | str]]  # their shapes, with names for the axes that are free
    error: float  # the largest difference from PyTorch, as a share of the largest output
    notes: list[str]


def require_onnx() -> None:
    for library in ("onnxruntime", "onnxscript"):
        require(library, "exporting to ONNX")


def write_onnx(model: Predictor, path: Path, metadata: Mapping[str, str]) -> OnnxExport:
    """Write the file with all of the model's free axes. If that fails, try the batch axis alone, and then none."""
    require_onnx()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model(*model.example(1, 1))  # a task that cannot be exported says so here
        last_failure = ""
        for axes in _axes_to_try(model):
            try:
                write_graph(model, next(_examples(model, axes)), axes, model.outputs, path, metadata)
                input_shapes, error = _verify(model, axes, path)
            except _WrongOnTracedShapes:
                raise
            except Unsupported as failure:
                last_failure = str(failure)
                continue

            notes = []
            if last_failure:
                notes.append(f"some axes are fixed, since with them free {last_failure}")
            if _axis_names(axes) - {"batch"}:
                notes.append(f"lengths past those of {_shapes_text(model.example(1, 1))} were not verified")
            return OnnxExport(input_shapes, error, notes)
    raise Unsupported(last_failure)


def _axes_to_try(model: Predictor) -> list[FreeAxes]:
    batch_only: FreeAxes = {name: {0: "batch"} if 0 in axes else {} for name, axes in model.free_axes.items()}
    all_fixed: FreeAxes = {name: {} for name in model.free_axes}
    distinct: list[FreeAxes] = []
    for axes in (model.free_axes, batch_only, all_fixed):
        if axes not in distinct:
            distinct.append(axes)
    return distinct


def _axis_names(axes: FreeAxes) -> set[str]:
    return {name for input_axes in axes.values() for name in input_axes.values()}


def _examples(model: Predictor, axes: FreeAxes) -> Iterator[tuple[Tensor, ...]]:
    """Yield random inputs at each of `EXAMPLE_SIZES`, as far as the free axes allow the size to vary."""
    names = _axis_names(axes)
    for batch, share in EXAMPLE_SIZES:
        yield model.example(batch if "batch" in names else 1, share if names - {"batch"} else 1)


def write_graph(
    model: nn.Module,
    inputs: tuple[Tensor, ...],
    axes: FreeAxes,
    outputs: Sequence[str],
    path: Path,
    metadata: Mapping[str, str],
) -> None:
    """Trace the model on the inputs, which `axes` names, and save its graph."""
    from onnxscript import optimizer

    try:
        with _silenced():
            program = torch.onnx.export(
                model,
                inputs,
                input_names=list(axes),
                output_names=list(outputs),
                dynamic_shapes=tuple(dict(input_axes) or None for input_axes in axes.values()),
                custom_translation_table={
                    torch.ops.aten.sort.stable: _stable_sort,
                    torch.ops.aten.logaddexp.default: _logaddexp,
                },
                optimize=False,  # the full optimiser takes an epsilon such as + 1e-9 for + 0, and drops it
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise Unsupported(_explain(error)) from error
    assert program is not None

    with _silenced():
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # these hold stack traces, with the user's paths
    program.save(path)


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Translate a stable sort, which PyTorch's exporter cannot. ONNX's TopK keeps ties in order."""
    from onnxscript import opset18 as op

    return op.TopK(x, op.Gather(op.Shape(x), op.Constant(value_ints=[dim])), axis=dim, largest=descending)


def _logaddexp(a: Any, b: Any) -> Any:
    """Translate log(exp(a) + exp(b)) so that neither term can overflow or vanish, unlike in PyTorch's exporter."""
    from onnxscript import opset18 as op

    return op.Add(op.Max(a, b), op.Softplus(op.Neg(op.Abs(op.Sub(a, b)))))


def _verify(model: Predictor, axes: FreeAxes, path: Path) -> tuple[dict[str, list[int | str]], float]:
    """Compare the file with the model on random inputs. Return its inputs' shapes and the largest error."""
    session = open_session(path)
    traced_shapes = _shapes_text(next(_examples(model, axes)))
    errors = [
        verified_error(session, model, example, was_traced=_shapes_text(example) == traced_shapes)
        for _ in range(EXAMPLES_PER_SIZE)
        for example in _examples(model, axes)
    ]
    return {argument.name: argument.shape for argument in session.get_inputs()}, max(errors)


def open_session(path: Path) -> Any:
    """Load a graph into ONNX Runtime, on the CPU and with as many threads as PyTorch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal errors only
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as failure:  # onnxruntime's errors have no common base class
        raise Unsupported(f"onnxruntime cannot load the graph: {one_line(failure)[:300]}") from failure


def verified_error(session: Any, model: nn.Module, inputs: tuple[Tensor, ...], was_traced: bool = True) -> float:
    """Return how far the graph's outputs are from the model's. Raise `Unsupported` if that is beyond rounding."""
    shapes = _shapes_text(inputs)
    feed = {argument.name: tensor.numpy() for argument, tensor in zip(session.get_inputs(), inputs, strict=True)}
    try:
        outputs = session.run(None, feed)
    except Exception as failure:
        raise Unsupported(f"onnxruntime fails on {shapes}: {one_line(failure)[:300]}") from failure

    error = _relative_error(outputs, [tensor.numpy() for tensor in tree_leaves(model(*inputs))])
    if not error <= TOLERANCE:  # a NaN fails too
        message = f"onnxruntime differs from PyTorch on {shapes}, by {error:.2g} of the largest output"
        raise _WrongOnTracedShapes(message) if was_traced else Unsupported(message)
    return error


def _shapes_text(example: tuple[Tensor, ...]) -> str:
    return " and ".join(str(list(tensor.shape)) for tensor in example)


def _relative_error(outputs: list[np.ndarray], expected_outputs: list[np.ndarray]) -> float:
    """Return the largest difference in any output, as a share of that output's largest expected value."""
    errors = []
    for output, expected in zip(outputs, expected_outputs, strict=True):
        if output.shape == expected.shape:
            errors.append(np.abs(output - expected).max() / max(np.abs(expected).max(), 1e-12))
        else:
            errors.append(np.inf)
    return float(np.max(errors))


def _explain(error: BaseException) -> str:
    """Describe the root cause of an error of PyTorch's exporter."""
    while error.__cause__ is not None:
        error = error.__cause__
    if "DataDependent" in type(error).__name__:
        return "it branches, or takes a shape, on the values of a tensor, which a graph cannot"
    return f"PyTorch's exporter fails: {one_line(error)[:300]}"


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide all logs, warnings and prints, because a failed export prints its whole graph."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(before)
