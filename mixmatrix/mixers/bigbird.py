"""BigBird (Zaheer et al., arXiv 2007.14062).

Softmax attention between blocks of tokens. A block reads itself, its two neighbours, the first, the last, and a few
that each head draws at random. The first and the last read everything.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.errors import UsageError
from mixmatrix.mixers.attention import Attention, same_as_attention
from mixmatrix.mixers.base import Capabilities, State
from mixmatrix.mixers.fast.cache_buffer import appended, has_no_padding, note_no_padding
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.ordered import Ordered
from mixmatrix.mixers.ops.projections import merge
from mixmatrix.mixers.ops.tokens import real_tokens
from mixmatrix.mixers.site import Site

DRAW_PERIOD = 256  # blocks after which the random draws repeat
DRAW_RANGE = 2**16  # a draw is a whole number below this


class Cache(NamedTuple):
    keys: Tensor  # [B, H, M, d], the real ones first
    values: Tensor  # [B, H, M, d]
    seen: Tensor  # [B], real tokens so far


class BigBird(Ordered, Attention):
    """Softmax attention over a window, two global blocks and a few random ones. Short inputs are read whole.

    Our random blocks are drawn once, one from each equal part of the sequence, and saved with the weights. The
    causal form is ours: it has no last block, and draws from the blocks behind.

    Args:
        block_size: tokens in a block.
        random_blocks: how many random blocks each block reads in each head.
    """

    version = 1
    capabilities = Capabilities(causal=True, padding=True, pos=True, linear=True)
    draws: Tensor

    def __init__(self, site: Site, block_size: int = 64, random_blocks: int = 3) -> None:
        super().__init__(site, rotary=False, qk_norm=False)
        if block_size < 1 or random_blocks < 0:
            raise UsageError("block_size must be at least 1, and random_blocks at least 0")
        self.size = block_size
        self.whole = block_size * (3 + random_blocks if site.causal else 5 + 2 * random_blocks)  # tokens read densely
        self.capabilities = replace(self.capabilities, caveat=same_as_attention(site, self.whole, f"{block_size=}"))
        self.register_buffer("draws", torch.randint(DRAW_RANGE, (DRAW_PERIOD, site.heads, random_blocks)))

    def mix(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        q, k, v = self.project(x, layout)
        N = x.shape[1]
        new = real_tokens(x, layout.keep).sum(1)
        if state:
            k, v = _extended(state.keys, k, state.seen), _extended(state.values, v, state.seen)
            seen = state.seen + new
            note_no_padding(seen, layout.keep, state.seen)
            return self.out(merge(self.read_blocks(q, k, v, seen, state.seen))), Cache(k, v, seen)
        note_no_padding(new, layout.keep, None)
        if not torch.compiler.is_exporting() and self.whole >= N:
            return self.attend(q, k, v, x, layout), Cache(k, v, new)

        o = self.read_blocks(q, k, v, new, None)
        if not self.site.causal:
            o = self.read_globally(o, q, k, v, new)
        return self.out(merge(o)), Cache(k, v, new)

    def blocks_read(self, b: Tensor, blocks: Tensor) -> Tensor:
        """Return the blocks that the blocks b [B, G] read, of `blocks` [B] in all.

        With r random blocks, the result is [B, G, H, 5 + r] or, if causal, [B, G, H, 3 + r].
        """
        draws = self.draws[b % DRAW_PERIOD]
        r = self.draws.shape[2]
        b, blocks = b[..., None, None], blocks.view(-1, 1, 1, 1)
        others = (b - 2 if self.site.causal else blocks - 5).clamp(min=0)  # blocks that no fixed rule covers
        drawn = 1 + (torch.arange(r, device=b.device) * DRAW_RANGE + draws) * others // max(r * DRAW_RANGE, 1)
        fixed = [0 * b, b - 1, b] + ([] if self.site.causal else [b + 1, blocks - 1])
        shape = (*draws.shape[:3], 1)
        return torch.cat([*(block.expand(shape) for block in fixed), drawn + 3 * (drawn >= b - 1)], dim=-1)

    def read_blocks(self, q: Tensor, k: Tensor, v: Tensor, count: Tensor, seen: Tensor | None) -> Tensor:
        """Attend block by block. `count` [B] of the keys are real, and the queries follow `seen` [B] earlier tokens."""
        B, H, N, d = q.shape
        size, device = self.size, q.device

        # Lay the queries out in G blocks. After earlier tokens, they may start anywhere in their first block.
        max_offset = 0 if seen is None else size - 1
        G = (N + max_offset + size - 1) // size
        seen = torch.zeros_like(count) if seen is None else seen
        b = seen[:, None] // size + torch.arange(G, device=device)
        place = seen[:, None] % size + torch.arange(N, device=device)
        tiles = _scatter(q.new_zeros(B, H, G * size, d), place, q).unflatten(2, (G, size)).transpose(1, 2)

        # List the keys j that each block reads, and mask repeats, padding and the future.
        blocks = self.blocks_read(b, -(-count // size))
        is_new = ~(blocks[..., None] == blocks[..., None, :]).tril(-1).any(-1) & (blocks >= 0)  # a key counts once
        j = (size * blocks[..., None] + torch.arange(size, device=device)).flatten(-2)  # [B, G, H, keys]
        allowed = (is_new.repeat_interleave(size, dim=-1) & (j < count.view(B, 1, 1, 1)))[..., None, :]
        if self.site.causal:
            t = size * b[..., None] + torch.arange(size, device=device)
            allowed = allowed & (j[..., None, :] <= t[:, :, None, :, None])

        # Gather those keys and values, and attend.
        listed = j.clamp(0, k.shape[2] - 1).transpose(1, 2).flatten(2)[..., None].expand(-1, -1, -1, d)
        k, v = (part.gather(2, listed).unflatten(2, (G, j.shape[-1])).transpose(1, 2) for part in (k, v))
        o = self.read(tiles.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), allowed.flatten(0, 1))
        return _gather(o.unflatten(0, (B, G)).transpose(1, 2).flatten(2, 3), place)

    def read_globally(self, o: Tensor, q: Tensor, k: Tensor, v: Tensor, count: Tensor) -> Tensor:
        """Replace the rows that read everything: the first block, the last, and all of a short sample."""
        index = torch.arange(q.shape[2], device=q.device)
        size = self.size
        whole: int = torch.sym_min(self.whole, q.shape[2])  # type: ignore[assignment]
        real = (index < count[:, None])[:, None, None]
        last = ((count - 1).clamp(min=0) // size * size)[:, None]
        for start in (torch.zeros_like(last), last):
            rows = self.read(
                _gather(q, (start + torch.arange(size, device=q.device)).clamp(max=index.shape[0] - 1)), k, v, real
            )
            inside = (index >= start) & (index < start + size)
            o = torch.where(inside[:, None, :, None], _gather(rows, (index - start).clamp(0, size - 1)), o)
        dense = self.read(q[:, :, :whole], k[:, :, :whole], v[:, :, :whole], real[..., :whole])
        return torch.where((count <= whole).view(-1, 1, 1, 1), F.pad(dense, (0, 0, 0, index.shape[0] - whole)), o)


def _extended(cache: Tensor, new: Tensor, seen: Tensor) -> Tensor:
    """Return the cache with `new` straight after each sample's `seen` [B] real tokens."""
    if has_no_padding(seen, cache.shape[2]):
        return appended(cache, new, 2)
    index = seen[:, None] + torch.arange(new.shape[2], device=new.device)
    return _scatter(F.pad(cache, (0, 0, 0, new.shape[2])), index, new)


def _gather(heads: Tensor, index: Tensor) -> Tensor:
    """Return the tokens of heads [B, H, N, d] at index [B, M]."""
    return heads.gather(2, index[:, None, :, None].expand(-1, heads.shape[1], -1, heads.shape[3]))


def _scatter(heads: Tensor, index: Tensor, tokens: Tensor) -> Tensor:
    return heads.scatter(2, index[:, None, :, None].expand_as(tokens), tokens)
