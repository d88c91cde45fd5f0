"""Move small tensors between the host and a GPU without waiting for the work that is queued on it.

A plain copy in either direction waits. So do `torch.tensor(values, device=...)` and indexing with a list.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def sent(values: Tensor, device: torch.device) -> Tensor:
    """Return the values on the device."""
    if device.type == "cuda" and values.is_cpu:
        values = values.pin_memory()
    return values.to(device, non_blocking=device.type != "mps")  # Apple's GPUs would read it after it is freed


def fetched_later(values: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. The function returned waits for that copy alone, and not for work queued after it."""
    copy = values.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def fetch() -> Tensor:
        if arrived is not None:
            arrived.synchronize()
        return copy

    return fetch
