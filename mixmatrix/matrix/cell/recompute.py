"""Save memory by running each mixer again in the backward pass. That changes no value, only the time of a step."""

import contextlib
import functools

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mixmatrix.mixers.collector import collecting, open_collector
from mixmatrix.mixers.layout import Layout
from mixmatrix.registry.slots import Slot, slots_of
from mixmatrix.tasks.common.rng_state import RandomState

SETTING = "train.recompute_mixers"
NOTE = "recomputed in the backward pass"


def recompute_mixers(model: nn.Module) -> None:
    """Make the model's slots keep only their inputs for the backward pass. Their mixers are then not compiled."""
    run = torch.compiler.disable(_run_and_forget)
    for slot in slots_of(model).values():
        slot.forward = functools.partial(run, slot)  # type: ignore[method-assign]


def _run_and_forget(slot: Slot, x: Tensor, layout: Layout | None = None) -> Tensor:
    mixer = slot.mixer
    if not torch.is_grad_enabled():
        return mixer(x, layout)
    buffers = {name: buffer.clone() for name, buffer in mixer.named_buffers()}
    random_state = RandomState(x.device)
    had_collector = open_collector() is not None
    has_run = False

    def run(x: Tensor) -> Tensor:
        nonlocal has_run
        if not has_run:
            has_run = True
            return mixer(x, layout)

        # The second run starts from where the first did. Its draws, running statistics and reports leave no trace.
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState(x.device).restore)
            random_state.restore()
            if had_collector:
                stack.enter_context(collecting())
            copies = {name: buffer.clone() for name, buffer in buffers.items()}
            return torch.func.functional_call(mixer, copies, (x, layout))

    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
