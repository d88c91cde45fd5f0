"""Sums and means over the tokens that each query may read, in time linear in their number unless a mask is given."""

from typing import NamedTuple

from torch import Tensor

from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Causality
from mixmatrix.mixers.tokens import (
    drop_padding,
    full_precision,
    last_readable,
    readable,
    real_tokens,
    source_keep,
    take,
)


class RunningSum(NamedTuple):
    total: Tensor  # [B, F]
    seen: Tensor  # [B], real tokens so far


class Sums(NamedTuple):
    total: Tensor  # [B, N or 1, F]
    count: Tensor  # type: ignore[assignment]  # [B or 1, N or 1, 1], of the tokens in each total
    state: RunningSum | None = None

    @property
    def mean(self) -> Tensor:
        """Zero with nothing to read."""
        return self.total / self.count.clamp(min=1)


def token_sums(f: Tensor, x: Tensor, layout: Layout, causal: Causality, past: RunningSum | None = None) -> Sums:
    """For each query in `x`, the sum of the features f [B, M, F] that it may read, continued from `past`."""
    if layout.mask is not None:
        weights = readable(x, layout, causal)
        assert weights is not None
        with full_precision(f):
            return Sums(weights.to(f.dtype) @ f, weights.sum(2, keepdim=True))

    keep = source_keep(layout)
    f, real = drop_padding(f, keep), real_tokens(f, keep)[..., None]
    if not causal:
        return Sums(f.sum(1, keepdim=True), real.sum(1, keepdim=True))

    total, count = f.cumsum(1), real.cumsum(1)
    if past is not None:
        total, count = total + past.total[:, None], count + past.seen[:, None, None]
    # Copies: a view would keep all N prefix sums alive in the state.
    state = RunningSum(total[:, -1].clone(), count[:, -1, 0].clone())
    if causal == "block":
        end = last_readable(x, layout, causal)
        total, count = take(total, end), take(count, end)
    return Sums(total, count, state)
