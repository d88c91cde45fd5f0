"""Show an untrained model a few held-out samples, to learn what its mixers are asked and what they cost."""

import traceback
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from mixmatrix.mixers.layout import PLAIN
from mixmatrix.registry.checks.subject import Case
from mixmatrix.registry.macs import Work
from mixmatrix.registry.slots import Slot, slots_of
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.batches import Transformed
from mixmatrix.tasks.data import DataInfo

SAMPLES = 4


class Survey(NamedTuple):
    cases: dict[Slot, Case]  # the longest input of each
    costs: dict[str, float]  # for one sample; one that is unknown is left out


@torch.no_grad()
def survey(model: Task, info: DataInfo) -> Survey:
    """A model that cannot be evaluated outside a trainer gives an empty survey. A real fault shows again later."""
    cases: dict[Slot, Case] = {}

    def note(slot: Slot, args: Any, kwargs: Any) -> None:
        given = dict(zip(("x", "layout"), args, strict=False)) | kwargs
        case = Case.of(given["x"], given.get("layout") or PLAIN)
        cases[slot] = max(cases.get(slot, case), case, key=lambda each: each.length)

    try:
        batches = single_samples(model, info)
        with ExitStack() as stack:
            for slot in slots_of(model).values():
                stack.enter_context(slot.register_forward_pre_hook(note, with_kwargs=True))
            work = stack.enter_context(Work())
            for batch in batches:
                model.eval().evaluate(batch)
    except Exception:
        traceback.print_exc()
        return Survey(cases, {})
    return Survey(cases, {} if work.uncounted else {"cost/macs": work.macs / len(batches)})


def single_samples(model: Task, info: DataInfo) -> list[Any]:
    """Batches of one, so that none is padded, spread evenly over the scored split."""
    data = model.Data(model.settings, info, 0)
    samples = Transformed(info.splits[info.scored_split], data)
    chosen = np.unique(np.linspace(0, len(samples) - 1, SAMPLES, endpoint=False).astype(int))
    return [model.transfer_batch_to_device(data.collate([samples[int(i)]]), model.device, 0) for i in chosen]
