"""Log what happens in each layer: the size of its mixer's output and gradient, and the mixer's own statistics."""

import contextlib
import functools
import math
from collections import defaultdict
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from mixmatrix.matrix.events import Measured
from mixmatrix.matrix.training.monitor import Monitor
from mixmatrix.mixers.collector import open_collector
from mixmatrix.mixers.ops.tokens import drop_padding, real_tokens
from mixmatrix.registry.slots import Slot, slots_of, tokens_and_layout


class LayerStatistics(Callback):
    """Emits `layers/NAME/LAYER` at the steps that the monitor names. Layers are numbered in the model's order.

    The slots have hooks during those steps alone. A compiled model runs them eagerly, or else every layer would be
    compiled again.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.values: dict[str, list[Tensor]] = defaultdict(list)  # of this step's passes, by the metric's name
        self.squares: dict[int, Tensor | float] = defaultdict(float)  # the sum over each layer's outputs in this step
        self.sizes: dict[int, Tensor | int] = defaultdict(int)  # the number of those outputs
        self.during_the_pass = contextlib.ExitStack()
        self.counts_before: dict[str, int] = {}  # of the collector's statistics, as the present slot was entered

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.monitor.looks_at_layers(self.monitor.step):
            return
        enter = self.during_the_pass.enter_context
        if self.monitor.ranks.train.compile:
            enter(torch.compiler.set_stance("force_eager"))
        for layer, slot in enumerate(slots_of(task).values()):
            enter(slot.register_forward_pre_hook(self._before_slot))
            enter(slot.register_forward_hook(functools.partial(self._after_slot, layer), with_kwargs=True))

    def _before_slot(self, slot: Slot, args: Any) -> None:
        self.counts_before = {name: len(values) for name, values in _statistics_so_far().items()}

    @torch.no_grad()
    def _after_slot(self, layer: int, slot: Slot, args: Any, kwargs: Any, y: Tensor) -> None:
        for name, values in _statistics_so_far().items():
            self.values[f"layers/{name}/{layer}"] += values[self.counts_before.get(name, 0) :]

        _, layout = tokens_and_layout(args, kwargs)
        self.squares[layer] += drop_padding(y.float(), layout.keep).square().sum()
        self.sizes[layer] += real_tokens(y, layout.keep).sum() * y.shape[-1]

    def on_before_optimizer_step(self, trainer: Trainer, task: LightningModule, optimizer: Any) -> None:
        """Emit the step's values. The gradients are those of the whole batch, before they are clipped."""
        if not self.monitor.looks_at_layers(self.monitor.step):
            return
        metrics = {name: float(torch.stack(values).mean()) for name, values in self.values.items() if values}
        for layer, slot in enumerate(slots_of(task).values()):
            gradients = [weight.grad for weight in slot.parameters() if weight.grad is not None]
            metrics[f"layers/gradient_norm/{layer}"] = float(nn.utils.get_total_norm(gradients))
            mean_square = float(self.squares[layer]) / max(int(self.sizes[layer]), 1)
            metrics[f"layers/activation_rms/{layer}"] = math.sqrt(mean_square)
        for collected in (self.values, self.squares, self.sizes):
            collected.clear()
        self.monitor.emit(Measured(self.monitor.step, self.monitor.steps, metrics))

    def on_train_batch_end(self, *_: Any) -> None:
        self.during_the_pass.close()

    def on_exception(self, *_: Any) -> None:
        self.during_the_pass.close()


def _statistics_so_far() -> dict[str, list[Tensor]]:
    collector = open_collector()
    return collector.statistics if collector else {}
