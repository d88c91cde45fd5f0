"""A model's network as an ONNX file, which is kept only if onnxruntime gives PyTorch's results."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mixmatrix.errors import Unsupported, UsageError, one_line
from mixmatrix.tasks.predictor import Predictor

Axes = Mapping[str, Mapping[int, str]]

TOLERANCE, DRAWS = 1e-3, 3  # of the largest output, and the inputs of each shape
BATCHES, SHARES = (2, 1, 3, 1), (1, 0.57, 0.23, 0)  # on which a file is verified; it is traced on the first


class _Wrong(Unsupported):
    """On the shapes that were traced, so fixing them would only give chance another try."""


class Exported(NamedTuple):
    inputs: dict[str, list[int | str]]  # their shapes, with names for the axes that are free
    error: float  # the largest, as a share of the largest output
    notes: list[str]


def write_onnx(model: Predictor, path: Path, about: Mapping[str, Any]) -> Exported:
    """With all axes free if that can be done, or else the batch alone, or else none."""
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UsageError(
            f'ONNX needs the extra onnx ({error}): pip install ".[onnx]" in a clone of mixmatrix'
        ) from error

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model(*model.example(1, 1))  # a task that cannot be exported says so here
        batch = {name: {0: "batch"} if 0 in axes else {} for name, axes in model.free_axes.items()}
        attempts = [model.free_axes, batch, {name: {} for name in batch}]
        cause = ""
        for axes in (axes for place, axes in enumerate(attempts) if axes not in attempts[:place]):
            try:
                _trace(model, axes, path, about)
                shapes, gap = _verify(model, axes, path)
                notes = [f"some axes are fixed, since with them free {cause}"] * bool(cause)
                if any(name != "batch" for own in axes.values() for name in own.values()):
                    notes.append(f"lengths past those of {_shapes(model.example(1, 1))} were not verified")
                return Exported(shapes, gap, notes)
            except _Wrong:
                raise
            except Unsupported as fault:
                cause = str(fault)
    raise Unsupported(cause)


def _examples(model: Predictor, axes: Axes) -> Iterator[tuple[Tensor, ...]]:
    free = {name for own in axes.values() for name in own.values()}
    for batch, share in zip(BATCHES, SHARES, strict=True):
        yield model.example(batch if "batch" in free else 1, share if free - {"batch"} else 1)


def _trace(model: Predictor, axes: Axes, path: Path, about: Mapping[str, Any]) -> None:
    from onnxscript import optimizer

    try:
        with _quiet():
            program = torch.onnx.export(
                model,
                next(_examples(model, axes)),
                input_names=list(axes),
                output_names=list(model.outputs),
                dynamic_shapes=tuple(dict(own) or None for own in axes.values()),
                custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
                optimize=False,  # which would take a floor such as + 1e-9 for + 0, and drop it
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise Unsupported(_cause(error)) from error
    assert program is not None
    with _quiet():
        for tidy in (optimizer.inline, optimizer.fold_constants, optimizer.remove_unused_nodes):
            tidy(program.model)
    program.model.metadata_props["mixmatrix"] = json.dumps(about)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """PyTorch's exporter has none, although ONNX's TopK keeps ties in order."""
    from onnxscript import opset18 as op

    return op.TopK(x, op.Gather(op.Shape(x), op.Constant(value_ints=[dim])), axis=dim, largest=descending)


def _verify(model: Predictor, axes: Axes, path: Path) -> tuple[dict[str, list[int | str]], float]:
    import onnxruntime

    options, worst = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session, traced = None, _shapes(next(_examples(model, axes)))
    for example in (example for _ in range(DRAWS) for example in _examples(model, axes)):
        shapes = _shapes(example)
        try:
            session = session or onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            found = session.run(None, {name: tensor.numpy() for name, tensor in zip(axes, example, strict=True)})
        except Exception as error:  # whose classes have no base in common
            raise Unsupported(f"onnxruntime fails on {shapes}: {one_line(error)[:300]}") from error
        gap = _gap(found, [tensor.numpy() for tensor in tree_leaves(model(*example))])
        if not gap <= TOLERANCE:
            fault = _Wrong if shapes == traced else Unsupported
            raise fault(f"onnxruntime differs from PyTorch on {shapes}, by {gap:.2g} of the largest output")
        worst = max(worst, gap)
    assert session is not None
    return {given.name: given.shape for given in session.get_inputs()}, worst


def _shapes(example: tuple[Tensor, ...]) -> str:
    return " and ".join(str(list(tensor.shape)) for tensor in example)


def _gap(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    gaps = [
        np.abs(theirs - ours).max() / max(np.abs(ours).max(), 1e-12) if theirs.shape == ours.shape else np.inf
        for theirs, ours in zip(found, expected, strict=True)
    ]
    return float(np.max(gaps))


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if "DataDependent" in type(error).__name__:
        return "it branches, or takes a shape, on the values of a tensor, which a graph cannot"
    return f"PyTorch's exporter fails: {one_line(error)[:300]}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed attempt would print its whole graph."""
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
