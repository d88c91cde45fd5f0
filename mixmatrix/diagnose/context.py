"""Measure a trained language model's loss on the same bytes, given more and more of the text before them."""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.devices import open_device
from mixmatrix.errors import Unsupported
from mixmatrix.matrix.store.connection import Store
from mixmatrix.matrix.store.records import TAG, Record
from mixmatrix.trained.saved_model import SavedModel
from mixmatrix.trained.unseen import unseen_data

PLACES, SPAN = 256, 8  # the bytes that are scored: so many spans of this length, spread evenly over the held-out text
LENGTHS = (12, 16, 24, 32, 64, 128, 256, 512, 1024)  # of the input, with the span
TOKENS_PER_PASS = 8192

_CURVE = "context_curve"  # the tag in which a run keeps its curve


class ContextCurve(NamedTuple):
    bits: dict[int, float]  # per byte, by the length of the input
    why_it_ends: str  # if the model cannot take all of `LENGTHS`


def context_curve(store: Store, run: Record, open_model: Callable[[Record], SavedModel]) -> ContextCurve:
    """Return the run's curve. It is measured once, and kept in the run."""
    if _CURVE in run.tags:
        bits, why_it_ends = json.loads(run.tags[_CURVE])
        return ContextCurve({int(length): value for length, value in bits.items()}, why_it_ends)

    saved = open_model(run)
    settings, info, _ = unseen_data(saved, {}, None)
    device = open_device(settings.train)
    windows = info.splits[info.scored_split]
    text = torch.cat([torch.as_tensor(windows[index][0]) for index in range(len(windows) - 1)])
    curve = measure_context(saved.model(settings).to(device), text.to(device))
    store.client.set_tag(run.run_id, TAG + _CURVE, json.dumps(curve))
    return curve


@torch.no_grad()
def measure_context(model: Callable[[Tensor], Tensor], text: Tensor) -> ContextCurve:
    """Score the model, which maps tokens [B, N] to logits, on the tokens `text`."""
    ends = torch.linspace(max(LENGTHS), len(text) - 1, PLACES).long()
    bits: dict[int, float] = {}
    for length in LENGTHS:
        windows = text[ends[:, None] + torch.arange(-length, 1)]
        try:
            if _reads_ahead(model, windows[:2, :-1]):
                return ContextCurve(bits, f"at {length} bytes it reads ahead")
            nats = sum(_nats_of_spans(model, batch) for batch in windows.split(TOKENS_PER_PASS // length))
        except Unsupported as error:
            return ContextCurve(bits, str(error))
        if not math.isfinite(nats):
            return ContextCurve(bits, f"at {length} bytes its loss is not finite")
        bits[length] = nats / (PLACES * SPAN * math.log(2))
    return ContextCurve(bits, "")


def _nats_of_spans(model: Callable[[Tensor], Tensor], windows: Tensor) -> float:
    logits = model(windows[:, :-1])[:, -SPAN:]
    return float(F.cross_entropy(logits.flatten(0, 1).float(), windows[:, -SPAN:].flatten(), reduction="sum"))


def _reads_ahead(model: Callable[[Tensor], Tensor], inputs: Tensor) -> bool:
    """A run has been tested for leaks at its own length only, so the span's first prediction is tested at each."""
    changed = torch.cat([inputs[:, : 1 - SPAN], inputs[:, 1 - SPAN :].flip(0, 1)], dim=1)
    before, after = model(inputs)[:, -SPAN], model(changed)[:, -SPAN]
    return bool((after - before).abs().max() > 1e-3 * before.abs().max())
