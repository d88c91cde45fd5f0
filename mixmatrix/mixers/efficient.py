"""Efficient attention (Shen et al., arXiv 1812.01243).

M_c = sum_j softmax_j(k_jc) v_j        for each channel c of a head, over the tokens j that t may read
o_t = sum_c softmax_c(q_tc) M_c
"""

import torch
from torch import Tensor

from mixmatrix.mixers.base import Capabilities, State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.masks import LOG_ZERO
from mixmatrix.mixers.ops.ordered import Ordered
from mixmatrix.mixers.ops.precision import full_precision, upcast
from mixmatrix.mixers.ops.projections import Projected, merge
from mixmatrix.mixers.ops.scan import running_log_sum, scan
from mixmatrix.mixers.ops.tokens import in_chunks, source_keep
from mixmatrix.mixers.site import Site

CHUNK = 8  # inside one, every pair of tokens is weighed channel by channel


class Efficient(Ordered, Projected):
    """Linear attention with one softmax over the channels of a query, and one over the tokens of a key's channel.

    The authors' module adds its input to the result, which here is the block's job. The causal, block-causal and
    cross forms are ours.
    """

    version = 1
    capabilities = Capabilities(causal=True, block_causal=True, cross=True, padding=True, pos=True, linear=True)

    def __init__(self, site: Site) -> None:
        super().__init__(site)

    def mix(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        q, k, v = (self.split(upcast(part)) for part in self.qkv(x, layout))
        keep = source_keep(layout)
        if keep is not None:
            k = torch.where(keep[:, None, :, None], k, LOG_ZERO)
            v = torch.where(keep[:, None, :, None], v, 0)
        with full_precision(q):
            if self.site.causal:
                o, state = self.mix_causally(q.softmax(-1), k, v, layout, state)
            else:
                o = q.softmax(-1) @ (k.softmax(2).mT @ v)
        return self.out(merge(o).to(x.dtype)), state

    def mix_causally(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        """Mix in chunks, carrying M [B, H, d, d] and its log-denominator L [B, H, d], so that no weight exceeds 1."""
        B, H, N, d = q.shape
        M, L = state or (v.new_zeros(B, H, d, d), k.new_full((B, H, d), LOG_ZERO))
        size = CHUNK if self.site.causal is True else layout.block or N
        q, k, v = in_chunks(q, size), in_chunks(k, size, LOG_ZERO), in_chunks(v, size)

        L = running_log_sum(torch.cat([L[:, :, None], k.logsumexp(3)], dim=2), 2)  # before each chunk, and at the end
        added = (k - L[:, :, 1:, None]).exp().mT @ v
        decay = (-L.diff(dim=2, prepend=L[:, :, :1])).exp()[..., None]
        M = scan(decay.transpose(1, 2), torch.cat([M[:, :, None], added], dim=2).transpose(1, 2)).transpose(1, 2)

        if self.site.causal is True:
            before = L[:, :, :-1, None]
            L_t = torch.logaddexp(before, running_log_sum(k, 3))
            weights = (k[..., None, :, :] - L_t[..., None, :]).clamp(max=1).exp()  # [.., t, j, c]; over 1 only if j > t
            o = (q * (before - L_t).exp()) @ M[:, :, :-1] + (weights * q[..., None, :]).sum(-1).tril() @ v
        else:
            o = q @ M[:, :, 1:]
        return o.flatten(2, 3)[:, :, :N], (M[:, :, -1].clone(), L[:, :, -1].clone())
