"""Compare a GPU kernel with the plain form before its first use, and keep a record of which of the two ran."""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mixmatrix.errors import Unsupported, one_line
from mixmatrix.mixers.fast.tuned import runs_eagerly
from mixmatrix.mixers.ops.precision import full_precision

SAMPLES, TOKENS = 2, 150  # of a trial's inputs: more than two of any kernel's chunks, and no multiple of one
# The greatest error that counts as rounding, relative to the norm of each output and gradient.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.05, torch.bfloat16: 0.05}
PASSED = "ran"

_verdicts: dict[Hashable, str] = {}  # for each variant of each kernel that this process has tried
_in_use: dict[str, str] = {}


class Trial(NamedTuple):
    """Two functions that should agree on these inputs, in their outputs and in every input's gradient."""

    kernel: Callable[..., Sequence[Tensor]]
    plain: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]


def kernels_in_use() -> dict[str, str]:
    """Return, for each kernel that a mixer has asked for, "ran" or why the plain form ran in its place.

    It is empty where no kernel applies, as on a CPU. If any variant of a kernel has failed, that is what it says.
    """
    return dict(_in_use)


def describe_kernels() -> str:
    """Return `kernels_in_use` as one line."""
    return "; ".join(f"{name} {verdict}" for name, verdict in sorted(_in_use.items()))


def forget_kernels() -> None:
    """Start the record of `kernels_in_use` anew. No kernel is compared again."""
    _in_use.clear()


def runs_triton(x: Tensor) -> bool:
    """Return whether Triton's kernels can run on the device of `x`."""
    return x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")


def kernel_may_serve(x: Tensor) -> bool:
    """Return False for float64, for an empty batch, and wherever `runs_eagerly` asks for the plain form."""
    return runs_eagerly() and x.dtype != torch.float64 and x.numel() > 0


def is_trusted(name: str, dtype: torch.dtype, variant: Hashable, make_trial: Callable[[], Trial]) -> bool:
    """Return whether a kernel has passed its trial, which is held once for each type and `variant`. Warn if it fails.

    A variant is all that makes Triton compile other code, such as the device and the widths. A trial has inputs of its
    own: a mixer that starts silent would pass on its real ones, whatever the kernel did.
    """
    key = name, dtype, variant
    if key not in _verdicts:
        fault = _find_fault(make_trial, TOLERANCES[dtype])
        _verdicts[key] = f"{fault}, so the plain form ran" if fault else PASSED
        if fault:
            warnings.warn(f"{name} {fault}, so the plain form is used", RuntimeWarning, stacklevel=2)
    if _in_use.get(name, PASSED) == PASSED:
        _in_use[name] = _verdicts[key]
    return _verdicts[key] == PASSED


def _find_fault(make_trial: Callable[[], Trial], tolerance: float) -> str:
    # The caller may have switched gradients off, or be inside a checkpoint, which must not see the trial's tensors.
    own_tensors = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), own_tensors:
        try:
            trial = make_trial()
            ours = _results(trial.kernel, trial.inputs)
        except torch.OutOfMemoryError:  # that says nothing about the kernel
            raise
        except Exception as error:
            return f"raised {one_line(error)}"
        exact = _results(trial.plain, [tensor.double() for tensor in trial.inputs])
    gaps = [(found - true).norm() / true.norm() for found, true in zip(ours, exact, strict=True)]
    gap = float(torch.stack(gaps).max())
    return "" if gap <= tolerance else f"differs from the plain form by {gap:.2g} of its size"


def _results(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the function's outputs, and the gradients of a weighted sum of them."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with full_precision(inputs[0]):
        outputs = function(*inputs)
        weights = [torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype) for y in outputs]
        gradients = torch.autograd.grad(outputs, inputs, weights)
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def refuse_second_gradients(name: str, *outputs: Tensor) -> None:
    """Make a backward pass with `create_graph` raise, since autograd would take a kernel's gradients for constants."""

    def refuse(gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise Unsupported(f"{name} gives no gradient of a gradient; the plain form does, in float64")

    for output in outputs:
        if output.requires_grad:
            output.register_hook(refuse)
