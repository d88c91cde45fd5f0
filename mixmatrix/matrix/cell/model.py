"""Build a cell's model with its mixers in place, and survey what the mixers are given and what they cost."""

import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mixmatrix.devices import switch_off_tf32
from mixmatrix.errors import UsageError, one_line
from mixmatrix.matrix.cell.recompute import recompute_mixers
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.registry.catalog import Plugin
from mixmatrix.registry.checks.under_test import Case
from mixmatrix.registry.costs import count_parameters, counting, describe_implementation
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import Slot, blocks_of, fill_slots, slots_of, tokens_and_layout
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.common.batches import Transformed
from mixmatrix.tasks.data import DataInfo

SURVEY_SAMPLES = 4


def build_model(cell: Cell, debug: bool) -> tuple[Task, DataInfo]:
    """Return the cell's untrained model and the description of its data.

    With `debug`, the plugins are those that this process has imported. Otherwise they come from their snapshots.
    """
    task_class = cell.task.snapshot.plugin(debug).cls
    assert issubclass(task_class, Task)
    pattern = load_pattern(cell, debug)
    info = cell.task.load_data()

    reseed(cell.seed, "model")
    model = task_class(task_class.Settings.model_validate(cell.settings), info.facts)
    model.load_pretrained()
    is_pretrained = any(slot.pretrained_attention is not None for slot in slots_of(model).values())
    if model.settings.train.fit_steps and not is_pretrained:
        raise UsageError("train.fit_steps distils a pretrained model's attention, and needs model.pretrained")
    fill_slots(model, pattern, cell.seed)
    if model.settings.train.recompute_mixers:
        recompute_mixers(model)
    switch_off_tf32()
    return model, info


def load_pattern(cell: Cell, debug: bool) -> list[tuple[Plugin, Mapping[str, Any]]]:
    """Return the plugin and the options of each mixer in the cell's pattern."""
    return [(layer.snapshot.plugin(debug), layer.options) for layer in cell.sized_mixer.pattern]


class Survey(NamedTuple):
    cases: dict[Slot, Case]  # the longest input that each slot was given
    costs: dict[str, float]  # parameters, and the MACs of one sample where they are known
    implementation: str = ""
    why_no_macs: str = ""


@torch.no_grad()
def survey(model: Task, info: DataInfo) -> Survey:
    """Run the untrained model on a few held-out samples.

    A model that raises an error here gives only its parameter counts. It may merely need a trainer around it, and a
    real fault shows again in training.
    """
    slots = list(slots_of(model).values())
    blocks = blocks_of(model)
    parts: dict[str, Sequence[nn.Module]] = {"": [model], "mixer_": slots, "block_": blocks}
    costs: dict[str, float] = {f"cost/{part}parameters": count_parameters(modules) for part, modules in parts.items()}
    cases: dict[Slot, Case] = {}

    def keep_longest_input(slot: Slot, args: Any, kwargs: Any) -> None:
        case = Case.of(*tokens_and_layout(args, kwargs))
        if slot not in cases or case.length > cases[slot].length:
            cases[slot] = case

    try:
        batches = _single_samples(model, info)
        with ExitStack() as stack:
            for slot in slots:
                stack.enter_context(slot.register_forward_pre_hook(keep_longest_input, with_kwargs=True))
            count = stack.enter_context(counting(model, {*slots, *blocks}))
            for batch in batches:
                model.eval().single_pass(batch)
    except Exception as error:
        traceback.print_exc()
        return Survey(cases, costs, why_no_macs=f"a trial evaluation raised {one_line(error)}")

    uncounted = sorted(count.work.uncounted)
    macs = {"": None if uncounted else count.work.macs, "mixer_": count.macs_in(slots), "block_": count.macs_in(blocks)}
    costs |= {f"cost/{part}macs": total / len(batches) for part, total in macs.items() if total is not None}
    operations = {name for slot in slots for name in count.names.get(slot, ())}
    why_no_macs = f"{' and '.join(uncounted[:3])} cannot be counted" if uncounted else ""
    return Survey(cases, costs, describe_implementation(operations), why_no_macs)


def _single_samples(model: Task, info: DataInfo) -> list[Any]:
    """Return batches of one sample, so that none is padded. They are spread evenly over the scored split."""
    data = model.Data(model.settings, info, 0)
    samples = Transformed(info.splits[info.scored_split], data)
    indices = np.unique(np.linspace(0, len(samples) - 1, SURVEY_SAMPLES, endpoint=False).astype(int))
    batches = [data.collate([samples[int(index)]]) for index in indices]
    return [model.transfer_batch_to_device(batch, model.device, 0) for batch in batches]
