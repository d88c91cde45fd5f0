"""The convolutions that turn a line of pixels into a token for every four columns.

Lines of different widths pass through as one strip, with a blank frame before each. So a batch's padding costs nothing,
and BatchNorm never sees it. The blanks are zeroed after every layer, so to its neighbours each is a convolution's own
zero padding, and a line gets what it would get alone.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.tasks.handwriting.settings import FRAME, RecogniserSettings

Stride = tuple[int, int]  # down and across

STRIP_STEP = 32  # a strip's frames are a multiple of it, since a convolution is prepared anew for each size


class Stem(nn.Module):
    def forward(self, images: Tensor, keep: Tensor | None) -> Tensor:
        """Images [B, H, FRAME * N], whose real frames are `keep` [B, N] -> tokens [B, N, D]."""
        if keep is None:
            return self.read(images[:, None], None)

        # Join the real frames into one strip, with a blank frame before each line.
        B, N = keep.shape
        taken = F.pad(keep, (1, 0), value=True).flatten().nonzero()[:, 0]
        frames = F.pad(images, (FRAME, 0)).transpose(0, 1).reshape(-1, B * (N + 1), FRAME)[:, taken]  # [H, T, FRAME]
        real = taken % (N + 1) > 0
        spare = -len(real) % STRIP_STEP
        strip = F.pad(frames.flatten(1), (0, FRAME * spare))
        real = F.pad(real, (0, spare))

        # Read the strip, and put each token back in its line.
        tokens = self.read(strip[None, None], real)[0, : len(taken)]
        lines = tokens.new_zeros(B * (N + 1), tokens.shape[1]).index_copy(0, taken, tokens)
        return lines.view(B, N + 1, -1)[:, 1:]

    def read(self, x: Tensor, real: Tensor | None) -> Tensor:
        """[B, 1, H, FRAME * T] -> [B, T, D]. The frames that are not `real` [T] are blanks."""
        raise NotImplementedError


class ResNetStem(Stem):
    """HTR-VT's stem: a ResNet-18 without its last stage, which brings 64 rows down to one."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.first = _convolution(1, dim // 4, 3, (2, 1))
        stages = [(dim // 4, dim // 4, (2, 1)), (dim // 4, dim // 2, (2, 2)), (dim // 2, dim, (2, 2))]
        self.blocks = nn.ModuleList()
        for inputs, outputs, stride in stages:
            self.blocks.extend([Residual(inputs, outputs, stride), Residual(outputs, outputs, (1, 1))])

    def read(self, x: Tensor, real: Tensor | None) -> Tensor:
        x = _activate(self.first(x), real)
        x = _activate(F.max_pool2d(x, 3, (2, 1), 1), real)  # nothing is negative, so a blank never wins
        for block in self.blocks:
            x = block(x, real)
        return F.max_pool2d(x, 3, (2, 1), 1).amax(2).mT


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: Stride) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, (1, 1))
        self.shortcut = nn.Identity() if stride == (1, 1) else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor, real: Tensor | None) -> Tensor:
        return _activate(self.second(_activate(self.first(x), real)) + self.shortcut(x), real)


class PlainStem(Stem):
    """A stem for CPUs. Every convolution halves the height, the first two the width, and a column becomes a token."""

    def __init__(self, channels: tuple[int, ...], height: int, dim: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _convolution(inputs, outputs, 3, (2, 2 if layer < 2 else 1))
            for layer, (inputs, outputs) in enumerate(zip((1, *channels), channels, strict=False))
        )
        rows = math.ceil(height / 2 ** len(channels))
        self.project = nn.Linear(channels[-1] * rows, dim)

    def read(self, x: Tensor, real: Tensor | None) -> Tensor:
        x = x.to(memory_format=torch.channels_last)  # which is quicker on a CPU
        for layer in self.layers:
            x = _activate(layer(x), real)
        return self.project(x.permute(0, 3, 2, 1).flatten(2))


def build_stem(settings: RecogniserSettings) -> Stem:
    if settings.stem == "resnet":
        return ResNetStem(settings.dim)
    return PlainStem(settings.stem, settings.height, settings.dim)


def _convolution(inputs: int, outputs: int, kernel: int, stride: Stride) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _activate(x: Tensor, real: Tensor | None) -> Tensor:
    """Zero the blank frames, and apply ReLU."""
    if real is not None:
        x = x * real.repeat_interleave(x.shape[3] // len(real)).to(x.dtype)
    return x.relu()
