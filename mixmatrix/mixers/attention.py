"""Softmax attention (Vaswani et al., arXiv 1706.03762) through PyTorch's fused kernel.

o_t = sum_j softmax_j(q_t . k_j / sqrt(d)) v_j        for each head, over the tokens j that t may read
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.errors import UsageError
from mixmatrix.mixers.base import Capabilities, Mixer, State
from mixmatrix.mixers.layout import PLAIN, Layout
from mixmatrix.mixers.rotary import frequencies, rotate_adjacent
from mixmatrix.mixers.site import Site
from mixmatrix.mixers.tokens import drop_padding, positions, readable, real_tokens, sources


class KeyValueCache(NamedTuple):
    keys: Tensor  # [B, H, M, d]
    values: Tensor  # [B, H, M, d]
    keep: Tensor  # [B, M]


class Attention(Mixer):
    """Multi-head softmax attention: the baseline.

    It has no initialisation of its own, and takes that of the published model from the site's hints.

    Args:
        rotary: turn queries and keys by their position.
    """

    version = 1
    capabilities = Capabilities(causal=True, block_causal=True, cross=True, padding=True, pos=True, mask=True)

    def __init__(self, site: Site, rotary: bool = False) -> None:
        super().__init__(site)
        self.rotary = rotary
        self.head_dim = site.dim // site.heads
        if rotary and self.head_dim % 2:
            raise UsageError(f"rotary positions need an even head width, not {site.dim} / {site.heads} heads")
        self.query = _projection(site.dim, site.bias, site.init_std)
        self.key = _projection(site.dim, site.bias, site.init_std)
        self.value = _projection(site.dim, site.bias, site.init_std)
        self.out = _projection(site.dim, True, site.out_init_std or site.init_std)

    def forward(self, x: Tensor, layout: Layout = PLAIN) -> Tensor:
        return self.attend(*self.project(x, layout), x, layout)

    def step(self, x: Tensor, state: State = None, layout: Layout = PLAIN) -> tuple[Tensor, State]:
        return self.attend_cached(*self.project(x, layout, state), x, layout, state)

    def inherit_attention(self, weights: Mapping[str, Tensor]) -> None:
        """Start from a trained layer, given as the state dict of a `torch.nn.MultiheadAttention`."""
        for index, projection in enumerate((self.query, self.key, self.value)):
            projection.load_state_dict(
                {part: weights[f"in_proj_{part}"].chunk(3)[index] for part in ("weight", "bias")}
            )
        self.out.load_state_dict({part: weights[f"out_proj.{part}"] for part in ("weight", "bias")})

    def project(self, x: Tensor, layout: Layout, past: KeyValueCache | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [B, H, N, d], and keys and values [B, H, M, d]."""
        context, context_keep = sources(x, layout)
        context_pos = layout.context_pos if self.site.cross else layout.pos
        asking = drop_padding(x if layout.pos is None else x + layout.pos, layout.keep)
        answering = context if context_pos is None else drop_padding(context + context_pos, context_keep)

        q, k, v = (
            projected.unflatten(-1, (self.site.heads, self.head_dim)).transpose(1, 2)
            for projected in (self.query(asking), self.key(answering), self.value(context))
        )
        if self.rotary:
            seen = None if past is None else past.keep.sum(1)
            theta = frequencies(self.head_dim // 2, x)
            q = rotate_adjacent(q, positions(x, layout.keep, seen)[:, None, :, None] * theta)
            k = rotate_adjacent(k, positions(context, context_keep, seen)[:, None, :, None] * theta)
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: Layout) -> Tensor:
        if self.site.causal is True and layout.keep is None and layout.mask is None:
            return self._read(q, k, v, None, is_causal=True)
        return self._read(q, k, v, readable(x, layout, self.site.causal))

    def attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: Layout, past: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache]:
        new = KeyValueCache(k, v, real_tokens(x, layout.keep).clone())  # the caller may reuse its mask
        if past is None:
            return self.attend(q, k, v, x, layout), new

        # The kernel's own causal flag aligns to the first key, which is wrong against a longer cache.
        B, N, _ = x.shape
        among_new = readable(x, layout, self.site.causal)
        assert among_new is not None
        allowed = torch.cat([past.keep[:, None].expand(B, N, -1), among_new.expand(B, N, N)], dim=2)
        cache = KeyValueCache(
            torch.cat([past.keys, k], dim=2), torch.cat([past.values, v], dim=2), torch.cat([past.keep, new.keep], 1)
        )
        return self._read(q, cache.keys, cache.values, allowed), cache

    def _read(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, is_causal: bool = False) -> Tensor:
        dropout = self.site.dropout if self.training else 0.0
        if allowed is None:
            o = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=is_causal)
        else:
            # Kernels disagree on a row with nothing to read, so open it and then discard what it read.
            empty = ~allowed[:, None].any(-1, keepdim=True)
            o = F.scaled_dot_product_attention(q, k, v, allowed[:, None] | empty, dropout_p=dropout)
            o = torch.where(empty, 0, o)
        return self.out(o.transpose(1, 2).flatten(2))


def _projection(dim: int, bias: bool, std: float | None) -> nn.Linear:
    linear = nn.Linear(dim, dim, bias=bias)
    if std is not None:
        nn.init.normal_(linear.weight, std=std)
        if bias:
            nn.init.zeros_(linear.bias)
    return linear
