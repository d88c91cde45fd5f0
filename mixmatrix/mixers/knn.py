"""k-NN attention (Wang et al., arXiv 2106.00515).

o_t = sum_j softmax_j(q_t . k_j / sqrt(d)) v_j        for each head, over the k readable tokens that score highest
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.errors import UsageError
from mixmatrix.mixers.attention import Attention, same_as_attention
from mixmatrix.mixers.ops.masks import LOG_ZERO
from mixmatrix.mixers.ops.precision import full_precision, upcast
from mixmatrix.mixers.site import Site


class KNN(Attention):
    """Softmax attention over each query's best keys alone. It still scores every pair.

    Every form but the plain one is ours: tokens are masked first, and the best of the rest are chosen.

    Args:
        topk: keys that a query reads.
    """

    version = 1

    def __init__(self, site: Site, topk: int = 100) -> None:
        super().__init__(site, rotary=False, qk_norm=False)
        if topk < 1:
            raise UsageError(f"topk must be at least 1, not {topk}")
        self.topk = topk
        self.capabilities = replace(self.capabilities, caveat=same_as_attention(site, topk, f"topk={topk}"))

    def read(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None, is_causal: bool = False) -> Tensor:
        if not torch.compiler.is_exporting() and k.shape[2] <= self.topk:
            return super().read(q, k, v, allowed, is_causal)
        if is_causal:
            allowed = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        with full_precision(q):  # half precision would tie many of the scores
            scores = upcast(q) / math.sqrt(self.head_dim) @ upcast(k).mT
            if allowed is not None:
                scores.masked_fill_(~allowed, LOG_ZERO)
            best, index = scores.topk(torch.sym_min(self.topk, k.shape[2]), sorted=False)
            weights = F.dropout(torch.where(best > LOG_ZERO, best.softmax(-1), 0), self.site.dropout, self.training)
            return (torch.zeros_like(scores).scatter_(-1, index, weights) @ upcast(v)).to(v.dtype)
