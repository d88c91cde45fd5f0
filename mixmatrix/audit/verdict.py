"""From what decoding found to figures and a verdict."""

from typing import Literal, NamedTuple

import torch

from mixmatrix.audit.decoding import Findings

ROUNDING = 1e-3  # of a logit; two float32 passes through a deep model differ by up to about this


class Verdict(NamedTuple):
    word: Literal["safe", "unproven", "unsafe"]
    sentence: str


def figures(findings: Findings) -> dict[str, float]:
    residuals = torch.cat(findings.residuals)
    found = {
        "order_parameter": findings.sampled.order_parameter,
        "order_parameter_rms": findings.sampled.relative,
        "order_parameter_cached": findings.cached.order_parameter,
        "operator_deviation": findings.cached.relative,
        "operator_deviation_max": findings.cached.largest,
        "commutant_residual": float(residuals.median()),
        "commutant_residual_min": float(residuals.min()),
        "commutant_residual_max": float(residuals.max()),
    }
    b, margin, agrees = (torch.stack(each) for each in (findings.differences, findings.margins, findings.agreements))
    for decoding, runs in (("greedy", slice(0, 1)), ("sampled", slice(1, None))):
        found |= {
            f"{decoding}/tokens": agrees[:, runs].numel(),
            f"{decoding}/agreement": float(agrees[:, runs].double().mean()),
            f"{decoding}/certain": float((2 * b < margin)[:, runs].double().mean()),
            f"{decoding}/logit_difference_max": float(b[:, runs].max()),
            f"{decoding}/margin_min": float(margin[:, runs].min()),
            f"{decoding}/margin_median": float(margin[:, runs].median()),
        }
    for index, layer in enumerate(findings.layers):
        found |= {f"layer_{index}/deviation": layer.relative, f"layer_{index}/deviation_max": layer.largest}
    return found


def judge(found: dict[str, float]) -> Verdict:
    """A logit difference below half the margin cannot change the token."""
    greedy, sampled = found["greedy/agreement"], found["sampled/agreement"]
    largest = float(torch.tensor([found["greedy/logit_difference_max"], found["sampled/logit_difference_max"]]).max())
    if largest <= ROUNDING:
        return Verdict("safe", f"Caching is safe: it moved no logit by more than {largest:.1g}, which is rounding.")
    if min(greedy, sampled) < 1:
        changed = f"{1 - greedy:.2%} of the greedy tokens and {1 - sampled:.2%} of the sampled ones"
        return Verdict("unsafe", f"Caching is not safe: it changed {changed}, and logits by up to {largest:.2g}.")
    if min(found["greedy/certain"], found["sampled/certain"]) == 1:
        moved = f"it moved logits by up to {largest:.2g}, always less than half the chosen token's lead"
        return Verdict("safe", f"Caching is safe on these prompts: {moved}.")
    moved = f"it moved logits by up to {largest:.2g}, at times more than half the chosen token's lead"
    return Verdict("unproven", f"Caching is not shown to be safe: every token agreed, but {moved}.")
