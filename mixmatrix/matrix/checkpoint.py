"""A trained model as plain values and tensors, which `torch.load(weights_only=True)` opens."""

import dataclasses
import json
from pathlib import Path

import torch
from torch import Tensor, nn

from mixmatrix.matrix.cells import Cell
from mixmatrix.registry.bridges import Bridge, PlainModule
from mixmatrix.registry.slots import slots_of
from mixmatrix.tasks.base import Task

FORMAT = 1


def save_checkpoint(cell: Cell, task: Task, path: Path) -> None:
    """Each mixer's weights stand apart, under its own names, so the file does not depend on the bridges around it."""
    slots, pattern = slots_of(task), cell.contender.pattern
    mixers = {}
    for place, slot in slots.items():
        choice = pattern[slot.site.layer % len(pattern)]
        mixers[place] = {
            "name": choice.mixer.name,
            "version": choice.mixer.version,
            "options": json.loads(json.dumps(choice.options, default=repr)),
            "site": dataclasses.asdict(slot.site),
            "weights": _weights(unwrapped(slot.mixer)),
        }
    inside_slots = tuple(f"{place}." for place in slots)
    checkpoint = {
        "format": FORMAT,
        "task": cell.setup.task.name,
        "task_version": cell.setup.task.version,
        "settings": cell.setup.settings,
        "facts": json.loads(json.dumps(dict(task.facts))),
        "seed": cell.seed,
        "weights": {name: value for name, value in _weights(task).items() if not name.startswith(inside_slots)},
        "mixers": mixers,
    }
    torch.save(checkpoint, path)


def unwrapped(mixer: nn.Module) -> nn.Module:
    """The plugin's own module."""
    while isinstance(mixer, Bridge):
        mixer = mixer.inner
    return mixer.module if isinstance(mixer, PlainModule) else mixer


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in module.state_dict().items()}
