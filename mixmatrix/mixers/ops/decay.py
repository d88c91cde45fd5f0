"""How much of what token j wrote is left at token t of the same chunk: exp(g_{j+1} + ... + g_t), for log decays g <= 0.

Nothing here divides by a decay or subtracts two sums of g. So a strong decay overflows nothing, and hides no weak one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.mixers.ops.tokens import in_chunks


def decay_between(g: Tensor) -> Tensor:
    """Return the decay from j to t, [.., t, j], for g [.., size, 1]. It is 1 where j > t, which the caller masks."""
    size = g.shape[-2]
    is_before = g.new_ones(size, size, dtype=torch.bool).tril(-1)
    return (g * is_before).cumsum(-2).exp()


def decayed_by_channel(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Apply a decay for each channel to chunks q, k and g [.., size, d], whose size is a power of two.

    The decay from j to t is that from j to any boundary between them, times that from there to t. So a block of
    queries scores the block of keys before it in one matrix product, once both are decayed to their common boundary.
    Blocks start as single tokens, and are merged in pairs until they fill the chunk.

    Returns:
        The scores sum_c q_tc k_jc decay_c(j, t), [.., t, j], which are zero where j > t; the queries, decayed from the
        chunk's start; the keys, decayed to its end; and the decay over the whole chunk, [.., 1, d].
    """
    q, k, decay = (part[..., None, :] for part in (q, k, g.exp()))  # [.., blocks, tokens of a block, d]
    scores = (q * k).sum(-1, keepdim=True)
    q = decay * q
    while decay.shape[-3] > 1:
        (q_1, q_2), (k_1, k_2), (decay_1, decay_2), (scores_1, scores_2) = map(_pairs, (q, k, decay, scores))
        upper = F.pad(scores_1, (0, scores_1.shape[-1]))
        lower = torch.cat([q_2 @ k_1.mT, scores_2], dim=-1)
        scores = torch.cat([upper, lower], dim=-2)
        q = torch.cat([q_1, decay_1 * q_2], dim=-2)
        k = torch.cat([decay_2 * k_1, k_2], dim=-2)
        decay = decay_1 * decay_2
    return scores.squeeze(-3), q.squeeze(-3), k.squeeze(-3), decay.squeeze(-3)


def _pairs(blocks: Tensor) -> tuple[Tensor, ...]:
    """Return the first and the second block of each pair."""
    return blocks.unflatten(-3, (-1, 2)).unbind(-3)


def in_binary_chunks(heads: Tensor, size: int) -> Tensor:
    """Cut as `in_chunks` does, for a size that is a power of two. A shorter input is padded to such a size too."""
    if torch.compiler.is_exporting():
        return in_chunks(heads, size)
    N = heads.shape[2]
    while size >= 2 * N:
        size //= 2
    return in_chunks(F.pad(heads, (0, 0, 0, size - N)) if size > N else heads, size)
