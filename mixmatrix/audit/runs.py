"""Audit a run of the store, and record the result in it."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mixmatrix.audit.decoding import compare_decoding
from mixmatrix.audit.verdict import Verdict, figures, judge
from mixmatrix.errors import UsageError
from mixmatrix.matrix.checkpoint import load_checkpoint, restore
from mixmatrix.matrix.devices import device_of
from mixmatrix.matrix.recording import log_metrics
from mixmatrix.matrix.records import TAG, Record
from mixmatrix.matrix.setups import describe_data
from mixmatrix.matrix.store import Store
from mixmatrix.mixers.plga import PLGA
from mixmatrix.tasks.data import DataInfo
from mixmatrix.tasks.reading.cache import with_progress
from mixmatrix.tasks.settings import TrainSettings
from mixmatrix.tasks.text.task import LanguageModelling
from mixmatrix.tasks.text.tokens import IGNORED


class Audit(NamedTuple):
    figures: dict[str, float]
    verdict: Verdict
    notes: list[str]


def audit_run(store: Store, record: Record, prompts: int, tokens: int, data: str | None) -> Audit:
    task = _trained_model(store, record)
    settings, context = task.settings, task.settings.model.context
    if context < 4:
        raise UsageError(f"a context of {context} tokens leaves no room for a prompt and its continuation")
    if data is not None:
        settings = settings.model_copy(update={"data": settings.data.model_copy(update={"path": data})})
    try:
        info = describe_data("text", settings)
    except UsageError as error:
        if data is not None:
            raise
        raise UsageError(f"{error}. If the run's text has moved, give it with --data") from error

    count = min(tokens, context // 2)
    chosen = _prompts(info, prompts, context - count)
    model = task.model.to(device_of(TrainSettings()))
    on_device = [prompt.to(model.embedding.device) for prompt in chosen]
    found = figures(compare_decoding(model, with_progress(on_device, "decoding"), count))

    lengths = f"{min(map(len, chosen))} to {max(map(len, chosen))} tokens"
    notes = [
        f"{len(chosen)} prompts of {lengths} from the {info.scored_split} split of {info.name}, and {count} more each."
    ]
    audit = Audit(found, judge(found), notes + _caveats([m for m in model.modules() if isinstance(m, PLGA)], context))
    _record(store, record, audit)
    return audit


def _trained_model(store: Store, record: Record) -> LanguageModelling:
    name = record.name
    if record.task != "text" or "plga" not in record.mixer.split("+"):
        raise UsageError(f"the audit is of plga on the task text, and {name} is {record.mixer} on {record.task}")
    if record.status != "finished":
        raise UsageError(f"{name} has no trained model: its status is {record.status}")
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        checkpoint = load_checkpoint(store.artifact(record.run_id, "checkpoint.pt", Path(scratch)))
    task = restore(checkpoint, {"plga": {"cache": "g"}})
    assert isinstance(task, LanguageModelling)
    return task


def _prompts(info: DataInfo, count: int, longest: int) -> list[Tensor]:
    """From windows spread over the scored split, with lengths spread from 1 to `longest`."""
    windows = info.splits[info.scored_split]
    places = np.linspace(0, len(windows), count, endpoint=False).astype(int)
    lengths = np.linspace(longest, 1, count).round().astype(int)
    texts = (windows[int(place)] for place in places)
    return [inputs[targets != IGNORED][:length] for (inputs, targets, _), length in zip(texts, lengths, strict=True)]


def _caveats(layers: list[PLGA], context: int) -> list[str]:
    if all(layer.constant for layer in layers):
        return ["This model's G_LM is a constant, so caching is exact by construction."]
    if any(layer.leaky for layer in layers):
        return ["This model was trained with the leaky Gram, so recomputing also revises earlier tokens."]
    if all(layer.chunk >= context for layer in layers):
        return [
            f"The context of {context} tokens is one chunk, so G_LM depends on the first token alone and caching is "
            "exact by construction. That is no sign of a collapsed operator: train with a smaller plga.chunk to see."
        ]
    return ["The verdict is on cache=kv and cache=g. The default, cache=exact, always equals recomputing."]


def _record(store: Store, record: Record, audit: Audit) -> None:
    log_metrics(store.client, record.run_id, {f"audit/{name}": value for name, value in audit.figures.items()})
    store.client.set_tag(record.run_id, f"{TAG}audit", audit.verdict.word)
    store.client.set_tag(record.run_id, f"{TAG}audit.details", " ".join([audit.verdict.sentence, *audit.notes]))
