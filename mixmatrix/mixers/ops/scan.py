"""The linear recurrence h_t = a_t * h_{t-1} + b_t, in linear time and logarithmic depth.

Neighbours are merged in pairs, recursively. Nothing is divided by a product of decays, so nothing overflows.
"""

from typing import Any

import torch
from torch import Tensor


def scan(a: Tensor, b: Tensor) -> Tensor:
    """Return all h_t along axis 1 of b [B, N, ...], from h_{-1} = 0. `a` may broadcast along the later axes."""
    return _Scan.apply(a, b)


class _Scan(torch.autograd.Function):
    """The scan's gradient is the same recurrence run backwards, so only `a` and the result are kept."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        h = b.clone()
        _accumulate(a, h)
        return h

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor, Tensor]:
        a, h = ctx.saved_tensors
        db = scan(a.roll(-1, 1).flip(1), dh.flip(1)).flip(1)
        da = (db[:, 1:] * h[:, :-1]).sum_to_size(a[:, 1:].shape)
        return torch.cat([torch.zeros_like(a[:, :1]), da], dim=1), db


def _accumulate(a: Tensor, h: Tensor) -> None:
    """Turn b into h in place: merge each pair, scan the pairs, and then fill in the even positions."""
    N = h.shape[1]
    if N > 1:
        h[:, 1::2].addcmul_(a[:, 1::2], h[:, : N - 1 : 2])
        _accumulate(a[:, 1::2] * a[:, : N - 1 : 2], h[:, 1::2])
        h[:, 2::2].addcmul_(a[:, 2::2], h[:, 1 : N - 1 : 2])
