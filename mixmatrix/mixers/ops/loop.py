"""A loop that carries a state from step to step, and that an exported graph can run any number of times."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, Sequence[Tensor]]]  # (state, *inputs) -> the new state, and outputs


def loop(step: Step, state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Call `step` along axis 1 of the inputs. Return the last state, and each output stacked along axis 1."""
    if torch.compiler.is_exporting():
        return _in_the_graph(step, state, inputs)
    outputs = []
    for step_inputs in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
        state, step_outputs = step(state, *step_inputs)
        outputs.append(step_outputs)
    return state, [torch.stack(series, dim=1) for series in zip(*outputs, strict=True)]


def _in_the_graph(step: Step, state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Use PyTorch's operator for loops, which becomes ONNX's Scan. None of its results may share memory."""
    from torch._higher_order_ops.scan import scan

    def without_sharing(state: Tensor, step_inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        state, outputs = step(state, *step_inputs)
        return state.clone(memory_format=torch.contiguous_format), [output.clone() for output in outputs]

    state, outputs = scan(without_sharing, state.contiguous(), [tensor.movedim(1, 0) for tensor in inputs])
    return state, [output.movedim(0, 1) for output in outputs]
