"""Triton kernels for all of PoM that lies between its projections. They have never run on a GPU.

A program takes one chunk of tokens and one slice of channels, so all of them run in parallel. One kernel sums each
chunk's features, the few sums are scanned, and another kernel finishes the mean and applies the gate. The backward
pass is the same in reverse. Sums are in float32, and have the chunks last, [B, F, chunks], where a scan is quick.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from mixmatrix.errors import Unsupported
from mixmatrix.mixers.fast import kernels
from mixmatrix.mixers.fast.pom_kernels import apply_gate, features_backward, gate_backward, sum_features
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.masks import last_readable
from mixmatrix.mixers.ops.means import token_sums
from mixmatrix.mixers.ops.tokens import positions, real_tokens, source_keep
from mixmatrix.mixers.site import Causality

TOKENS, CHANNELS = 64, 64  # of a program


def gated_means(
    z: Tensor, g: Tensor, alpha: Tensor, layout: Layout, causal: Causality, polynomial: Callable[..., Tensor]
) -> Tensor:
    """Return hardsigmoid(g) * H, for the projections z [B, M, F] and g [B, N, F], and alpha [F, degree].

    If the kernels differ from the plain form, whose features are `polynomial(z, alpha)`, then that form runs.
    """

    def plain(z: Tensor, g: Tensor, alpha: Tensor, layout: Layout) -> Tensor:
        return (F.hardsigmoid(g) * token_sums(polynomial(z, alpha), g, layout, causal).mean).to(g.dtype)

    def make_trial() -> kernels.Trial:
        generator = torch.Generator(z.device).manual_seed(0)
        draw = functools.partial(torch.randn, generator=generator, device=z.device)
        shape = kernels.SAMPLES, kernels.TOKENS, z.shape[2]
        padded = Layout(keep=draw(shape[:2]) < 1, block=layout.block and TOKENS + 6)
        return kernels.Trial(
            kernel=lambda z, g, alpha: [_with_kernels(z, g, alpha, padded, causal)],
            plain=lambda z, g, alpha: [plain(z, g, alpha, padded)],
            inputs=[3 * draw(shape, dtype=z.dtype), 3 * draw(shape, dtype=g.dtype), draw(alpha.shape)],
        )

    if kernels.is_trusted("pom's Triton kernels", z.dtype, (z.device, alpha.shape, causal), make_trial):
        return _with_kernels(z, g, alpha, layout, causal)
    return plain(z, g, alpha, layout)


def _with_kernels(z: Tensor, g: Tensor, alpha: Tensor, layout: Layout, causal: Causality) -> Tensor:
    real = real_tokens(z, source_keep(layout)).contiguous()
    if causal:
        count = real.cumsum(1).gather(1, last_readable(g, layout, causal).expand_as(real))
    else:
        count = real.sum(1, keepdim=True).expand(g.shape[:2])
    plan = _Plan(causal, real, (1 / count.clamp(min=1)).float().contiguous(), *_chunks(z, g, layout, causal))
    with torch.cuda.device_of(z):
        return _GatedMeans.apply(z.contiguous(), g.contiguous(), alpha.float().T.contiguous(), plan)


class _Plan(NamedTuple):
    causal: Causality
    real: Tensor  # [B, M]
    share: Tensor  # [B, N], one over the number of tokens that each reads
    source_cuts: Tensor  # [B, chunks + 1], where each chunk of z starts, and the last ends
    cuts: Tensor  # the same for g
    block_of: Tensor | None = None  # [B, chunks]

    def spread(self, sums: Tensor, backwards: bool) -> Tensor:
        """Return, for each chunk, the total over the whole chunks that it reads, or backwards those that read it."""
        if not self.causal:
            chunks = (self.source_cuts if backwards else self.cuts).shape[1] - 1
            return sums.sum(2, keepdim=True).repeat(1, 1, chunks)
        totals = F.pad(sums.flip(2).cumsum(2).flip(2), (0, 1)) if backwards else F.pad(sums.cumsum(2), (1, 0))
        if self.block_of is None:
            return (totals[..., 1:] if backwards else totals[..., :-1]).contiguous()
        edge = torch.searchsorted(self.block_of, self.block_of, right=not backwards)
        return totals.gather(2, edge[:, None].expand_as(sums))


def _chunks(z: Tensor, g: Tensor, layout: Layout, causal: Causality) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the last three fields of `_Plan`. No chunk crosses the end of a block, and some may be empty."""

    def even(tokens: Tensor) -> Tensor:
        B, N, _ = tokens.shape
        return torch.arange(0, N + TOKENS, TOKENS, device=tokens.device).clamp(max=N).repeat(B, 1)

    if causal != "block":
        return even(z), even(g), None
    B, N, _ = g.shape
    size = layout.block or N
    block_of = (positions(g, layout.keep) // size).expand(B, N).contiguous()
    starts = torch.searchsorted(block_of, torch.arange(1, -(-N // size), device=g.device).repeat(B, 1))
    cuts = torch.cat([even(g), starts], dim=1).sort(1).values
    return cuts, cuts, block_of.gather(1, cuts[:, :-1].clamp(max=N - 1))


class _GatedMeans(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, g: Tensor, alpha: Tensor, plan: _Plan) -> Tensor:
        sums = _empty_sums(z, plan.source_cuts)
        gated = torch.empty_like(g)
        _launch(sum_features, z, plan.source_cuts, plan, alpha, z, plan.real, sums)
        totals = plan.spread(sums, backwards=False)
        _launch(apply_gate, g, plan.cuts, plan, alpha, z, plan.real, g, plan.share, totals, gated)
        ctx.save_for_backward(z, g, alpha, totals)
        ctx.plan = plan
        return gated

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        if torch.is_grad_enabled():
            raise Unsupported("pom's Triton kernels give no gradient of a gradient")
        z, g, alpha, totals = ctx.saved_tensors
        plan = ctx.plan
        dy = dy.contiguous()
        dz, dg, dtotals = torch.empty_like(z), torch.empty_like(g), _empty_sums(g, plan.cuts)
        _launch(gate_backward, g, plan.cuts, plan, alpha, z, plan.real, g, plan.share, totals, dy, dg, dtotals)
        dsums = plan.spread(dtotals, backwards=True)
        dalpha = dsums.new_empty(len(z), dsums.shape[2], *alpha.shape)  # of each chunk, so that no order can vary
        _launch(features_backward, z, plan.source_cuts, plan, alpha, z, plan.real, g, plan.share, dsums, dy, dz, dalpha)
        return dz, dg, dalpha.sum((0, 1)), None


def _empty_sums(tokens: Tensor, cuts: Tensor) -> Tensor:
    return tokens.new_empty(len(tokens), tokens.shape[2], cuts.shape[1] - 1, dtype=torch.float32)


def _launch(kernel: Any, over: Tensor, cuts: Tensor, plan: _Plan, alpha: Tensor, *tensors: Tensor) -> None:
    B, N, width = over.shape
    chunks = cuts.shape[1] - 1
    constants = {"DEGREE": len(alpha), "RUNNING": plan.causal is True, "T": TOKENS, "C": CHANNELS}
    kernel[B * chunks, triton.cdiv(width, CHANNELS)](cuts, chunks, N, width, alpha, *tensors, **constants)
