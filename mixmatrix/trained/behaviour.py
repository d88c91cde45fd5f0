"""Observe all that a mixer's code contributes to a run, so that two versions of the code can be compared."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mixmatrix.devices import open_device
from mixmatrix.errors import UsageError
from mixmatrix.matrix.cell.checkpoint import options_of, unwrapped
from mixmatrix.matrix.cell.preflight import declared_marks
from mixmatrix.matrix.training.leaks import find_leak
from mixmatrix.mixers.collector import collecting, layer_means
from mixmatrix.mixers.ops.tokens import drop_padding
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.checks.violations import without_tf32
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import Slot, fill_slots, slots_of, tokens_and_layout
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.common.optimizer import grouped_weights
from mixmatrix.trained.saved_model import SavedModel
from mixmatrix.trained.unseen import training_data_at, unseen_data

TOLERANCE = 1e-4  # of a tensor's norm; reordering the arithmetic in float32 stays well below it
SMALLEST_GRADIENT = 1e-2  # of the largest; a gradient that is zero in theory is rounding alone, and has no scale
HELD_OUT_BATCHES = 2


@dataclass
class Behaviour:
    """What one version of the code does. Each key is a phrase that names the value."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    declarations: dict[str, str] = field(default_factory=dict)


def observe(saved: SavedModel, places: Sequence[str] = ()) -> Behaviour:
    """Run the trained model on held-out batches and through one training pass, and then build its mixers anew.

    Args:
        places: where to look for the run's own data, before the place at which it was trained.
    """
    path = next((place for place in places if training_data_at(saved, place)), None)
    settings, info, _ = unseen_data(saved, {}, path)
    seed = saved.checkpoint["seed"]
    task = saved.model(settings, info.facts).to(open_device(settings.train)).task
    data = task.Data(settings, info, seed)
    behaviour = Behaviour()

    with without_tf32():
        for number, batch in zip(range(HELD_OUT_BATCHES), data.scored_dataloader(), strict=False):
            with _recording_outputs(task, behaviour, f"on held-out batch {number}"), torch.no_grad():
                task.single_pass(task.transfer_batch_to_device(batch, task.device, 0))
        leak = find_leak(task, data, saved.mixer_names)
        if leak:
            raise UsageError(leak)
        _observe_training(task, next(iter(data.train_dataloader())), behaviour)

    _observe_declarations(task, behaviour)
    _observe_initial_weights(task, saved.checkpoint["mixers"], seed, behaviour)
    return behaviour


def _recording_outputs(task: Task, behaviour: Behaviour, occasion: str) -> contextlib.ExitStack:
    """Return a context in which each slot's output is recorded. What a mixer returns at padding does not count."""
    layer_of = {slot: layer for layer, slot in enumerate(slots_of(task).values())}

    def record(slot: Slot, args: Any, kwargs: Any, y: Tensor) -> None:
        _, layout = tokens_and_layout(args, kwargs)
        name = f"the output of layer {layer_of[slot]} {occasion}"
        behaviour.tensors[name] = drop_padding(y, layout.keep).detach().cpu()

    reseed("behaviour", device=task.device)
    hooks = contextlib.ExitStack()
    for slot in layer_of:
        hooks.enter_context(slot.register_forward_hook(record, with_kwargs=True))
    return hooks


def _observe_training(task: Task, batch: Any, behaviour: Behaviour) -> None:
    with _recording_outputs(task, behaviour, "in training mode"), collecting() as collector:
        loss = task.train().loss(task.transfer_batch_to_device(batch, task.device, 0))
    loss = sum(layer_means(collector.losses).values(), loss)
    loss.backward()
    behaviour.tensors["the training loss"] = loss.detach().cpu()
    for weight, name in _names_of_weights(task).items():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        behaviour.gradients[f"the gradient of {name}"] = gradient.cpu()


def _observe_declarations(task: Task, behaviour: Behaviour) -> None:
    behaviour.declarations["the list of its marks"] = repr(declared_marks(task))
    names = _names_of_weights(task)
    for options, weights in grouped_weights(task, task.settings.train, task.lr_scale).items():
        behaviour.declarations |= {f"the optimiser's treatment of {names[weight]}": repr(options) for weight in weights}


def _observe_initial_weights(task: Task, saved_mixers: Mapping[str, Any], seed: int, behaviour: Behaviour) -> None:
    by_layer = {mixer["site"]["layer"]: mixer for mixer in saved_mixers.values()}
    mixers = [by_layer.get(layer, by_layer[max(by_layer)]) for layer in range(max(by_layer) + 1)]
    fill_slots(task, [(MIXERS.get(mixer["name"]), options_of(mixer)) for mixer in mixers], seed)
    for layer, slot in enumerate(slots_of(task).values()):
        for name, value in unwrapped(slot.mixer).state_dict().items():
            if isinstance(value, Tensor):
                behaviour.tensors[f"the initial value of {name} in layer {layer}"] = value.cpu()


def _names_of_weights(task: Task) -> dict[nn.Parameter, str]:
    """Name a mixer's weights as its author does, without the prefixes of any bridges. The model's own follow."""
    names: dict[nn.Parameter, str] = {}
    for layer, slot in enumerate(slots_of(task).values()):
        names |= {weight: f"{name} in layer {layer}" for name, weight in unwrapped(slot.mixer).named_parameters()}
    return names | {weight: name for name, weight in task.named_parameters() if weight not in names}


def first_difference(old: Behaviour, new: Behaviour) -> str | None:
    """Describe the first way in which the two differ by more than rounding, or return None."""
    largest_gradient = max(float(gradient.norm()) for gradient in old.gradients.values())
    kinds = [(old.tensors, new.tensors, 0.0), (old.gradients, new.gradients, SMALLEST_GRADIENT * largest_gradient)]
    for old_values, new_values, least_norm in kinds:
        for name in {**old_values, **new_values}:
            if name not in old_values or name not in new_values or old_values[name].shape != new_values[name].shape:
                return f"{name} is new, is gone, or has another shape"
            error = _relative_error(old_values[name], new_values[name], least_norm)
            if not error <= TOLERANCE:
                return f"{name} differs by {error:.2g} of its size"
    for name in {**old.declarations, **new.declarations}:
        if old.declarations.get(name) != new.declarations.get(name):
            return f"{name} differs"
    return None


def _relative_error(old: Tensor, new: Tensor, least_norm: float) -> float:
    if torch.equal(old, new):  # a buffer may hold infinities
        return 0
    wide = torch.promote_types(old.dtype, torch.float64)
    return float((new.to(wide) - old.to(wide)).norm() / old.to(wide).norm().clamp(min=least_norm))
