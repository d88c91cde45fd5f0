"""Measure which tokens a mixer reads, by changing some and watching the others."""

import copy
import math

import torch
from torch import Tensor

from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Site
from mixmatrix.registry.seeding import reseed

TOLERANCE = 1e-4  # of the output's size; float32 rounding, an FFT's included, stays well below it
SHORT, LONGEST = 17, 2048
SIDE = 3  # of a grid, along each axis but the first
CUTS = 6


class Leak(Exception):
    """A mixer read tokens that its site forbids."""


def check_causal(mixer: Mixer) -> None:
    """Raise `Leak` if changing later tokens, or later blocks, moves an earlier output.

    A short input is cut at every place and one of the site's full length at a few, in training and in evaluation mode.
    """
    site = mixer.site
    longest = min(site.max_len or 256, LONGEST)
    for length in sorted({min(SHORT, longest), longest}):
        layout, length, unit = _layout(site, length)
        if length < 2 * unit:
            continue
        reseed("probe", length)
        cuts = torch.arange(unit, length, unit)
        if len(cuts) >= SHORT:
            cuts = torch.cat([cuts[[0, -1]], cuts[torch.randperm(len(cuts))[: CUTS - 2]]])
        earlier = torch.arange(length) < cuts[:, None]  # each row has its own cut
        x = torch.randn(len(cuts), length, site.dim)
        changed = torch.where(earlier[..., None], x, 1 + 2 * torch.randn_like(x))

        for mode in ("evaluation", "training"):
            moved = _movement(mixer, x, changed, layout, earlier, training=mode == "training")
            if moved.max() > TOLERANCE:
                row, token = divmod(int(moved.argmax()), length)
                raise Leak(
                    f"it reads the future: in {mode} mode, changing tokens {int(cuts[row])} to {length - 1} moved the "
                    f"output at token {token} by {float(moved.max()):.2g} of its size. The usual causes are a mean, "
                    "softmax or norm over all tokens, and a centred convolution"
                )


def writes_to_prefix(mixer: Mixer) -> bool:
    """Whether a class token's output depends on the other tokens."""
    layout, length, _ = _layout(mixer.site, SHORT)
    reseed("probe", "prefix")
    x = torch.randn(2, 1 + length, mixer.site.dim)
    changed = torch.cat([x[:, :1], torch.randn_like(x[:, 1:])], dim=1)
    is_prefix = (torch.arange(1 + length) == 0).expand(2, -1)
    layout = Layout(grid=layout.grid, block=layout.block, prefix=1)
    return bool(_movement(mixer, x, changed, layout, is_prefix, training=False).max() > TOLERANCE)


def _layout(site: Site, length: int) -> tuple[Layout, int, int]:
    """A layout of about `length` tokens that suits the site, its exact length, and the tokens in a block."""
    frame = (SIDE,) * (site.grid_dims - 1)
    rows = max(length // math.prod(frame), 2) if frame else length
    block = (math.prod(frame) if frame else SIDE) if site.causal == "block" else None
    return Layout(grid=(rows, *frame) if frame else None, block=block), rows * math.prod(frame), block or 1


@torch.no_grad()
def _movement(mixer: Mixer, x: Tensor, changed: Tensor, layout: Layout, watched: Tensor, training: bool) -> Tensor:
    """How far each watched output [B, N] moves when `x` becomes `changed`, relative to the outputs' size."""

    def output(tokens: Tensor, noise: float) -> Tensor:
        # A fresh copy and the same seed for each pass, so that dropout and running statistics repeat.
        reseed("probe", "weights")
        shaken = copy.deepcopy(mixer).train(training)
        for weight in shaken.parameters():  # several mixers start silent, and would pass for that reason alone
            fan_in = weight[0].numel() if weight.ndim > 1 else 1
            weight.add_(torch.randn_like(weight), alpha=noise / math.sqrt(fan_in))
        return shaken(tokens, layout)

    for noise in (0.5, 0.05, 0.0):  # some weights have a valid range, outside which the output is not finite
        before, after = output(x, noise), output(changed, noise)
        if before.isfinite().all() and after.isfinite().all():
            size = before[watched].square().mean().sqrt().clamp(min=torch.finfo(before.dtype).tiny)
            return torch.where(watched, (after - before).abs().amax(-1) / size, 0)
    raise FloatingPointError("its output on random tokens is not finite")
