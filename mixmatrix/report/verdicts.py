"""Each mixer against the baseline, on paired seeds."""

from collections.abc import Mapping

import numpy as np

from mixmatrix.report.grid import Place
from mixmatrix.report.inference import FEWEST_SEEDS, LEVEL, estimate, holm, p_not_zero, p_within, seeds_needed


def gains(place: Place, baseline: Place) -> np.ndarray:
    """By how much it is better, for each seed that both have."""
    sign = 1 if place.example.higher_is_better else -1
    return sign * np.array(
        [score - baseline.by_seed[seed] for seed, score in place.by_seed.items() if seed in baseline.by_seed]
    )


def judge(places: Mapping[tuple[str, str], Place], baseline: str, control: str) -> int:
    """Fill in the verdicts, and return the number of comparisons that they are corrected for."""
    paired = []
    for (row, column), place in places.items():
        reference = places.get((baseline, column))
        if row == baseline or not place.by_seed:
            continue
        if reference is None or not reference.by_seed:
            place.why_no_verdict = f"{baseline} has no score"
        elif not (why := _obstacle(place, reference)):
            paired.append((place, reference, gains(place, reference)))
        else:
            place.why_no_verdict = why

    for place, _, gain in paired:
        place.difference = estimate(gain if place.example.higher_is_better else -gain)
    tested = [each for each in paired if len(each[2]) >= FEWEST_SEEDS]
    for (place, _, gain), p_value in zip(tested, holm([p_not_zero(gain) for *_, gain in tested]), strict=True):
        place.p_value = p_value
        place.verdict = "inconclusive" if p_value >= LEVEL else "better" if gain.mean() > 0 else "worse"
    for place, _, gain in paired:
        if place.verdict is None:
            place.why_no_verdict = "too few seeds"
        if place.verdict in (None, "inconclusive"):
            place.seeds_needed = seeds_needed(gain, len(paired)) if len(gain) > 1 else FEWEST_SEEDS

    for place, reference, _ in paired:
        place.margin = _margin(place, reference)
        place.margin_is_vacuous = _is_vacuous(place.margin, reference, places.get((control, place.column)))
    claims = [
        (place, gain + place.margin)
        for place, _, gain in tested
        if place.margin is not None and not place.margin_is_vacuous
    ]
    for (place, _), p_value in zip(claims, holm([p_within(gain) for _, gain in claims]), strict=True):
        place.matches = p_value < LEVEL
    return len(tested)


def _obstacle(place: Place, reference: Place) -> str | None:
    """A verdict from the seeds that survived would flatter a mixer that is unstable."""
    for each, whose in ((place, "its"), (reference, f"{reference.row}'s")):
        if each.unfinished:
            return f"of {whose} {len(each.runs)} runs, " + " and ".join(
                f"{n} {word}" for word, n in each.unfinished.items()
            )
    if place.folds != reference.folds:
        return f"its folds are not those of {reference.row}"
    return None if place.by_seed.keys() & reference.by_seed.keys() else f"it shares no seed with {reference.row}"


def _margin(place: Place, reference: Place) -> float | None:
    """The one that its first run was started with, if that was against this baseline."""
    declared = min(place.runs, key=lambda run: run.seed).margin
    if not declared or declared["baseline"] != reference.example.label:
        return None
    within, score = declared["within"], reference.score
    assert score is not None
    return float(within[:-1]) / 100 * abs(score.mean) if within.endswith("%") else float(within)


def _is_vacuous(margin: float | None, reference: Place, control: Place | None) -> bool:
    """Whether a mixer could match while it scores nothing, or no more than the control."""
    assert reference.score is not None
    leads = [abs(reference.score.mean)] if reference.example.higher_is_better else []
    if control is not None and control is not reference and len(lead := gains(reference, control)):
        leads.append(lead.mean())
    return margin is not None and any(margin >= lead for lead in leads)
