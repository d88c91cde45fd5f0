"""Callbacks that choose the weights to score: a moving average of the trained ones, or those that validated best."""

import copy
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import WeightAveraging

from mixmatrix.tasks.base import Task


def moving_average(decay: float, device: torch.device, ramp: float | None = None) -> Callback:
    """Return a callback that keeps an exponential moving average of the weights and buffers.

    The average is what is validated, and it is left in the model after training.

    With `ramp`, the decay is at most (1 + n) / (10 + n) for n = ramp * step, so that the first steps are forgotten.
    """
    return _MovingAverage(decay, device, ramp)


class _MovingAverage(WeightAveraging):
    """Makes each update itself. Torch's `AveragedModel` would read its count of updates from the GPU at every step."""

    def __init__(self, decay: float, device: torch.device, ramp: float | None) -> None:
        super().__init__(device)
        self.decay, self.ramp = decay, ramp

    @property
    def state_key(self) -> str:
        return WeightAveraging.__qualname__  # the name under which a `resume.pt` holds its state

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        if step <= self._latest_update_step:  # the step has further passes to come
            return
        self._latest_update_step = step
        decay = self.decay
        if self.ramp is not None:
            n = self.ramp * step
            decay = min(decay, (1 + n) / (10 + n))

        assert self._average_model is not None
        average = self._average_model.module
        means, values = [], []
        pairs = zip([*average.parameters(), *average.buffers()], [*task.parameters(), *task.buffers()], strict=True)
        for mean, value in pairs:
            if step > 1 and (mean.is_floating_point() or mean.is_complex()):
                means.append(mean)
                values.append(value)
            else:
                mean.copy_(value)
        if means:
            torch._foreach_lerp_(means, values, 1 - decay)


class KeepBest(Callback):
    """Gives the test split, and so the checkpoint, the weights that validated best.

    Without a test split it changes nothing, so it never selects on the split that is scored. One instance must serve
    training and testing, and come before a moving average, which swaps its weights out as validation ends.
    """

    def __init__(self) -> None:
        self.weights: dict[str, Any] | None = None
        self.merit = 0.0  # the best validation score, negated if lower is better
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "merit": self.merit, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self.merit, self.step = state["weights"], state["merit"], state["step"]

    def on_validation_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        assert isinstance(task, Task)
        score = task.scores()[task.metric_for(task.settings)]
        merit = score if task.higher_is_better else -score
        if self.weights is None or merit >= self.merit:
            self.weights = copy.deepcopy(task.state_dict())
            self.merit = merit
            self.step = trainer.global_step

    def on_test_start(self, trainer: Trainer, task: LightningModule) -> None:
        if self.weights is not None:
            task.load_state_dict(self.weights)

    def on_test_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self.weights is not None:
            task.log("val/best_step", float(self.step), logger=False)
