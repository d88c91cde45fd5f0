"""Softmax attention (Vaswani et al., arXiv 1706.03762) through PyTorch's fused kernel.

o_t = sum_j softmax_j(q_t . k_j / sqrt(d)) v_j        for each head, over the tokens j that t may read
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.errors import UsageError
from mixmatrix.mixers.base import Capabilities, State
from mixmatrix.mixers.fast.cache_buffer import appended, has_no_padding, note_no_padding
from mixmatrix.mixers.layout import PLAIN, Layout
from mixmatrix.mixers.ops.masks import readable
from mixmatrix.mixers.ops.precision import upcast
from mixmatrix.mixers.ops.projections import Projected, merge
from mixmatrix.mixers.ops.rotary import rotary_angles, rotate_adjacent
from mixmatrix.mixers.ops.tokens import positions, real_tokens
from mixmatrix.mixers.site import Site


class KeyValueCache(NamedTuple):
    keys: Tensor  # [B, H, M, d]
    values: Tensor  # [B, H, M, d]
    keep: Tensor  # [B, M]

    @property
    def seen(self) -> Tensor:
        return self.keep.sum(1)


class Attention(Projected):
    """Multi-head softmax attention: the baseline.

    It takes its biases, dropout and initialisation from the site's hints, and so from the published model. In a
    present-day block, as in the presets `quick` and `small`, the hints also give it rotary positions and QK norm.

    Args:
        rotary: rotate queries and keys by their position, counting a grid row by row. By default it does so where the
            site has rotary positions, and then rotates an image's tokens by row and by column.
        qk_norm: RMS-normalise each head's queries and keys, with learned gains. By default as the site says.
    """

    version = 2
    capabilities = Capabilities(causal=True, block_causal=True, cross=True, padding=True, pos=True, mask=True)

    def __init__(self, site: Site, rotary: bool | None = None, qk_norm: bool | None = None) -> None:
        super().__init__(site)
        self.rotary = site.rotary_positions if rotary is None else rotary
        self.rotary_2d = self.rotary and rotary is None and site.grid_dims == 2 and not (site.causal or site.cross)
        if self.rotary_2d:
            self.capabilities = replace(self.capabilities, grid=True)
        self.qk_norm = site.normalised_qk if qk_norm is None else qk_norm
        if self.qk_norm:
            self.query_gain = nn.Parameter(torch.ones(self.head_dim))
            self.key_gain = nn.Parameter(torch.ones(self.head_dim))
        self.pretrained_heads: nn.Module | None = None  # `swap` sets it to a model's own QK norm, rotation and groups
        if rotary and self.head_dim % 2:
            raise UsageError(f"rotary positions need an even head width, not {site.dim} / {site.heads} heads")

    def forward(self, x: Tensor, layout: Layout = PLAIN) -> Tensor:
        return self.attend(*self.project(x, layout), x, layout)

    def step(self, x: Tensor, state: State = None, layout: Layout = PLAIN) -> tuple[Tensor, State]:
        seen = state.seen if state else None
        return self.attend_cached(*self.project(x, layout, seen), x, layout, state)

    def inherit_attention(self, weights: Mapping[str, Tensor]) -> None:
        """Start from a trained layer, given as the state dict of a `torch.nn.MultiheadAttention`."""
        projections = (self.query, self.key, self.value)
        widths = [projection.out_features for projection in projections]
        for index, projection in enumerate(projections):
            projection.load_state_dict(
                {part: weights[f"in_proj_{part}"].split(widths)[index] for part in projection.state_dict()}
            )
        if "out_proj.bias" not in weights:
            self.out.register_parameter("bias", None)
        self.out.load_state_dict({part: weights[f"out_proj.{part}"] for part in self.out.state_dict()})

    def project(self, x: Tensor, layout: Layout, seen: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries [B, H, N, d], and keys and values [B, H, M, d], after `seen` [B] tokens of earlier steps."""
        q, k, v = map(self.split, self.qkv(x, layout))
        if self.pretrained_heads is not None:
            q, k, v = self.pretrained_heads(q, k, v, positions(x, layout.keep, seen))
        if self.qk_norm:
            q, k = _rms_norm(q, self.query_gain), _rms_norm(k, self.key_gain)
        if self.rotary:
            query_angles = key_angles = rotary_angles(x, layout, self.head_dim, seen, self.rotary_2d)
            if layout.context is not None:
                key_angles = rotary_angles(layout.context, Layout(keep=layout.context_keep), self.head_dim)
            q, k = rotate_adjacent(q, query_angles[:, None]), rotate_adjacent(k, key_angles[:, None])
        return q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: Layout) -> Tensor:
        if self.site.causal is True and layout.keep is None and layout.mask is None:
            return self.out(merge(self.read(q, k, v, None, is_causal=True)))
        allowed = readable(x, layout, self.site.causal)
        return self.out(merge(self.read(q, k, v, None if allowed is None else allowed[:, None])))

    def attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, layout: Layout, past: KeyValueCache | None
    ) -> tuple[Tensor, KeyValueCache]:
        new = KeyValueCache(k, v, real_tokens(x, layout.keep).clone())  # the caller may reuse its mask
        if past is None:
            note_no_padding(new.keep, layout.keep, None)
            return self.attend(q, k, v, x, layout), new

        B, N, _ = x.shape
        cache = KeyValueCache(appended(past.keys, k, 2), appended(past.values, v, 2), appended(past.keep, new.keep, 1))
        note_no_padding(cache.keep, layout.keep, past.keep)
        reads_all = N == 1 or (self.site.causal == "block" and (layout.block or N) >= N)
        if reads_all and has_no_padding(cache.keep, True):  # the fastest kernels take no mask
            return self.out(merge(self.read(q, cache.keys, cache.values, None))), cache

        # The kernel's own causal flag aligns to the first key, which is wrong against a longer cache.
        among_new = readable(x, layout, self.site.causal)
        assert among_new is not None
        allowed = torch.cat([past.keep[:, None].expand(B, N, -1), among_new.expand(B, N, N)], dim=2)
        return self.out(merge(self.read(q, cache.keys, cache.values, allowed[:, None]))), cache

    def read(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, is_causal: bool = False) -> Tensor:
        """Return the attention output o [B, H, N, d], where `allowed` broadcasts to [B, H, N, M]."""
        dropout = self.site.dropout if self.training else 0.0
        kernel = partial(F.scaled_dot_product_attention, dropout_p=dropout, enable_gqa=k.shape[1] < q.shape[1])
        if allowed is None:
            return kernel(q, k, v, is_causal=is_causal)
        # Kernels disagree on a row with nothing to read, so open it and then discard what it read.
        empty = ~allowed.any(-1, keepdim=True)
        return torch.where(empty, 0, kernel(q, k, v, allowed | empty))


def _rms_norm(heads: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(upcast(heads), gain.shape, upcast(gain), eps=1e-6).to(heads.dtype)


def same_as_attention(site: Site, reach: int, option: str) -> str:
    """Return the caveat for a sparse attention that is dense up to `reach` tokens, if the site has no more."""
    if site.max_len is None or site.max_len > reach:
        return ""
    return f"is full attention on inputs this short, with {option}"
