"""Train and score one cell with Lightning's `Trainer`. This code runs in each of the cell's processes."""

import logging
import math
import resource
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from mixmatrix.devices import autocast_type, compile_each, describe_hardware, device_of, open_device, using_threads
from mixmatrix.errors import one_line
from mixmatrix.matrix.cell.checkpoint import load_checkpoint, save_checkpoint, unwrapped
from mixmatrix.matrix.cell.folder import CellFolder
from mixmatrix.matrix.cell.model import build_model
from mixmatrix.matrix.events import Emit, Notice, Outcome
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.training.ddp import Ranks
from mixmatrix.matrix.training.layers import LayerStatistics
from mixmatrix.matrix.training.leaks import find_leak
from mixmatrix.matrix.training.monitor import DistillationStages, Diverged, Monitor
from mixmatrix.matrix.training.resume import CheckpointSaver, ResumeFile, ScoringProgress, can_resume_scoring
from mixmatrix.mixers.fast.kernels import describe_kernels, forget_kernels
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import blocks_of, slots_of
from mixmatrix.retries import with_retries
from mixmatrix.tasks.base import NonFiniteGradient, Task
from mixmatrix.tasks.common.batches import Share
from mixmatrix.tasks.data import DataInfo, TaskData, without_the_scored_split

PRECISIONS: dict[Any, Any] = {None: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


def train(cell: Cell, folder: CellFolder, ranks: Ranks, cores: int, debug: bool, emit: Emit) -> Outcome | None:
    """Train the cell from its last checkpoint, score it, and test it for leaks.

    The first rank leaves the artifacts in the cell's folder and returns the outcome. The other ranks return None,
    unless they diverge.
    """
    settings = cell.train
    resident_before = _peak_resident_bytes()
    device = ranks.connect(device_of(settings))
    open_device(settings)  # after `connect`, which chooses this process's GPU
    threads = settings.threads or cores
    forget_kernels()
    hardware = describe_hardware(settings, threads)
    if ranks.count > 1:
        hardware = f"{ranks.count} x {hardware}"

    with _quiet_lightning(), using_threads(threads):
        # Build the model and its data.
        task, info = build_model(cell, debug)
        if settings.compile:
            compile_each(blocks_of(task))
        if cell.is_trial:
            info = without_the_scored_split(info, task.Data)
        data = task.Data(task.settings, info, cell.seed)

        # Train and score, from the step that an earlier attempt reached.
        monitor = Monitor(cell.seed, settings.total_steps(len(info.splits["train"])), ranks, emit)
        resume_file = ResumeFile(folder.checkpoint, task, monitor.passes, emit)
        data.share = Share(ranks.rank, ranks.count, resume_file.step, cores)
        try:
            _fit_and_score(task, data, monitor, resume_file, folder, device)
        except Diverged as error:
            return Outcome("diverged", str(error), hardware=hardware, kernels=describe_kernels())
        ranks.gather_metrics(task.to(device))
        if ranks.rank > 0:
            return None

        # A tuning trial needs only its score. A final run also gets its costs and its artifacts.
        metrics = {"score": monitor.scores[info.scored_split][cell.task.metric], "cost/seconds": monitor.elapsed}
        notes: list[str] = []
        if not cell.is_trial:
            metrics |= _costs(monitor, device, resident_before)
            _write(lambda: save_checkpoint(cell, task, folder.artifacts / "checkpoint.pt"), emit)
            task.eval()
            with _noting_failure("extra scores", notes):
                metrics |= _extra_scores(task, info)
            with _noting_failure("preview", notes):
                _write(lambda: _draw_preview(task, data, folder.artifacts), emit)

        # The leak test comes last, because it adds samples to the task's metrics.
        ranks.release_metrics(task)
        leak = find_leak(task, data, cell.mixer.names)
    if leak:
        return Outcome("failed", leak, hardware=hardware, kernels=describe_kernels())
    return Outcome("finished", metrics=metrics, notes=tuple(notes), hardware=hardware, kernels=describe_kernels())


def _fit_and_score(
    task: Task, data: TaskData, monitor: Monitor, resume_file: ResumeFile, folder: CellFolder, device: torch.device
) -> None:
    ranks, steps, splits = monitor.ranks, monitor.steps, data.info.splits
    settings = ranks.train
    validate_every = max(math.ceil(steps / settings.validations) if "val" in splits else steps, 1)

    callbacks: list[Callback] = []
    if settings.fit_steps:
        callbacks.append(DistillationStages(task, data, monitor))  # it draws random numbers, so it precedes the seeding
    callbacks += [monitor, LayerStatistics(monitor)]
    callbacks.append(CheckpointSaver(resume_file.path, ranks, steps, validate_every, monitor.passes))
    if can_resume_scoring(task):
        callbacks.append(ScoringProgress(folder.scoring_progress(ranks.rank), ranks, resume_file.step, monitor.emit))

    trainer = Trainer(
        accelerator=device.type,
        **ranks.trainer_arguments(resume_file),
        precision=PRECISIONS[autocast_type(settings)],
        max_steps=steps,
        accumulate_grad_batches=monitor.passes,
        gradient_clip_val=settings.clip,
        val_check_interval=validate_every * monitor.passes,
        limit_val_batches=None if "val" in splits else 0,
        num_sanity_val_steps=0,
        inference_mode=False,  # a tensor that a mixer caches in inference mode cannot be trained with afterwards
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if resume_file.step and ranks.rank == 0:
        monitor.emit(Notice(f"goes on from its checkpoint at step {resume_file.step} of {steps}"))
    try:
        if steps:
            trainer.fit(task, datamodule=data, ckpt_path=resume_file.path if resume_file.step else None)
    except NonFiniteGradient as error:
        raise Diverged(monitor.explain_bad_gradient(trainer, task.to(device), error.weights)) from None
    if "val" in splits and monitor.validated_at != steps:
        trainer.validate(task, datamodule=data, verbose=False)
    if "test" in splits:
        trainer.test(task, datamodule=data, verbose=False)


def score_extras_of_checkpoint(cell: Cell, file: Path, debug: bool, cores: int, emit: Emit) -> Outcome:
    """Compute the further measures of a cell that finished earlier, such as its zero-shot scores, without training."""
    checkpoint = load_checkpoint(file)
    task, info = build_model(cell, debug)
    task.load_state_dict(checkpoint["weights"], strict=False)  # the mixers' weights are stored apart
    for slot_name, slot in slots_of(task).items():
        unwrapped(slot.mixer).load_state_dict(checkpoint["mixers"][slot_name]["weights"])
    with using_threads(cell.train.threads or cores):
        task.to(open_device(cell.train)).eval()
        return Outcome("finished", metrics=_extra_scores(task, info))


@torch.no_grad()
def _extra_scores(task: Task, info: DataInfo) -> dict[str, float]:
    scores = task.extra_scores(info.extras) if info.extras else {}
    return {f"extra/{name}": value for name, value in scores.items()}


@torch.no_grad()
def _draw_preview(task: Task, data: TaskData, folder: Path) -> None:
    reseed(data.seed, "preview", device=task.device)
    batch = task.transfer_batch_to_device(data.preview_batch(), task.device, 0)
    task.preview(batch, folder)


def _costs(monitor: Monitor, device: torch.device, resident_before: int) -> dict[str, float]:
    costs = {}
    if monitor.steps > monitor.ranks.train.fit_steps:
        costs["cost/step_time_ms"] = monitor.step_time_ms
    if device.type == "cuda":
        costs["cost/peak_memory_mb"] = torch.cuda.max_memory_allocated() / 2**20
    elif device.type != "mps":  # Apple's GPUs keep no record of their peak
        costs["cost/peak_memory_mb"] = (_peak_resident_bytes() - resident_before) / 2**20
    return costs


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _write(write: Callable[[], None], emit: Emit) -> None:
    """Write to the cell's folder, and wait for as long as the disk is full."""
    with_retries(write, "the disk", lambda text: emit(Notice(text)), math.inf)


@contextmanager
def _noting_failure(what: str, notes: list[str]) -> Iterator[None]:
    """Turn an error into a note, so that a failed picture or extra score does not cost the cell its score."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        notes.append(f"the {what} failed: {one_line(error)}")


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("pytorch_lightning")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
            warnings.filterwarnings("ignore", message=".*LeafSpec.*")
            warnings.filterwarnings("ignore", message="You have overridden `transfer_batch_to_device`")
            yield
    finally:
        logger.setLevel(level)
