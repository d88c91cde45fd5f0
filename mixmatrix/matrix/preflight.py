"""Build a cell's model, and check before any training that its mixer fits and keeps to the rules."""

from collections.abc import Iterable

from torch import nn

from mixmatrix.errors import Unsupported
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.events import Emit, Outcome
from mixmatrix.registry.probes import Leak, check_causal, writes_to_prefix
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import bridges_in_use, fill_slots, slots_of
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.data import DataInfo


def build(cell: Cell, live: bool) -> tuple[Task, DataInfo]:
    """With `live`, plugins are those of this process and not their snapshots."""
    snapshots = [cell.setup.task, *(choice.mixer for choice in cell.contender.pattern)]
    task, *mixers = (snapshot.live() if live else snapshot.load() for snapshot in snapshots)
    assert issubclass(task.cls, Task)
    info = cell.setup.load_data()
    reseed(cell.seed, "model")
    model = task.cls(task.cls.Settings.model_validate(cell.setup.settings), info.facts)
    pattern = [(mixer, choice.options) for mixer, choice in zip(mixers, cell.contender.pattern, strict=True)]
    fill_slots(model, pattern, cell.seed)
    return model, info


def preflight(cell: Cell, live: bool, emit: Emit) -> Outcome:
    """`finished` here means fit to train."""
    try:
        model, _ = build(cell, live)
    except Unsupported as error:
        return Outcome("unsupported", str(error))

    slots = slots_of(model).values()
    for slot in slots:
        try:
            if slot.site.causal:
                check_causal(slot.mixer)
        except Leak as leak:
            return Outcome("failed", f"in layer {slot.site.layer} {leak}")

    marks = bridges_in_use(model, exact=False)
    read_from_prefix = [slot for slot in slots if "prefix" in slot.uses]
    if read_from_prefix and not any(writes_to_prefix(slot.mixer) for slot in read_from_prefix):
        marks.append("cannot write to the class token, which is what the model reads")
    if any(slot.starts_behind for slot in slots):
        marks.append("starts untrained in a pretrained model, where attention starts trained")
    sizes = {"cost/parameters": _parameters([model]), "cost/mixer_parameters": _parameters(slots)}
    return Outcome("finished", metrics=sizes, marks=tuple(marks), bridges=tuple(bridges_in_use(model, exact=True)))


def _parameters(modules: Iterable[nn.Module]) -> float:
    return sum(weight.numel() for module in modules for weight in module.parameters() if weight.requires_grad)
