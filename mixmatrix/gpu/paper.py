"""Train a task's `paper` model for a few steps on a made-up batch, within the memory of the usual GPU."""

import gc
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from mixmatrix.bench.timing import observe
from mixmatrix.devices import autocast_type, clock, open_device
from mixmatrix.gpu.checks import Finding, HostWaits, Settings
from mixmatrix.gpu.made_up import build_task, made_up
from mixmatrix.matrix.cell import recompute
from mixmatrix.matrix.cell.activations import estimate_peak, extrapolated, measure_activations, needs_recomputing
from mixmatrix.matrix.cell.memory import GB, USUAL_GPU_MEMORY
from mixmatrix.matrix.plan.settings import resolve_settings
from mixmatrix.matrix.training.ddp import Ranks
from mixmatrix.matrix.training.monitor import Monitor
from mixmatrix.matrix.training.trainer import PRECISIONS

STEPS = 4
LENGTH_OF_THE_RUN = 10_000  # so that none of the steps taken is one that logs


def check_training(name: str, task_name: str, mixer: str) -> Finding:
    """A step is one forward pass of the preset's size. Without a GPU, the preset is `smoke`."""
    device = open_device(Settings())
    preset, memory = ("paper", _limit_memory()) if device.type == "cuda" else ("smoke", USUAL_GPU_MEMORY)
    [(_, settings)] = resolve_settings([task_name], preset, {}, {})
    samples = settings.train.batch_size // settings.train.passes
    task = build_task(task_name, preset, mixer, {"train.batch_size": samples}).to(device)

    # Choose whether to recompute, as the preflight does.
    of_two, of_three = (measure_activations(task, made_up(task_name, settings, count)[1]) for count in (2, 3))
    activations = extrapolated(of_two, of_three, samples)
    recomputes = needs_recomputing(task, activations, memory)
    if recomputes:
        recompute.recompute_mixers(task)
    estimate = estimate_peak(task, activations, recomputes)

    monitor = Monitor(0, LENGTH_OF_THE_RUN, Ranks(task.settings.train), lambda event: None)
    last_step = _LastStep(monitor, device)
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        plugins=[LightningEnvironment()],
        precision=PRECISIONS[autocast_type(task.settings.train)],
        max_steps=STEPS,
        gradient_clip_val=settings.train.clip,
        limit_val_batches=0,
        callbacks=[monitor, last_step],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches: Any = [made_up(task_name, settings, samples)[1]] * STEPS
    loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch, pin_memory=device.type == "cuda")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        trainer.fit(task, loader)
        peak = torch.cuda.max_memory_allocated()
    else:
        weights = sum(weight.nbytes for weight in task.parameters())
        peak = weights + (observe(lambda: trainer.fit(task, loader), device).memory or 0)

    figures = {"samples": str(samples), "peak GiB": f"{peak / GB:.3g}", "estimated GiB": f"{estimate / GB:.3g}"}
    return Finding(name, "ok", figures | last_step.figures, f"its mixers are {recompute.NOTE}" if recomputes else "")


def _limit_memory() -> int:
    """Free what the last model held, and make the allocator fail beyond the usual GPU's memory. Return the limit."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(USUAL_GPU_MEMORY / total, 1.0))
    return min(USUAL_GPU_MEMORY, total)


class _LastStep(Callback):
    """Times the last step, and counts its waits."""

    def __init__(self, monitor: Monitor, device: torch.device) -> None:
        self.monitor, self.device = monitor, device
        self.waits = HostWaits(device)
        self.figures: dict[str, str] = {}

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == STEPS - 1:
            self.started = clock(self.device)
            self.waits.start()

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == STEPS - 1:
            waits = self.waits.stop()
            self.figures = {"ms": f"{1000 * (clock(self.device) - self.started):,.0f}", **waits}
            self.monitor.late_check.settle()
