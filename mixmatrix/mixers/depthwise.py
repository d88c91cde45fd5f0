"""A depthwise 2-D convolution whose backward pass is fast on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def depthwise_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
    """`F.conv2d` of x [B, C, H, W] with a filter for each channel, weight [C, 1, h, w]."""
    learning = torch.is_grad_enabled() and weight.requires_grad
    if learning and x.is_cpu and x.dtype == torch.float32 and len(x) and not torch.is_autocast_enabled("cpu"):
        return _FoldedGradient.apply(x, weight, bias, *padding)
    return F.conv2d(x, weight, bias, padding=padding, groups=len(weight))


class _FoldedGradient(torch.autograd.Function):
    """oneDNN has no fast kernel for the gradient of a wide depthwise filter, so it is taken as a forward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, columns: int) -> Tensor:
        return F.conv2d(x, weight, bias, padding=(rows, columns), groups=len(weight))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, *ctx.padding = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        B, C, H, W = x.shape
        full = [taps - 1 - padded for taps, padded in zip(weight.shape[2:], ctx.padding, strict=True)]
        dx = F.conv2d(dy, weight.flip(2, 3), padding=full, groups=C)
        # Every sample's channels side by side, channels last, each filtered with its own dy.
        folded = x.permute(2, 3, 0, 1).reshape(1, H, W, B * C).movedim(-1, 1)
        dw = F.conv2d(folded, dy.flatten(0, 1)[:, None], padding=ctx.padding, groups=B * C)  # [1, B C, h, w]
        db = dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return dx, dw.reshape(B, *weight.shape).sum(0), db, None, None
