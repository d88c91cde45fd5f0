"""PLGA's training step against attention's, in the default matrix: python benchmarks/plga_step.py [TASK,TASK]."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from side_by_side import allocate_as_a_worker_does, cpu_times, time_ratio

from mixmatrix.matrix.cell.model import build_model
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.plan.matrix_file import read_matrix
from mixmatrix.matrix.plan.planner import plan
from mixmatrix.mixers.ops.power_law import PowerLawOperator
from mixmatrix.registry.builtin import CORE_TASKS
from mixmatrix.tasks.common.optimizer import build_optimizer

ROUNDS = 31


class Step:
    """A bare training step of a cell's model, always on its first batch."""

    def __init__(self, cell: Cell) -> None:
        self.task, info = build_model(cell, debug=False)
        self.batch = next(iter(self.task.Data(self.task.settings, info, 0).train_dataloader()))
        self.optimizer = build_optimizer(self.task, self.task.settings.train, self.task.lr_scale, may_fuse=True)

    def gradients(self) -> None:
        self.optimizer.zero_grad()
        self.task.loss(self.batch).backward()

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.task.parameters(), self.task.settings.train.clip)
        self.optimizer.step()


def learners_products(step: Step) -> tuple[Callable[[], object], float]:
    """Return a function that takes only the matrix products of the metric learners in a step, and their GFLOP."""
    calls = []  # the rows and the weight of each call of a linear layer

    def note(operator: PowerLawOperator, arguments: tuple[torch.Tensor]) -> None:
        rows = arguments[0][..., 0].numel()
        calls.extend((rows, weight.detach()) for weight in operator.residuals.parameters() if weight.ndim == 2)

    hooks = [part.register_forward_pre_hook(note) for part in step.task.modules() if isinstance(part, PowerLawOperator)]
    step.gradients()
    for hook in hooks:
        hook.remove()
    inputs = {(rows, width): torch.randn(rows, width) for rows, weight in calls for width in weight.shape}

    def products() -> None:
        for rows, weight in calls:
            dy, x = (inputs[rows, width] for width in weight.shape)
            torch.mm(x, weight.T)
            torch.mm(dy, weight)
            torch.mm(dy.T, x)

    return products, sum(6 * rows * weight.numel() for rows, weight in calls) / 1e9


def compare(task: str, scratch: Path) -> str:
    cells = plan(read_matrix(None, {"tasks": task, "mixers": "attention,plga"}), scratch, in_processes=True)
    attention, plga = map(Step, cells)
    products, gflop = learners_products(plga)
    times = cpu_times([attention.gradients, attention.update, plga.gradients, plga.update, products], ROUNDS)
    baseline, step = ([a + b for a, b in zip(*parts, strict=True)] for parts in (times[:2], times[2:4]))
    more_updating = [ours - theirs for ours, theirs in zip(times[3], times[1], strict=True)]
    whole, multiplying, updating = (time_ratio(part, baseline) for part in (step, times[4], more_updating))
    return (
        f"{task}: {whole:.2f} of attention's step; the learners' products add {multiplying:.2f} ({gflop:.2f} GFLOP), "
        f"and the optimiser {updating:.2f}"
    )


if __name__ == "__main__":
    allocate_as_a_worker_does()
    for task in sys.argv[1].split(",") if sys.argv[1:] else CORE_TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            print(compare(task, Path(scratch)), flush=True)
