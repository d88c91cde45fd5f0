"""Running totals along the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.mixers.fast.tuned import tuned_for

CHUNK = 16
MIN_TOKENS = 256  # for fewer, one `cumsum` is quicker than a chunk's many operations


def prefix_sums(f: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return start [B, F] + sum_{j <= t} f_j for f [B, N, F], and a copy of the last sum, to keep as a state."""
    N = f.shape[1]
    if not tuned_for(f) or N < MIN_TOKENS:
        totals = f.cumsum(1) if start is None else f.cumsum(1) + start[:, None]
        return totals, totals[:, -1].clone()

    # On a CPU `cumsum` takes one number at a time. So it sums only the chunks' totals.
    chunks = (F.pad(f, (0, 0, 0, -N % CHUNK)) if N % CHUNK else f).unflatten(1, (-1, CHUNK))
    first = torch.zeros_like(f[:, :1]) if start is None else start[:, None]
    before = torch.cat([first, chunks.sum(2)], dim=1).cumsum(1)
    totals = _WithinChunks.apply(chunks, before[:, :-1], False).flatten(1, 2)
    if N % CHUNK:
        totals = totals[:, :N]
    return totals, before[:, -1].clone()


class _WithinChunks(torch.autograd.Function):
    """Running totals along axis 2 of [B, chunks, CHUNK, F], from `start`. Their gradient runs the other way."""

    @staticmethod
    def forward(ctx: Any, chunks: Tensor, start: Tensor, backwards: bool) -> Tensor:
        ctx.backwards = backwards
        totals = chunks.new_empty(chunks.shape)
        steps = list(zip(chunks.unbind(2), totals.unbind(2), strict=True))
        previous = start
        for tokens, total in reversed(steps) if backwards else steps:  # one token of every chunk at a time
            previous = torch.add(previous, tokens, out=total)
        return totals

    @staticmethod
    def backward(ctx: Any, dtotals: Tensor) -> tuple[Tensor, Tensor | None, None]:
        dchunks = _WithinChunks.apply(dtotals, dtotals.new_zeros(()), not ctx.backwards)
        return dchunks, dchunks[:, :, 0] if ctx.needs_input_grad[1] else None, None
