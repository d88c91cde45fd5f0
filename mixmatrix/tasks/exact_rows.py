"""Rows of float64 in a metric's state. Not every device has that type, so they are held as their bits."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat


def as_state(sample: int, rows: np.ndarray, device: torch.device) -> Tensor:
    """`rows` [n, columns], each led by the number of its sample."""
    numbered = np.column_stack([np.full(len(rows), float(sample)), rows])
    return torch.from_numpy(np.ascontiguousarray(numbered)).view(torch.int64).to(device)


def rows_of(state: list[Tensor]) -> np.ndarray:
    return dim_zero_cat(state).cpu().view(torch.float64).numpy()
