"""A cell's model, with its mixers in place."""

from collections.abc import Mapping
from typing import Any

from mixmatrix.errors import UsageError
from mixmatrix.matrix.cells import Cell
from mixmatrix.registry.catalog import Plugin
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import fill_slots, slots_of
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.data import DataInfo


def build(cell: Cell, live: bool) -> tuple[Task, DataInfo]:
    """With `live`, plugins are those of this process and not their snapshots."""
    task, pattern = cell.setup.task.live() if live else cell.setup.task.load(), pattern_of(cell, live)
    assert issubclass(task.cls, Task)
    info = cell.setup.load_data()
    reseed(cell.seed, "model")
    model = task.cls(task.cls.Settings.model_validate(cell.settings), info.facts)
    model.load_pretrained()
    if model.settings.train.fit_steps and all(slot.pretrained_attention is None for slot in slots_of(model).values()):
        raise UsageError("train.fit_steps fits mixers to a pretrained model's attention, and needs model.pretrained")
    fill_slots(model, pattern, cell.seed)
    return model, info


def pattern_of(cell: Cell, live: bool) -> list[tuple[Plugin, Mapping[str, Any]]]:
    return [(choice.mixer.live() if live else choice.mixer.load(), choice.options) for choice in cell.contender.pattern]
