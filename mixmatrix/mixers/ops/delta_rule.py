"""The delta rule with a memory that fades, in chunks.

S <- diag(exp(g_t)) S,  then S <- S + k_t u_t^T with u_t = beta_t (v_t - S^T k_t),  o_t = S^T q_t / sqrt(d_k)

The updates u_t of a chunk solve one triangular system, so only S passes between chunks. Both forms take beta [B, H, N]
and the S before the first token, or None, and return O [B, H, N, d_v] and the last S [B, H, d_k, d_v]. A token with
g = 0 and beta = 0 leaves S as it is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mixmatrix.mixers.fast import fla_kernels
from mixmatrix.mixers.ops.decay import decay_between, decayed_by_channel, in_binary_chunks
from mixmatrix.mixers.ops.loop import loop
from mixmatrix.mixers.ops.precision import upcast
from mixmatrix.mixers.ops.tokens import in_chunks

CHUNK = 32  # a power of two


class _Chunks(NamedTuple):
    """The terms of each chunk that hold its decays, [B, H, chunks, ..]."""

    reading_keys: Tensor  # [t, d_k], decayed from the start of the chunk
    overlaps: Tensor  # [t, j]: beta_t k_t . k_j, decayed from j to t
    queries: Tensor  # [t, d_k], decayed from the start of the chunk
    scores: Tensor  # [t, j]: q_t . k_j, decayed from j to t
    writing_keys: Tensor  # [d_k, j], decayed to the end of the chunk
    decay: Tensor  # [d_k or 1, 1], over the whole chunk


def write_strength(logits: Tensor, negative_eigenvalues: bool) -> Tensor:
    """Return beta. An update scales S by 1 - beta along k, so a beta of up to 2 can reflect it (arXiv 2411.12537)."""
    beta = upcast(logits).sigmoid()
    return 2 * beta if negative_eigenvalues else beta


def unit_length(heads: Tensor) -> Tensor:
    """Normalise queries or keys. With longer keys, an update could make S grow."""
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


@fla_kernels.GATED_DELTA_RULE.stands_in_for
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, S: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run it with one decay for each head, g [B, H, N]."""
    N, d_k = q.shape[2:]
    q, k, v, beta, g = (in_chunks(part, CHUNK) for part in (q * d_k**-0.5, k, v, beta[..., None], g[..., None]))
    decay = decay_between(g).tril()
    decay_from_start = g.cumsum(3).exp()
    chunks = _Chunks(
        reading_keys=decay_from_start * k,
        overlaps=beta * (k @ k.mT) * decay,
        queries=decay_from_start * q,
        scores=(q @ k.mT) * decay,
        writing_keys=decay[..., -1:, :] * k.mT,
        decay=decay_from_start[..., -1:, :],
    )
    o, S = _chunk_by_chunk(chunks, v, beta, S)
    return o[:, :, :N], S


@fla_kernels.KDA.stands_in_for
def channel_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, S: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run it with one decay for each channel of the keys, g [B, H, N, d_k]."""
    N, d_k = q.shape[2:]
    q, k, v, beta, g = (in_binary_chunks(part, CHUNK) for part in (q * d_k**-0.5, k, v, beta[..., None], g))
    # A key reads the memory as a query does, so the two are decayed together.
    both_scores, both_readers, writing_keys, decay = decayed_by_channel(torch.stack([q, k]), k, g)
    (scores, overlaps), (queries, reading_keys) = both_scores.unbind(), both_readers.unbind()
    chunks = _Chunks(reading_keys, beta * overlaps, queries, scores, writing_keys.mT, decay.mT)
    o, S = _chunk_by_chunk(chunks, v, beta, S)
    return o[:, :, :N], S


def _chunk_by_chunk(chunks: _Chunks, v: Tensor, beta: Tensor, S: Tensor | None) -> tuple[Tensor, Tensor]:
    B, H, _, _, d_k = chunks.queries.shape
    S = v.new_zeros(B, H, d_k, v.shape[-1]) if S is None else S

    # A chunk's updates are U = T @ errors, where the errors are what the S before the chunk gets wrong about v.
    T = _inverse_of_unit_lower(chunks.overlaps) * beta.mT

    def step(S: Tensor, v: Tensor, minus_keys: Tensor, writing: Tensor, decay: Tensor) -> tuple[Tensor, list[Tensor]]:
        errors = torch.baddbmm(v, minus_keys, S)
        return torch.baddbmm(decay * S, writing, errors), [S, errors]

    terms = (v, -chunks.reading_keys, chunks.writing_keys @ T, chunks.decay)
    S, by_chunk = loop(step, S.flatten(0, 1), [term.flatten(0, 1) for term in terms])
    S_before, errors = (part.unflatten(0, (B, H)) for part in by_chunk)
    o = chunks.queries @ S_before + (chunks.scores @ T) @ errors
    return o.flatten(2, 3), S.unflatten(0, (B, H))


def _inverse_of_unit_lower(A: Tensor) -> Tensor:
    """Return the inverse of I + L, where L is what lies below the diagonal of A [.., size, size]."""
    size = A.shape[-1]
    T = torch.eye(size, dtype=A.dtype, device=A.device)
    if not torch.compiler.is_exporting():
        return torch.linalg.solve_triangular(A, T, upper=False, unitriangular=True)

    # ONNX has no solver. The inverses of the blocks on the diagonal are merged in pairs, until one block is left.
    for level in range((size - 1).bit_length()):
        block = torch.arange(size, device=A.device) // 2**level
        joins_a_pair = (block[:, None] == block + 1) & (block % 2 == 0)
        T = T - T @ (A * joins_a_pair) @ T
    return T
