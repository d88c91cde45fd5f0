"""Score a model outside Lightning's own passes."""

from collections.abc import Iterable
from typing import Any

import torch

from mixmatrix.matrix.devices import autocast_type
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.fitting import evaluating


def score(task: Task, batches: Iterable[Any]) -> dict[str, float]:
    dtype = autocast_type(task.settings.train)
    task.metrics.reset()
    with evaluating(task), torch.autocast(task.device.type, dtype, enabled=dtype is not None):
        for batch in batches:
            task.evaluate(task.transfer_batch_to_device(batch, task.device, 0))
    return task.scores()
