"""Convert other libraries' attention masks to a mixer's: bool tensors that are True where a token may be read."""

import torch
from torch import Tensor

from mixmatrix.errors import Unsupported

# An additive mask hides a token with -inf, a type's minimum, -1e9 or -1e4. All give a weight of exactly zero.
MAX_HIDING_VALUE = -1e3


def from_additive(mask: Tensor) -> Tensor:
    """Convert a mask that is added to attention's scores. Refuse one that does more than hide tokens."""
    if not mask.is_floating_point():
        raise Unsupported(f"a mask must be bool or floating, not {mask.dtype}")
    allowed = mask == 0
    if mask.requires_grad or not (allowed | (mask <= MAX_HIDING_VALUE)).all():
        raise Unsupported("this mask is a bias on attention's scores, which a mixer lacks; it may hold only 0 and -inf")
    return allowed


def from_sdpa(mask: Tensor | None, queries: int) -> Tensor | None:
    """Convert a mask in any form that `scaled_dot_product_attention` takes, to [B or 1, N, M]."""
    if mask is None:
        return None
    allowed = mask if mask.dtype == torch.bool else from_additive(mask)
    while allowed.ndim < 4:
        allowed = allowed[None]
    return drop_head_axis(allowed).expand(-1, queries, -1)


def drop_head_axis(allowed: Tensor) -> Tensor:
    """Turn [B, H, N, M] into [B, N, M]. Refuse a mask that differs between the heads."""
    if allowed.shape[1] > 1 and (allowed != allowed[:, :1]).any():
        raise Unsupported("a mixer takes one mask for all heads, and this one differs between them")
    return allowed[:, 0]


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """Return the mask [1, N, M] under which query n reads the keys up to n."""
    return torch.ones(1, queries, keys, dtype=torch.bool, device=device).tril()


def split_padding(allowed: Tensor | None, batch: int, causal: bool = False) -> tuple[Tensor | None, Tensor | None]:
    """Return a mask [B or 1, N, M] as `Layout.keep` and `Layout.mask`, of which at most one is not None.

    A mask that hides only padding, and with `causal` the future too, becomes `keep` [B, M], which every mixer takes.
    """
    if allowed is None:
        return None, None
    keep = allowed[:, -1]  # even under a causal mask, the last query reads every real token
    padding_only = keep[:, None]
    if causal:
        padding_only = padding_only & causal_mask(allowed.shape[1], allowed.shape[2], allowed.device)
    if (allowed != padding_only).any():
        return None, allowed
    if keep.all():
        return None, None
    return keep.expand(batch, -1), None


def without_window(allowed: Tensor, window: int) -> Tensor:
    """Take a sliding window out of a causal mask [B or 1, N, N], if the mask hides nothing else but padding."""
    N = allowed.shape[1]
    unwindowed = allowed.diagonal(dim1=1, dim2=2)[:, None] & causal_mask(N, N, allowed.device)
    return unwindowed if torch.equal(unwindowed.triu(1 - window), allowed) else allowed


def intersect(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the mask that allows what both allow. None allows everything."""
    if first is None:
        return second
    if second is None:
        return first
    return first & second
