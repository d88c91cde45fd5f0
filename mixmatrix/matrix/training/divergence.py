"""Notice that a loss or a gradient is not finite, and name the layer at fault.

On a CPU each value is looked at as it is computed. To do that on a GPU, the host would have to wait until the GPU had
run dry. So there a step's values are looked at one step later, and a copy of the weights takes the model back.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mixmatrix.matrix.training.ddp import Ranks
from mixmatrix.registry.seeding import reseed
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.common.passes import Pass
from mixmatrix.tasks.common.transfers import fetched_later


class Diverged(Exception):
    """The loss, a gradient or the score is no longer finite."""


class Replay(NamedTuple):
    """All that it takes to run the forward passes of a training step again."""

    trainer: Trainer
    task: Task
    batch: Any
    current_pass: Pass | None
    seed_key: tuple[int | str, ...]
    when: str  # as in "by step 3 of 100"

    def run(self) -> None:
        """Run all passes of the step. A loss that joins the passes is not finite if any of them is not."""
        reseed(*self.seed_key, device=self.task.device)
        self.task.current_pass = self.current_pass
        with self.trainer.precision_plugin.forward_context():
            list(self.task.run_all_passes(self.batch))

    def explain_bad_loss(self, loss: Tensor) -> str:
        return f"the training loss was {float(loss)} {self.when}; {describe_first_bad_output(self.task, self.run)}"

    def explain_bad_gradient(self, weights: list[str]) -> str:
        """Name the layer at fault, given the weights whose gradient is not finite."""
        # Of the layers that own those weights, the backward pass reaches first the one that started last.
        owners = {name.rpartition(".")[0] for name in weights}
        started, _ = _trace_layers(self.task, self.run)
        layer = next((path for path in reversed(started) if path in owners), min(owners))
        return (
            f"a gradient was not finite {self.when}; "
            f"going backwards, the first layer whose gradient is not finite is {_layer_name(self.task, layer)}"
        )


class _Unchecked(NamedTuple):
    """A step whose values are on their way to the host."""

    replay: Replay
    names: list[str]  # of the weights that have a gradient
    fetch: Callable[[], Tensor]  # gives the loss of each pass, and then the size of each of those gradients


class LateCheck:
    """Checks each step of a GPU before the next update, and before the weights are scored or saved."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.losses: list[Tensor] = []  # of the present step's passes
        self.unchecked: _Unchecked | None = None
        self.weights: dict[str, Tensor] = {}
        self.before_update: list[Tensor] = []  # the weights as the unchecked step had them

    @torch.no_grad()
    def before_an_update(self, replay: Replay) -> None:
        """Check the step before this one, whose values arrived long ago. Then send for those of this step."""
        self.settle()
        if not self.weights:
            self.weights = {name: weight for name, weight in replay.task.named_parameters() if weight.requires_grad}
            self.before_update = [torch.empty_like(weight) for weight in self.weights.values()]
        torch._foreach_copy_(self.before_update, list(self.weights.values()))

        gradients = {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}
        if replay.trainer.precision == "16-mixed":  # float16's scaling overflows on purpose
            gradients = {}
        sizes = torch._foreach_norm(list(gradients.values()), 1) if gradients else ()
        self.unchecked = _Unchecked(replay, list(gradients), fetched_later(torch.stack([*self.losses, *sizes])))
        self.losses = []

    @torch.no_grad()
    def settle(self) -> None:
        """Raise `Diverged` if the last update came from values that are not finite, and undo that update."""
        if self.unchecked is None:
            return
        replay, names, fetch = self.unchecked
        self.unchecked = None
        values = fetch()
        losses, sizes = values.split([len(values) - len(names), len(names)])
        if not values.isfinite().all():
            torch._foreach_copy_(list(self.weights.values()), self.before_update)

        # One device's bad loss spoils the gradients of all. Only that device can find the layer.
        bad_losses = losses[~losses.isfinite()]
        fault = self.ranks.first_of(replay.explain_bad_loss(bad_losses[0]) if len(bad_losses) else "")
        bad_weights = [name for name, is_finite in zip(names, sizes.isfinite().tolist(), strict=True) if not is_finite]
        if fault or bad_weights:
            raise Diverged(fault or replay.explain_bad_gradient(bad_weights))


class _BadOutput(Exception):
    """Ends a traced run at the first layer whose output is not finite. Its argument is that layer's path."""


def describe_first_bad_output(model: nn.Module, run: Callable[[], object]) -> str:
    _, layer = _trace_layers(model, run)
    if layer is None:
        return "every layer's output is finite"
    return f"the first layer whose output is not finite is {_layer_name(model, layer)}"


def _trace_layers(model: nn.Module, run: Callable[[], object]) -> tuple[list[str], str | None]:
    """Call `run`. Return the layers in the order in which they started, and the first whose output is not finite."""
    started: list[str] = []

    def note_start(path: str, module: nn.Module, args: Any) -> None:
        started.append(path)

    def check_output(path: str, module: nn.Module, args: Any, output: Any) -> None:
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.isfinite().all():
                raise _BadOutput(path)

    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(note_start, path)))
            hooks.enter_context(module.register_forward_hook(functools.partial(check_output, path)))
        try:
            run()
        except _BadOutput as bad:
            return started, bad.args[0]
    return started, None


def _layer_name(model: nn.Module, path: str) -> str:
    return f"{path or 'the task'} ({type(model.get_submodule(path)).__name__})"
