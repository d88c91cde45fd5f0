"""Score a trained model again, at another length or resolution or on other data, and record that in its run."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mixmatrix.errors import Unsupported, UsageError
from mixmatrix.matrix.cells import short_hash
from mixmatrix.matrix.devices import device_of, running
from mixmatrix.matrix.recording import log_metrics
from mixmatrix.matrix.records import TAG, TRIAL
from mixmatrix.matrix.scoring import score
from mixmatrix.matrix.settings import is_decisive, task_class
from mixmatrix.matrix.setups import describe_data
from mixmatrix.matrix.validation import flattened
from mixmatrix.tasks.cores import usable_cores
from mixmatrix.tasks.data import SCORED_WHOLE, DataInfo
from mixmatrix.tasks.reading.cache import with_progress
from mixmatrix.trained.loading import Saved


class Rescored(NamedTuple):
    run: str
    dataset: str
    split: str
    fingerprint: str
    changes: dict[str, Any]  # to the settings of training
    metric: str
    scores: dict[str, float]
    notes: list[str]

    @property
    def key(self) -> str:
        return short_hash([self.fingerprint, self.split, self.changes])[:8]


def rescore(saved: Saved, overrides: Mapping[str, Any], data: str | None, whole: bool) -> Rescored:
    if whole and not data:
        raise UsageError("--whole is for other data than the run's; give it with --data")
    cls, (settings, info) = task_class(saved.checkpoint["task"]), saved.data(overrides, data, whole)
    is_own = _is_the_runs_data(saved, settings, info)
    if whole and is_own:
        raise UsageError(f"{saved.title} was trained on {info.name}, so it cannot be scored whole; drop --whole")
    if whole and SCORED_WHOLE not in info.notes:
        raise UsageError(f"{saved.checkpoint['task']} can score only a split of {info.name}; drop --whole")
    device = torch.device(device_of(settings.train))
    task = saved.model(settings, info.facts).to(device).task
    with running(settings.train, settings.train.threads or usable_cores()), torch.no_grad():
        try:
            scores = score(task, with_progress(task.Data(settings, info, 0).scored_dataloader(), "scoring"))
        except Unsupported as error:
            raise UsageError(f"{saved.title} cannot run on these settings: {error}") from error
        scores |= {
            f"extra/{key}": value for key, value in (task.extra_scores(info.extras) if info.extras else {}).items()
        }

    before, after = (flattened(each.model_dump(mode="json")) for each in (saved.settings({}), settings))
    changes = {key: value for key, value in after.items() if value != before.get(key) and is_decisive(key)}
    notes = [*saved.warnings, *([f"{info.name} is {TRIAL}"] if info.sample else []), *info.notes]
    if not is_own:
        notes.insert(0, "this may not be the data of the run, and nothing checks that the model was not trained on it")
        if _has_held_out(info):
            notes.append("--whole scores all of it")
    metric = cls.metric_for(settings)
    return Rescored(saved.title, info.name, info.scored_split, info.fingerprint, changes, metric, scores, notes)


def _is_the_runs_data(saved: Saved, settings: Any, info: DataInfo) -> bool:
    """Refuses settings that would cut another held-out part from it, since that could be one that was trained on."""
    as_trained = saved.settings({"data.path": settings.data.path})
    try:
        before = info if settings == as_trained else describe_data(saved.checkpoint["task"], as_trained)
    except UsageError:
        return False
    if saved.record is None:
        is_own = settings.data.path == saved.checkpoint["settings"]["data"]["path"]
    else:
        is_own = _contents(before.fingerprint) == _contents(saved.record.tags["data_fingerprint"])
    has_moved = _contents(info.fingerprint) != _contents(before.fingerprint)
    if is_own and has_moved and _has_held_out(info):
        raise UsageError(
            f"{info.name} has no split of its own to score, and these settings can hold out another part than "
            "training did; drop them, or give data with a val or test split"
        )
    return is_own


def _has_held_out(info: DataInfo) -> bool:
    return any("held out" in note for note in info.notes)


def _contents(fingerprint: str) -> str:
    """What follows a hyphen is of pretrained weights."""
    return fingerprint.partition("-")[0]


def record(saved: Saved, found: Rescored) -> None:
    """Beside the run's own score, which no report replaces with it."""
    assert saved.record is not None
    client, run_id = saved.store.client, saved.record.run_id
    log_metrics(client, run_id, {f"eval/{found.key}/{name}": value for name, value in found.scores.items()})
    about = {name: getattr(found, name) for name in ("dataset", "split", "fingerprint", "changes")}
    client.set_tag(run_id, f"{TAG}eval.{found.key}", json.dumps(about | {"warnings": saved.warnings}))
