"""Show an untrained model a few held-out samples, to learn what its mixers are asked and what they cost."""

import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mixmatrix.errors import one_line
from mixmatrix.registry.checks.subject import Case
from mixmatrix.registry.costs import counting, implementation, parameters
from mixmatrix.registry.slots import Slot, blocks_of, called_with, slots_of
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.batches import Transformed
from mixmatrix.tasks.data import DataInfo

SAMPLES = 4


class Survey(NamedTuple):
    cases: dict[Slot, Case]  # the longest input of each
    costs: dict[str, float]  # MACs are for one sample, and are left out where they are unknown
    implementation: str = ""
    uncounted: str = ""  # why they are


@torch.no_grad()
def survey(model: Task, info: DataInfo) -> Survey:
    """A model that cannot be evaluated outside a trainer gives only its size. A real fault shows again later."""
    slots, blocks = list(slots_of(model).values()), blocks_of(model)
    parts: dict[str, Sequence[nn.Module]] = {"": [model], "mixer_": slots, "block_": blocks}
    costs: dict[str, float] = {f"cost/{part}parameters": parameters(modules) for part, modules in parts.items()}
    cases: dict[Slot, Case] = {}

    def note(slot: Slot, args: Any, kwargs: Any) -> None:
        case = Case.of(*called_with(args, kwargs))
        cases[slot] = max(cases.get(slot, case), case, key=lambda each: each.length)

    try:
        batches = _single_samples(model, info)
        with ExitStack() as stack:
            for slot in slots:
                stack.enter_context(slot.register_forward_pre_hook(note, with_kwargs=True))
            count = stack.enter_context(counting(model, {*slots, *blocks}))
            for batch in batches:
                model.eval().single_pass(batch)
    except Exception as error:
        traceback.print_exc()
        return Survey(cases, costs, uncounted=f"a trial evaluation raised {one_line(error)}")

    whole = None if count.work.uncounted else count.work.macs
    totals = {"": whole, "mixer_": count.macs_in(slots), "block_": count.macs_in(blocks)}
    costs |= {f"cost/{part}macs": macs / len(batches) for part, macs in totals.items() if macs is not None}
    names = {name for slot in slots for name in count.names.get(slot, ())}
    uncounted = " and ".join(sorted(count.work.uncounted)[:3])
    return Survey(cases, costs, implementation(names), uncounted and f"{uncounted} cannot be counted")


def _single_samples(model: Task, info: DataInfo) -> list[Any]:
    """Batches of one, so that none is padded, spread evenly over the scored split."""
    data = model.Data(model.settings, info, 0)
    samples = Transformed(info.splits[info.scored_split], data)
    chosen = np.unique(np.linspace(0, len(samples) - 1, SAMPLES, endpoint=False).astype(int))
    return [model.transfer_batch_to_device(data.collate([samples[int(i)]]), model.device, 0) for i in chosen]
