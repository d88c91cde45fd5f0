"""A trained model as plain values and tensors, which `torch.load(weights_only=True)` opens."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mixmatrix.errors import UsageError, one_line
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.setups import task_class
from mixmatrix.matrix.work.folder import save_whole
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.site import Site
from mixmatrix.registry.bridges import PlainModule, unbridged
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.pairing import pair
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
        "settings": cell.settings,
        "facts": json.loads(json.dumps(dict(task.facts))),
        "seed": cell.seed,
        "weights": {name: value for name, value in _weights(task).items() if not name.startswith(inside_slots)},
        "mixers": mixers,
    }
    save_whole(path, checkpoint)


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        written_as = checkpoint["format"]
    except Exception as error:
        raise UsageError(f"{path} is no checkpoint of mixmatrix, or is damaged ({one_line(error)[:200]})") from error
    if written_as > FORMAT:
        raise UsageError(f"{path} was written by a later mixmatrix; upgrade this one")
    return checkpoint


def restore(checkpoint: Mapping[str, Any], changed_options: Mapping[str, Mapping[str, Any]]) -> Task:
    """The trained model, in evaluation mode. `changed_options` are by mixer name, and must leave the weights alone."""
    cls = task_class(checkpoint["task"])
    task = cls(cls.Settings.model_validate(checkpoint["settings"]), checkpoint["facts"])
    task.load_state_dict(checkpoint["weights"])  # while the slots are empty
    for place, slot in slots_of(task).items():
        saved = checkpoint["mixers"][place]
        options = saved["options"] | changed_options.get(saved["name"], {})
        slot.mixer = pair(MIXERS.get(saved["name"]), options, Site(**saved["site"]), adapt=True, uses=slot.uses)
        unwrapped(slot.mixer).load_state_dict(saved["weights"])
    return task.eval()


def unwrapped(mixer: Mixer) -> nn.Module:
    """The plugin's own module."""
    mixer = unbridged(mixer)
    return mixer.module if isinstance(mixer, PlainModule) else mixer


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in module.state_dict().items()}
