"""Estimate the memory of a training step from what a forward pass saves for its gradients."""

import contextlib
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixmatrix.devices import autocast_type
from mixmatrix.registry.slots import slots_of, tokens_and_layout
from mixmatrix.tasks.base import Task

SAFE_SHARE = 0.7  # of the memory; the rest is for batches of greater sizes, workspaces and fragmentation
WORKING_TENSORS = 3  # as large as the largest that is saved, which the backward pass holds beside the saved ones


class Activations(NamedTuple):
    """The bytes that a forward pass saves."""

    outside_mixers: float  # with the mixers' inputs
    in_mixers: float
    largest_mixer: float
    largest_tensor: float

    def kept(self, recomputed: bool) -> float:
        return self.outside_mixers + (self.largest_mixer if recomputed else self.in_mixers)

    def times(self, factor: float) -> "Activations":
        return Activations(*(factor * size for size in self))


def estimate_peak(model: Task, activations: Activations, recomputed: bool) -> float:
    """Return the bytes of tensors that a training step holds at its peak, if each pass saves these activations."""
    train = model.settings.train
    copies = 5  # the weight, its gradient, Adam's two moments, and the copy that undoes a diverged update
    copies += bool(getattr(train, "ema", 0)) + getattr(train, "keep_best", False) + 2 * bool(getattr(train, "sam", 0))
    weights = sum(weight.nbytes * (copies if weight.requires_grad else 1) for weight in model.parameters())
    return weights + activations.kept(recomputed) + WORKING_TENSORS * activations.largest_tensor


def needs_recomputing(model: Task, activations: Activations, memory: float) -> bool:
    """Return whether a step comes near to filling the memory, and recomputing the mixers would lower its peak."""
    whole, recomputed = (estimate_peak(model, activations, recomputed) for recomputed in (False, True))
    return whole > SAFE_SHARE * memory and recomputed < 0.95 * whole


def measure_activations(model: Task, batch: Any, limit: float = math.inf) -> Activations:
    """Run the model's loss in its own precision. The pass stops once even recomputing would keep more than `limit`.

    What is saved is counted and then dropped, so a pass can be measured that would not fit.
    """
    seen = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
    sizes = [0]  # outside the mixers, and then in each call of one
    largest_tensor = 0
    held: list[list[Tensor]] | None = None  # by the mixer that is running, which may take gradients itself

    def so_far() -> Activations:
        return Activations(sizes[0], sum(sizes[1:]), max(sizes[1:], default=0), largest_tensor)

    def count(tensor: Tensor) -> list[Tensor]:
        nonlocal largest_tensor
        storage = tensor.untyped_storage()
        if storage not in seen:
            seen.add(storage)
            sizes[0 if held is None else -1] += storage.nbytes()
            largest_tensor = max(largest_tensor, storage.nbytes())
            if so_far().kept(recomputed=True) > limit:
                raise StopIteration
        if held is None:
            return []
        held.append([tensor.detach()])
        return held[-1]

    def enter_mixer(slot: Any, args: Any, kwargs: Any) -> None:
        nonlocal held
        count(tokens_and_layout(args, kwargs)[0])
        sizes.append(0)
        held = []

    def leave_mixer(*_: Any) -> None:
        nonlocal held
        for box in held or ():
            box.clear()
        held = None

    dtype = autocast_type(model.settings.train)
    with contextlib.ExitStack() as stack, contextlib.suppress(StopIteration):
        for slot in slots_of(model).values():
            stack.enter_context(slot.register_forward_pre_hook(enter_mixer, with_kwargs=True))
            stack.enter_context(slot.register_forward_hook(leave_mixer))
        stack.enter_context(torch.autocast(model.device.type, dtype, enabled=dtype is not None))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda box: box[0]))
        model.train().loss(model.transfer_batch_to_device(batch, model.device, 0))
    return so_far()


def extrapolated(of_two: Activations, of_three: Activations, samples: int) -> Activations:
    """Return the activations of a pass of any size, from those of two samples and of three."""
    return Activations(*(two + (samples - 2) * (three - two) for two, three in zip(of_two, of_three, strict=True)))
