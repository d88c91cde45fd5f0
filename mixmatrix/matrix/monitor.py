"""Seeds each training step, and reports what happens in it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from mixmatrix.matrix.devices import clock
from mixmatrix.matrix.events import Emit, Measured
from mixmatrix.registry.seeding import reseed
from mixmatrix.tasks.base import Task

FEWEST_POINTS, WIDEST_GAP = 40, 100  # of a training curve: in all, and in steps


class Diverged(Exception):
    """The loss or a score is no longer finite."""


class Monitor(Callback):
    def __init__(self, seed: int, steps: int, passes: int, emit: Emit) -> None:
        self.seed, self.steps, self.passes, self.emit = seed, steps, passes, emit
        self.interval = min(max(steps // FEWEST_POINTS, 1), WIDEST_GAP)
        self.recent: dict[str, list[Tensor]] = defaultdict(list)
        self.seconds: dict[int, float] = defaultdict(float)  # by step, for those that are logged
        self.step = 0
        self.validated_at = -1
        self.scores: dict[str, dict[str, float]] = {}

    @property
    def step_time_ms(self) -> float:
        return 1000 * statistics.median(self.seconds.values())

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        reseed(self.seed, "pass", batch_idx, device=task.device)
        self.step = batch_idx // self.passes + 1
        if self._is_logged:
            self.lr = trainer.optimizers[0].param_groups[0]["lr"]
            self.seconds[self.step] -= clock(task.device)

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for name, value in outputs.items():
            self.recent[name].append(value)
        if not self._is_logged:
            return
        self.seconds[self.step] += clock(task.device)
        if (batch_idx + 1) % self.passes == 0:
            # Only now is the device waited for. A NaN at any step since the last point shows in the mean.
            means = {name: float(torch.stack(values).float().mean()) for name, values in self.recent.items()}
            self.recent.clear()
            total = means.pop("loss")
            self._report(trainer, means | {"train/lr": self.lr})
            self._require_finite({"the training loss": total})

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._score(trainer, task, "val")
        self.validated_at = self.step

    def on_test_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._score(trainer, task, "test")

    @property
    def _is_logged(self) -> bool:
        return self.step % self.interval == 0 or self.step == self.steps

    def _score(self, trainer: Trainer, task: LightningModule, split: str) -> None:
        assert isinstance(task, Task)
        self.scores[split] = task.scores()
        if task.metric not in self.scores[split]:
            raise KeyError(f"the task's metric is {task.metric!r}, and its scores are {', '.join(self.scores[split])}")
        named = {f"{split}/{name}": value for name, value in self.scores[split].items()}
        self._report(trainer, named)
        self._require_finite(named)

    def _report(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self_logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.emit(Measured(self.step, self.steps, self_logged | metrics))

    def _require_finite(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise Diverged(f"{name} was {value} by step {self.step} of {self.steps}")
