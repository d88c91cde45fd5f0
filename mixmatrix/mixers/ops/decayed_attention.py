"""Linear attention whose memory fades, in chunks. A token reads its own chunk directly, and earlier ones through S.

S_t = diag(exp(g_t)) S_{t-1} + k_t v_t^T,  o_t = S_t^T q_t

Both forms take the S before the first token, or None, and return O [B, H, N, d_v] and the last S [B, H, d_k, d_v].
A token with g = 0 and v = 0 leaves S as it is.
"""

import torch
from torch import Tensor

from mixmatrix.mixers.fast import fla_kernels
from mixmatrix.mixers.ops.decay import decay_between, decayed_by_channel, in_binary_chunks
from mixmatrix.mixers.ops.scan import scan
from mixmatrix.mixers.ops.tokens import in_chunks

CHUNK = 32  # a power of two


@fla_kernels.SIMPLE_GLA.stands_in_for
def head_decayed_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor, S: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run it with one decay for each head, g [B, H, N]. Heads may share their q and k, as [B, 1, N, d_k]."""
    N = q.shape[2]
    q, k, v, g = (in_chunks(part, CHUNK) for part in (q, k, v, g[..., None]))
    decay = decay_between(g)
    decay_from_start = g.cumsum(3).exp()
    decay_to_end = decay[..., -1, :, None]
    S_before, S = _carried(decay_from_start[..., -1:, :], k.mT @ (decay_to_end * v), S)
    o = ((q @ k.mT).tril() * decay) @ v + decay_from_start * (q @ S_before)
    return o.flatten(2, 3)[:, :, :N], S


@fla_kernels.GLA.stands_in_for
def channel_decayed_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor, S: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run it with one decay for each channel of the keys, g [B, H, N, d_k]."""
    N = q.shape[2]
    q, k, v, g = (in_binary_chunks(part, CHUNK) for part in (q, k, v, g))
    scores, queries, keys, chunk_decay = decayed_by_channel(q, k, g)
    S_before, S = _carried(chunk_decay.mT, keys.mT @ v, S)
    o = scores @ v + queries @ S_before
    return o.flatten(2, 3)[:, :, :N], S


def _carried(chunk_decay: Tensor, written: Tensor, S: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the S before each chunk and the S after the last, given what each writes, [B, H, chunks, d_k, d_v]."""
    start = torch.zeros_like(written[:, :, :1]) if S is None else S[:, :, None]
    written = torch.cat([start, written], dim=2)
    chunk_decay = torch.cat([torch.ones_like(chunk_decay[:, :, :1]), chunk_decay], dim=2)
    states = scan(chunk_decay.flatten(0, 1), written.flatten(0, 1)).view_as(written)
    return states[:, :, :-1], states[:, :, -1].clone()  # a view would keep every chunk's S alive in the state
