"""Small layers that the backbone and the heads share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

SLOW_NORM: dict[str, Any] = {"eps": 1e-3, "momentum": 0.01}


class RowNorm(nn.BatchNorm1d):
    """Batch normalisation of rows [..., C], which falls back on its running statistics for a nearly empty batch."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if len(rows) > 1:
            return super().forward(rows).view_as(x)
        return F.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps).view_as(x)


def normed_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), RowNorm(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def xavier(module: nn.Module) -> None:
    for weight in module.parameters():
        if weight.ndim > 1:
            nn.init.xavier_uniform_(weight)
