"""Rotary position embeddings (Su et al., arXiv 2104.09864), in the two channel layouts that papers use."""

import torch
from torch import Tensor

from mixmatrix.mixers.tokens import wide


def frequencies(pairs: int, like: Tensor) -> Tensor:
    """theta_i = 10000^(-i / pairs), in float32 or wider."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return 10000.0 ** (-torch.arange(pairs, device=like.device, dtype=dtype) / pairs)


def rotate_adjacent(x: Tensor, angle: Tensor) -> Tensor:
    """Turn each pair of channels (2i, 2i + 1) by angle[..., i]."""
    even, odd = wide(x).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack(_turn(even, odd, angle), dim=-1).flatten(-2).to(x.dtype)


def rotate_halves(x: Tensor, angle: Tensor) -> Tensor:
    """Turn each pair of channels (i, i + width / 2) by angle[..., i]."""
    first, second = wide(x).chunk(2, dim=-1)
    return torch.cat(_turn(first, second, angle), dim=-1).to(x.dtype)


def _turn(a: Tensor, b: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return a * cos - b * sin, b * cos + a * sin
