"""PLGA, Power Law Graph Attention (Gokden, arXiv 2608.10288).

Gram = sum_t q_t q_t^T                                     for each head, over rotated queries
G_LM = power-law operator(Gram)                            see ops/power_law.py
o_t  = sum_j softmax_j(q_t^T G_LM k_j / sqrt(d)) v_j
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from mixmatrix.errors import UsageError
from mixmatrix.mixers.attention import Attention
from mixmatrix.mixers.base import State
from mixmatrix.mixers.layout import PLAIN, Layout
from mixmatrix.mixers.needs import TrainingNeeds
from mixmatrix.mixers.ops.power_law import Deduced, PowerLawOperator, dag_loss, xavier
from mixmatrix.mixers.ops.precision import full_precision, upcast
from mixmatrix.mixers.ops.projections import merge
from mixmatrix.mixers.ops.tokens import drop_padding, in_chunks, positions, real_tokens, take
from mixmatrix.mixers.site import Site

AUTHORS_LR = 1e-3


class Grams(NamedTuple):
    running: Tensor  # [B, H, d, d], of every real token so far
    current: Tensor  # [B, H, d, d], the one that the unfinished chunk uses
    seen: Tensor  # [B], real tokens so far


class PLGA(Attention):
    """Attention with a bilinear form G_LM between queries and keys, which a small network derives from the queries.

    The authors sum the Gram over the whole input even under a causal mask, so their causal pass reads the future and
    the padding. Ours leaves padding out, and ends a query's Gram with the first token of its chunk or, at a
    block-causal site, with the last of its block. So our language-model scores are not theirs, and in a sequence no
    longer than `chunk` G_LM depends on the first token alone. `leaky=true` with `cache=g` is their form.

    Args:
        chunk: at a causal site, the tokens that share one G_LM; 1 gives each its exact prefix, at great cost.
        residuals: residual layers of the metric learner.
        units: gated units in each.
        hidden: their width; 8/3 of the head's by default.
        rotary: rotate queries and keys by their position.
        dag_weight: the weight of the DAG regulariser on each of A_LM, A_P and G_LM; the authors' sample script has
            0.05.
        mask_scores_only: accept `Layout.mask`, although it hides tokens from the scores and not from the Gram.
        leaky: sum the Gram over all tokens at a causal site too; the loss is then no true likelihood.
        cache: in a stream, `exact` goes on updating the Gram, `kv` keeps the prompt's A, and `g` its G_LM.
        constant: remove the metric learner, and learn G_LM itself, starting from the identity.
        published_start: train from the authors' initialisation, at the task's rate; small models then train badly.
    """

    version = 2

    def __init__(
        self,
        site: Site,
        chunk: int = 64,
        residuals: int = 8,
        units: int = 2,
        hidden: int | None = None,
        rotary: bool = True,
        dag_weight: float = 0.0,
        mask_scores_only: bool = False,
        leaky: bool = False,
        cache: Literal["exact", "kv", "g"] = "exact",
        constant: bool = False,
        published_start: bool = False,
    ) -> None:
        super().__init__(site, None if rotary and site.rotary_positions else rotary, qk_norm=False)
        hidden = 8 * self.head_dim // 3 if hidden is None else hidden
        if min(chunk, units, hidden) < 1 or min(residuals, dag_weight) < 0:
            raise UsageError("chunk, units and hidden must be at least 1, and residuals and dag_weight at least 0")
        self.chunk, self.dag_weight, self.leaky, self.cache, self.constant = chunk, dag_weight, leaky, cache, constant
        self.published_start = published_start
        if constant:
            self.G_LM = nn.Parameter(torch.eye(self.head_dim).repeat(site.heads, 1, 1))
        else:
            self.operator = PowerLawOperator(site.heads, self.head_dim, residuals, units, hidden)
        for projection in (self.query, self.key, self.value, self.out):
            xavier(projection)

        exceptions = {"mask": "its Gram sums over masked tokens too"} if mask_scores_only else {}
        if site.causal and cache != "exact":
            exceptions["streaming"] = "it decodes with the prompt's G_LM"
        if site.causal and leaky:
            rules = ("future" if site.causal is True else "blocks", "streaming")
            exceptions |= dict.fromkeys(rules, "its Gram sums over later tokens too, as published")
        self.capabilities = replace(
            self.capabilities, mask=mask_scores_only or constant, exceptions={} if constant else exceptions
        )

    def forward(self, x: Tensor, layout: Layout = PLAIN) -> Tensor:
        q, k, v = self.project(x, layout)
        q = self.deform_constantly(q) if self.constant else self.deform(q, x, layout, None)[0]
        return self.attend(q, k, v, x, layout)

    def step(self, x: Tensor, state: State = None, layout: Layout = PLAIN) -> tuple[Tensor, State]:
        operator_state: State  # the Grams, or the prompt's A or G_LM
        keys_and_values, operator_state = state or (None, ())
        q, k, v = self.project(x, layout, keys_and_values.seen if keys_and_values else None)
        if self.constant:
            q = self.deform_constantly(q)
        elif self.cache == "exact":
            q, operator_state, _ = self.deform(q, x, layout, operator_state or None)
        elif state is None:
            q, _, latest = self.deform(q, x, layout, None)
            operator_state = latest.A if self.cache == "kv" else latest.G_LM
        else:
            with full_precision(q):
                G_LM = self.operator.deduce(operator_state).G_LM if self.cache == "kv" else operator_state
                q = (upcast(q) @ G_LM).to(q.dtype)
        y, keys_and_values = self.attend_cached(q, k, v, x, layout, keys_and_values)
        return y, (keys_and_values, operator_state)

    def deform_constantly(self, q: Tensor) -> Tensor:
        if self.dag_weight and self.collector is not None:
            self.collector.add_loss("dag", self.dag_weight * dag_loss(upcast(self.G_LM)).mean())
        return q @ self.G_LM

    def deform(self, q: Tensor, x: Tensor, layout: Layout, past: Grams | None) -> tuple[Tensor, Grams, Deduced]:
        """Return q_t^T G_LM for queries [B, H, N, d], the new Grams, and the matrices that the last token used.

        The tokens of a chunk share one G_LM. If the site is not causal, all tokens form one chunk.
        """
        B, H, N, d = q.shape
        causal = self.site.causal is True and not self.leaky
        if causal:
            size = self.chunk
        elif self.leaky:
            size = N
        else:
            size = layout.block or N
        new = real_tokens(x, layout.keep).sum(1)

        # Lay the real queries out chunk by chunk, [B, chunks, H, size, d], leaving free the places of earlier steps.
        max_offset = size - 1 if causal and past is not None else 0
        first = past.seen % size if causal and past is not None else torch.zeros_like(new)
        chunks = (N + max_offset + size - 1) // size
        place = positions(x, layout.keep, first)
        is_in_place = max_offset == 0 and (layout.keep is None or (chunks == 1 and not causal))
        rows = drop_padding(merge(upcast(q)), layout.keep)
        if not is_in_place:
            rows = rows.new_zeros(B, chunks * size, H * d).scatter_add(1, place[..., None].expand_as(rows), rows)
        laid_out = in_chunks(self.split(rows), size).transpose(1, 2).contiguous()

        # A chunk's Gram sums all queries up to the chunk's first in the causal form, and otherwise up to its last.
        with full_precision(q):
            chunk_grams = laid_out.mT @ laid_out  # [B, chunks, H, d, d]
            start = torch.zeros_like(chunk_grams[:, 0]) if past is None else past.running
            sums = torch.cat([start[:, None], chunk_grams], dim=1).cumsum(1)
            first_token = laid_out[..., :1, :]
            gram = sums[:, :-1] + first_token.mT @ first_token if causal else sums[:, 1:]
            if causal and past is not None:
                unfinished = torch.where(first.view(B, 1, 1, 1) > 0, past.current, gram[:, 0])
                gram = torch.cat([unfinished[:, None], gram[:, 1:]], dim=1)
            deduced = self.operator(gram)
            deformed = (laid_out @ deduced.G_LM).transpose(2, 3).flatten(3).flatten(1, 2)

        if self.dag_weight and self.collector is not None:
            in_use = size * torch.arange(chunks, device=q.device) < (first + new)[:, None]
            dag = dag_loss(torch.cat([deduced.A_LM[in_use], deduced.A_P[in_use], deduced.G_LM[in_use]]))
            count = in_use.sum()
            self.collector.add_loss("dag", self.dag_weight * dag.sum() / (H * count.clamp(min=1)), count)
        last_chunk = (first + new - 1).clamp(min=0) // size  # the last that holds a real token
        last = torch.arange(B, device=q.device), last_chunk
        state = Grams(sums[:, -1].clone(), gram[last], new if past is None else past.seen + new)
        q = self.split(deformed[:, :N] if is_in_place else take(deformed, place)).to(q.dtype)
        return q, state, Deduced(*(part[last] for part in deduced))

    def training_needs(self) -> TrainingNeeds:
        """The power law's gradient is unbounded near zero, so the operator starts far from there and moves slowly.

        The DAG regulariser pulls A_LM to zero, and overflows far from it, so it keeps the published start.
        """
        if self.constant or self.published_start or self.dag_weight:
            return TrainingNeeds()
        return TrainingNeeds(initialise=self.operator.start_as_identity, max_lr={"operator": AUTHORS_LR})

    def no_weight_decay(self) -> set[str]:
        return {"G_LM"} if self.constant else {"operator.b_A", "operator.b_a"}  # gains and biases, although matrices
