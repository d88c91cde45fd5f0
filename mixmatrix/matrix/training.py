"""Train and score one cell."""

import logging
import resource
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from mixmatrix.errors import one_line
from mixmatrix.matrix.building import build
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.checkpoint import save_checkpoint
from mixmatrix.matrix.devices import autocast_type, compile_each, device_of, running
from mixmatrix.matrix.events import Emit, Outcome
from mixmatrix.matrix.monitor import Diverged, Monitor
from mixmatrix.matrix.preflight import leak_after_training
from mixmatrix.matrix.tuning import without_the_scored_split
from mixmatrix.registry.costs import blocks_of
from mixmatrix.registry.seeding import reseed
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.data import DataInfo, TaskData
from mixmatrix.tasks.settings import TrainSettings

_PRECISIONS: dict[Any, Any] = {None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def train(cell: Cell, live: bool, cores: int, folder: Path, emit: Emit) -> Outcome:
    """Leaves the checkpoint and the task's previews in `folder`, unless the cell is a trial."""
    started, resident = time.perf_counter(), _peak_resident_bytes()
    how = TrainSettings.model_construct(**cell.settings["train"])
    with _quiet_lightning(), running(how, how.threads or cores) as hardware:
        task, info = build(cell, live)
        if how.compile:
            compile_each(blocks_of(task))
        if cell.is_trial:
            info = without_the_scored_split(info, task.Data)
        settings: TrainSettings = task.settings.train
        device = torch.device(device_of(settings))
        data = task.Data(task.settings, info, cell.seed)
        monitor = Monitor(cell.seed, settings.total_steps(len(info.splits["train"])), settings.passes, emit)
        trainer = _trainer(settings, device, monitor, validates="val" in info.splits)
        try:
            if monitor.steps:
                trainer.fit(task, datamodule=data)
            if "val" in info.splits and monitor.validated_at != monitor.steps:
                trainer.validate(task, datamodule=data, verbose=False)
            if "test" in info.splits:
                trainer.test(task, datamodule=data, verbose=False)
        except Diverged as error:
            return Outcome("diverged", str(error), hardware=hardware)

        metrics = {
            "score": monitor.scores[info.scored_split][task.metric],
            "cost/seconds": time.perf_counter() - started,
        }
        if cell.is_trial:
            return Outcome("finished", metrics=metrics, hardware=hardware)
        if monitor.steps:
            metrics["cost/step_time_ms"] = monitor.step_time_ms
        if device.type != "mps":  # which keeps no peak
            peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else _peak_resident_bytes() - resident
            metrics["cost/peak_memory_mb"] = peak / 2**20
        save_checkpoint(cell, task, folder / "checkpoint.pt")
        if leak := leak_after_training(cell, live, task.to(device)):
            return Outcome("failed", leak, hardware=hardware)
        extras, notes = _extra_scores(task, info, device)
        notes += _preview(task, data, device, folder)
    return Outcome("finished", metrics=metrics | extras, notes=notes, hardware=hardware)


def _trainer(train: TrainSettings, device: torch.device, monitor: Monitor, validates: bool) -> Trainer:
    return Trainer(
        accelerator=device.type,
        devices=1,
        precision=_PRECISIONS[autocast_type(train)],
        max_steps=monitor.steps,
        accumulate_grad_batches=train.passes,
        gradient_clip_val=train.clip,
        val_check_interval=max(-(-monitor.steps // train.validations), 1) * train.passes,
        limit_val_batches=None if validates else 0,
        num_sanity_val_steps=0,
        inference_mode=False,  # a tensor that a mixer caches in inference mode cannot be trained with afterwards
        callbacks=[monitor],
        plugins=[LightningEnvironment()],  # one process, even inside a Slurm job
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _extra_scores(task: Task, info: DataInfo, device: torch.device) -> tuple[dict[str, float], tuple[str, ...]]:
    """One that fails is noted, and does not cost the cell its score."""
    try:
        with torch.no_grad():
            scores = task.to(device).eval().extra_scores(info.extras) if info.extras else {}
    except Exception as error:
        traceback.print_exc()
        return {}, (f"the extra scores failed: {one_line(error)}",)
    return {f"extra/{name}": value for name, value in scores.items()}, ()


def _preview(task: Task, data: TaskData, device: torch.device, folder: Path) -> tuple[str, ...]:
    """A picture that fails is noted, and does not cost the cell its score."""
    try:
        reseed(data.seed, "preview", device=device)
        batch = task.transfer_batch_to_device(data.preview_batch(), device, 0)
        with torch.no_grad():
            task.to(device).eval().preview(batch, folder)
    except Exception as error:
        traceback.print_exc()
        return (f"the preview failed: {one_line(error)}",)
    return ()


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("pytorch_lightning")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
            warnings.filterwarnings("ignore", message=".*LeafSpec.*")
            yield
    finally:
        logger.setLevel(level)
