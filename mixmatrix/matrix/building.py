"""A cell's model, with its mixers in place."""

from collections.abc import Mapping
from typing import Any

from mixmatrix.matrix.cells import Cell
from mixmatrix.registry.catalog import Plugin
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import fill_slots
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.data import DataInfo


def build(cell: Cell, live: bool) -> tuple[Task, DataInfo]:
    """With `live`, plugins are those of this process and not their snapshots."""
    task, pattern = cell.setup.task.live() if live else cell.setup.task.load(), pattern_of(cell, live)
    assert issubclass(task.cls, Task)
    info = cell.setup.load_data()
    reseed(cell.seed, "model")
    model = task.cls(task.cls.Settings.model_validate(cell.settings), info.facts)
    fill_slots(model, pattern, cell.seed)
    return model, info


def pattern_of(cell: Cell, live: bool) -> list[tuple[Plugin, Mapping[str, Any]]]:
    return [(choice.mixer.live() if live else choice.mixer.load(), choice.options) for choice in cell.contender.pattern]
