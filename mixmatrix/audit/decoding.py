"""Decode twice from each prefix: with the prompt's G_LM and cached keys and values, and by recomputing it all."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mixmatrix.audit.diagnostics import Deviation, commutant_residual
from mixmatrix.mixers.plga import PLGA
from mixmatrix.tasks.text.model import GPT

RUNS = 3  # of each prompt, side by side: one greedy, and two sampled at temperature 1


@dataclass
class Findings:
    """The lists have an entry [RUNS] for each token that was decoded from the caches."""

    layers: list[Deviation]  # of the cached G_LM from the recomputed one, in each PLGA layer
    cached: Deviation = field(default_factory=Deviation)  # the same over all layers
    sampled: Deviation = field(default_factory=Deviation)  # between the two sampled runs, at their ends
    residuals: list[Tensor] = field(default_factory=list)
    differences: list[Tensor] = field(default_factory=list)  # the largest between the two paths' logits
    margins: list[Tensor] = field(default_factory=list)  # by which the recomputed path's choice led
    agreements: list[Tensor] = field(default_factory=list)


@torch.no_grad()
def compare_decoding(model: GPT, prompts: Iterable[Tensor], count: int) -> Findings:
    """The model's PLGA layers must have `cache="g"`. Both paths go on with the token that the recomputed one chose.

    Sampling takes the largest of the logits plus Gumbel noise, so the same noise makes the two paths comparable.
    """
    layers = [module for module in model.modules() if isinstance(module, PLGA)]
    findings, generator = Findings([Deviation() for _ in layers]), torch.Generator().manual_seed(0)
    with _watching(layers) as operators:
        for prompt in prompts:
            tokens = prompt.expand(RUNS, -1)
            logits, state = model.step(tokens, 0, None)
            frozen = list(operators)
            findings.residuals += [commutant_residual(G[0]).cpu() for G in frozen]
            chosen = (logits[:, -1] + _noise(logits[:, -1], generator)).argmax(1, keepdim=True)

            for _ in range(count):
                cached, state = model.step(chosen, tokens.shape[1], state)
                tokens = torch.cat([tokens, chosen], dim=1)
                exact = model(tokens)[:, -1]
                for deviation, old, new in zip(findings.layers, frozen, operators, strict=True):
                    deviation.add(old, new)
                    findings.cached.add(old, new)

                noise = _noise(exact, generator)
                best, ranked = (exact + noise).topk(2)
                chosen = ranked[:, :1]
                findings.differences.append((cached[:, -1] - exact).abs().amax(1).cpu())
                findings.margins.append((best[:, 0] - best[:, 1]).cpu())
                findings.agreements.append(((cached[:, -1] + noise).argmax(1) == chosen[:, 0]).cpu())
            for G in operators:
                findings.sampled.add(G[1], G[2])
    return findings


@contextmanager
def _watching(layers: list[PLGA]) -> Iterator[list[Tensor]]:
    """A list that holds, for each layer, the G_LM [RUNS, H, d, d] that was last derived for a last token."""
    operators = [layer.G_LM.expand(RUNS, -1, -1, -1) if layer.constant else torch.empty(0) for layer in layers]
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            if not layer.constant:
                hook = layer.operator.register_forward_hook(
                    lambda _, __, deduced, index=index: operators.__setitem__(index, deduced.G_LM[:, -1])
                )
                stack.enter_context(hook)
        yield operators


def _noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Gumbel noise for the sampled runs, and none for the greedy one."""
    noise = -torch.empty(logits.shape, dtype=torch.float64).exponential_(generator=generator).log()
    noise[0] = 0
    return noise.to(logits)
