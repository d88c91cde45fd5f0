"""Build a cell's model, and check before any training that its mixer fits and keeps to the rules."""

import traceback
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mixmatrix.errors import Unsupported
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.devices import device_of, mixes_precision, using_threads
from mixmatrix.matrix.events import Emit, Outcome
from mixmatrix.matrix.survey import survey
from mixmatrix.registry.bridges import unbridged
from mixmatrix.registry.catalog import Plugin
from mixmatrix.registry.checks.leaks import writes_to_prefix
from mixmatrix.registry.checks.subject import LONG, SHORT, Case, Subject
from mixmatrix.registry.checks.verdicts import breach, explained
from mixmatrix.registry.rules import rules_for
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import Slot, bridges_in_use, fill_slots, slots_of
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.data import DataInfo

RELIED_ON = {"shapes", "gradients", "batch", "future", "blocks", "padding", "mask", "inputs", "streaming"}


def build(cell: Cell, live: bool) -> tuple[Task, DataInfo]:
    """With `live`, plugins are those of this process and not their snapshots."""
    task, pattern = cell.setup.task.live() if live else cell.setup.task.load(), _pattern(cell, live)
    assert issubclass(task.cls, Task)
    info = cell.setup.load_data()
    reseed(cell.seed, "model")
    model = task.cls(task.cls.Settings.model_validate(cell.setup.settings), info.facts)
    fill_slots(model, pattern, cell.seed)
    return model, info


def preflight(cell: Cell, live: bool, cores: int, emit: Emit) -> Outcome:
    """`finished` here means fit to train."""
    with using_threads(cell.setup.settings["train"]["threads"] or cores):
        try:
            model, info = build(cell, live)
        except Unsupported as error:
            return Outcome("unsupported", str(error))

        device = torch.device(device_of(model.settings.train))
        seen = survey(model.to(device), info)
        subjects = _subjects(cell, live, model, seen.cases, device)
        if reason := _first_breach(subjects, mixes_precision(model.settings.train)):
            return Outcome("failed", reason)

        slots = slots_of(model).values()
        marks = _marks(model)
        read_from_prefix = [subject for slot, subject in subjects.items() if "prefix" in slot.uses]
        if read_from_prefix and not any(map(writes_to_prefix, read_from_prefix)):
            marks.append("cannot write to the class token, which is what the model reads")
        sizes = {"cost/parameters": parameters([model]), "cost/mixer_parameters": parameters(slots), **seen.costs}
        return Outcome("finished", metrics=sizes, marks=tuple(marks), bridges=tuple(bridges_in_use(model, exact=True)))


def paired(cell: Cell) -> Outcome:
    """Whether the mixer fits, with nothing checked."""
    try:
        return Outcome("finished", marks=tuple(_marks(build(cell, True)[0])))
    except Unsupported as error:
        return Outcome("unsupported", str(error))


def _marks(model: Task) -> list[str]:
    """The ways in which the model is not simply the task's with this mixer, as far as they are declared."""
    slots, marks = slots_of(model).values(), bridges_in_use(model, exact=False)
    for slot in slots:
        can = slot.mixer.capabilities
        waived = [rule for rule in rules_for(slot.site, slot.uses, can) if rule in can.exceptions]
        marks += [f"excepted from the rule {rule!r}: {can.exceptions[rule]}" for rule in waived]
    caveats = {slot.mixer.capabilities.caveat for slot in slots}
    marks += [f"{'in some layers, ' * (len(caveats) > 1)}{caveat}" for caveat in sorted(caveats) if caveat]
    if any(slot.starts_behind for slot in slots):
        marks.append("starts untrained in a pretrained model, where attention starts trained")
    return list(dict.fromkeys(marks))


def parameters(modules: Iterable[nn.Module]) -> float:
    return sum(weight.numel() for module in modules for weight in module.parameters() if weight.requires_grad)


def _subjects(
    cell: Cell, live: bool, model: Task, cases: Mapping[Slot, Case], device: torch.device
) -> dict[Slot, Subject]:
    """Each slot's mixer, on an input shaped like one that the model gave it."""
    pattern, subjects = _pattern(cell, live), {}
    for slot in slots_of(model).values():
        site, own = slot.site, unbridged(slot.mixer)
        case = cases.get(slot) or Case.near(min(site.max_len or LONG, LONG), site)
        short = [Case.near(SHORT, site)] if site.causal and case.length > SHORT else []
        uses = slot.uses - (set() if own.streams else {"step"})  # a stream that is recomputed only draws a sample
        plugin, options = pattern[site.layer % len(pattern)]
        subjects[slot] = Subject(plugin, options, site, (*short, case), uses, device, thorough=False)
    return subjects


def _first_breach(subjects: Mapping[Slot, Subject], mixed_precision: bool) -> str | None:
    """Causality is checked in every layer. The rest is checked in an even and an odd layer of each kind."""
    relied_on, checked = RELIED_ON | ({"precision"} if mixed_precision else set()), set()
    for slot, subject in subjects.items():
        site, can = slot.site, slot.mixer.capabilities
        kind = (replace(site, layer=site.layer % 2), slot.uses, subject.plugin.name, repr(subject.options), repr(slot))
        rules = {"future", "blocks"} if kind in checked else relied_on
        checked.add(kind)
        for rule in rules_for(site, subject.uses, can):
            if rule in rules and rule not in can.exceptions and (broken := breach(subject, rule)):
                if broken.__cause__ is not None:
                    traceback.print_exception(broken.__cause__)
                return f"in layer {site.layer}, {subject.plugin.name} {explained(rule, broken)}"
    return None


def _pattern(cell: Cell, live: bool) -> list[tuple[Plugin, Mapping[str, Any]]]:
    return [(choice.mixer.live() if live else choice.mixer.load(), choice.options) for choice in cell.contender.pattern]
