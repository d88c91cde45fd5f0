"""A depthwise convolution over tokens that knows padding, prefix tokens, causality and streams."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.mixers.depthwise import depthwise_conv2d
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.tokens import drop_padding, take


class TokenConvolution(nn.Module):
    """One filter and bias for each channel, over a sequence (a kernel of one axis) or a grid (two or three).

    If causal, the last tap of the first axis is the present; other axes stay centred. Prefix tokens pass through
    unchanged. In a sequence, the real tokens must come before the padding: see `real_first`.
    """

    def __init__(self, dim: int, kernel: tuple[int, ...], causal: bool) -> None:
        super().__init__()
        self.kernel, self.causal = kernel, causal
        bound = 1 / math.sqrt(math.prod(kernel))
        self.weight = nn.Parameter(torch.empty(dim, 1, *kernel).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(dim).uniform_(-bound, bound))

    def forward(self, x: Tensor, layout: Layout, past: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the convolved x [B, N, D] and, if causal, the inputs that the next call needs as its `past`."""
        # Zeroed here and not once at the input, since every bias on the way makes padding non-zero again.
        tokens = drop_padding(x, layout.keep)[:, layout.prefix :]
        if len(self.kernel) > 1:
            tokens = tokens.unflatten(1, layout.grid)
        padding = [size // 2 for size in self.kernel]
        if self.causal:
            if past is None:
                past = tokens.new_zeros(len(x), self.kernel[0] - 1, *tokens.shape[2:])
            tokens, padding[0] = torch.cat([past, tokens], dim=1), 0
            past = self._latest(tokens, layout)
        if layout.prefix == x.shape[1]:
            return x, past
        y = self._convolve(tokens.movedim(-1, 1), padding).movedim(1, -1).flatten(1, -2)
        return (torch.cat([x[:, : layout.prefix], y], dim=1) if layout.prefix else y), past

    def _convolve(self, x: Tensor, padding: list[int]) -> Tensor:
        if len(self.kernel) == 1:  # as an image one row high, which keeps the faster channels-last layout
            return depthwise_conv2d(x[:, :, None], self.weight[:, :, None], self.bias, [0, *padding])[:, :, 0]
        if len(self.kernel) == 2:
            return depthwise_conv2d(x, self.weight, self.bias, padding)
        return F.conv3d(x, self.weight, self.bias, padding=padding, groups=len(self.weight))

    def _latest(self, tokens: Tensor, layout: Layout) -> Tensor:
        reach = self.kernel[0] - 1
        if layout.keep is None or len(self.kernel) > 1:
            return tokens[:, tokens.shape[1] - reach :].clone()
        new = layout.keep[:, layout.prefix :].sum(1, keepdim=True)
        return take(tokens, new + torch.arange(reach, device=tokens.device))


def real_first(keep: Tensor, prefix: int) -> Tensor:
    """The order [B, N] that closes the gaps in a sequence: prefix, real tokens, padding."""
    is_padding = ~keep & (torch.arange(keep.shape[1], device=keep.device) >= prefix)
    return is_padding.to(torch.uint8).argsort(dim=1, stable=True)
