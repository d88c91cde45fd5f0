"""Means over the tokens that each query may read, in time linear in their number unless a mask is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Causality
from mixmatrix.mixers.tokens import drop_padding, last_readable, readable, real_tokens, take


class RunningSum(NamedTuple):
    total: Tensor  # [B, F]
    seen: Tensor  # [B], real tokens so far


def token_mean(f: Tensor, x: Tensor, layout: Layout, causal: Causality) -> Tensor:
    """For each query in `x`, the mean of features f [B, M, F]: [B, N or 1, F], and zero with nothing to read."""
    keep = layout.keep if layout.context is None else layout.context_keep
    if layout.mask is not None:
        weights = readable(x, layout, causal)
        assert weights is not None
        with torch.autocast(f.device.type, enabled=False):
            return weights.to(f.dtype) @ f / weights.sum(2, keepdim=True).clamp(min=1)
    if causal:
        return running_mean(f, layout, causal, None)[0]
    if keep is None:
        return f.mean(1, keepdim=True)
    return drop_padding(f, keep).sum(1, keepdim=True) / keep.sum(1).clamp(min=1)[:, None, None]


def running_mean(f: Tensor, layout: Layout, causal: Causality, past: RunningSum | None) -> tuple[Tensor, RunningSum]:
    """The causal or block-causal mean [B, N, F] as a ratio of prefix sums, continued from `past`."""
    total = drop_padding(f, layout.keep).cumsum(1)
    count = real_tokens(f, layout.keep).cumsum(1)
    if past is not None:
        total, count = total + past.total[:, None], count + past.seen[:, None]
    mean = total / count.clamp(min=1)[..., None]
    if causal == "block":
        mean = take(mean, last_readable(f, layout, causal))
    # Copies: a view would keep all N prefix sums alive in the state.
    return mean, RunningSum(total[:, -1].clone(), count[:, -1].clone())
