"""The stages of converting a pretrained model, each scored on the split that the run is scored on."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from mixmatrix.matrix.events import Measured
from mixmatrix.matrix.monitor import Monitor
from mixmatrix.matrix.scoring import score
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.data import TaskData


class Conversion(Callback):
    """Stands before the monitor, which seeds a step after this has drawn from the generators."""

    def __init__(self, task: Task, data: TaskData, monitor: Monitor) -> None:
        self.task, self.data, self.monitor = task, data, monitor
        self.fit_steps = task.settings.train.fit_steps

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            with self.task.teachers.in_place(task.device):
                self._report("original", 0)
            if self.task.teachers.slots:
                self._report("swapped", 0)
        elif batch_idx == self.fit_steps * self.monitor.passes:
            self._end_fitting()
            trainer.optimizers[0].state.clear()  # Adam's moments are those of another loss

    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self.fit_steps == self.monitor.steps:
            self._end_fitting()

    def _end_fitting(self) -> None:
        if self.task.teachers.slots:
            self._report("fitted", self.fit_steps)

    def _report(self, stage: str, step: int) -> None:
        found = score(self.task, self.data.scored_dataloader())[self.task.metric_for(self.task.settings)]
        self.monitor.emit(Measured(step, self.monitor.steps, {f"convert/{stage}": found}))
