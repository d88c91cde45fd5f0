"""Other libraries' masks, as bool tensors that are True where a token may be read."""

import torch
from torch import Tensor

from mixmatrix.errors import Unsupported

HIDDEN = -1e3  # hiding is written as -inf, a type's minimum, -1e9 or -1e4, and all give a weight of exactly zero


def unhidden(added: Tensor) -> Tensor:
    """Where a mask that is added to attention's scores leaves them alone."""
    if not added.is_floating_point():
        raise Unsupported(f"a mask must be bool or floating, not {added.dtype}")
    allowed = added == 0
    if added.requires_grad or not (allowed | (added <= HIDDEN)).all():
        raise Unsupported("this mask is a bias on attention's scores, which a mixer lacks; it may hold only 0 and -inf")
    return allowed


def for_all_heads(allowed: Tensor) -> Tensor:
    """[B, H, N, M] -> [B, N, M]."""
    if allowed.shape[1] > 1 and (allowed != allowed[:, :1]).any():
        raise Unsupported("a mixer takes one mask for all heads, and this one differs between them")
    return allowed[:, 0]


def from_sdpa(mask: Tensor | None, queries: int) -> Tensor | None:
    """[B or 1, N, M], from a mask in any form that `scaled_dot_product_attention` takes."""
    if mask is None:
        return None
    allowed = mask if mask.dtype == torch.bool else unhidden(mask)
    return for_all_heads(allowed[(None,) * (4 - allowed.ndim)]).expand(-1, queries, -1)


def in_order(queries: int, keys: int, device: torch.device) -> Tensor:
    """The causal mask, [1, N, M]."""
    return torch.ones(1, queries, keys, dtype=torch.bool, device=device).tril()


def split_padding(allowed: Tensor | None, batch: int, causal: bool = False) -> tuple[Tensor | None, Tensor | None]:
    """`keep` [B, M] if padding is all that the mask says, besides `causal`, and otherwise the mask itself."""
    if allowed is None:
        return None, None
    keep = allowed[:, -1]
    padding = keep[:, None] & in_order(allowed.shape[1], allowed.shape[2], allowed.device) if causal else keep[:, None]
    if (allowed != padding).any():
        return None, allowed
    return None if keep.all() else keep.expand(batch, -1), None


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first & second
