"""The six panels of a card: what each draws, and the sentence that says what it shows of the mixer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mixmatrix.bench.results import Results as Timings
from mixmatrix.diagnose.context import ContextCurve
from mixmatrix.diagnose.probes import (
    NEEDLE_LENGTH,
    RECALL_WIDTHS,
    TEXT_LENGTH,
    TRACKING_LENGTH,
    Attempts,
    Results,
)
from mixmatrix.matrix.plan.cells import LR
from mixmatrix.matrix.store.connection import Store
from mixmatrix.matrix.store.records import Record
from mixmatrix.registry.builtin import BASELINE

SOLVED = 0.9  # the accuracy from which a level counts as solved
SAME_ACCURACY = 0.05  # two accuracies that are closer than this are the same result
SAME_BITS = 0.01  # as a share of the bits per byte

TITLES = (
    "Recall",
    "One item in a long context",
    "State tracking",
    "Beyond the trained length",
    "Context that is used",
    "Cost against length",
)

Curve = dict[int, float]


@dataclass(frozen=True)
class Plot:
    x_label: str
    y_label: str
    lines: dict[str, Curve]  # by the mixer's label
    trained_up_to: int | None = None
    log_y: bool = False


@dataclass(frozen=True)
class Panel:
    title: str
    sentence: str
    plots: list[Plot] = field(default_factory=list)  # none, if the probe does not apply


@dataclass(frozen=True)
class Probed:
    """All that the trained probes have given.

    Attributes:
        labels: the mixer that is diagnosed, and then those that are drawn beside it.
        recall_states: the numbers that one layer of each mixer's recall model holds, by the model's width.
        contexts: the curve of each mixer whose language model has trained.
        short_reach: how far a layer of the diagnosed mixer reads, unless that is all the way.
    """

    store: Store
    labels: Sequence[str]
    results: Results
    recall_states: Mapping[str, Curve]
    contexts: Mapping[str, ContextCurve]
    short_reach: str

    @property
    def mixer(self) -> str:
        return self.labels[0]

    def accuracies(self, probe: str, width: int | None = None, metric: str = "test/accuracy_at") -> dict[str, Curve]:
        best = {label: self.results.of(label, probe, width).best for label in self.labels}
        return {label: _by_level(run, metric) for label, run in best.items() if run}


def probe_panels(probed: Probed) -> list[Panel]:
    builders = (_recall, _needle, _tracking, _beyond_the_trained_length, _context_used)
    return [Panel(title, *build(probed)) for title, build in zip(TITLES, builders, strict=False)]


def panels_that_do_not_apply(reason: str) -> list[Panel]:
    sentences = [f"This probe trains a causal model, and does not apply: {reason}."]
    sentences += ["This probe needs a causal model too."] * (len(TITLES) - 2)
    return [Panel(title, sentence) for title, sentence in zip(TITLES, sentences, strict=False)]


def _recall(probed: Probed) -> tuple[str, list[Plot]]:
    widest = max(RECALL_WIDTHS)
    by_width = {width: probed.accuracies("graded_recall", width) for width in RECALL_WIDTHS}
    by_state: dict[str, Curve] = {}
    for width, curves in by_width.items():
        for label, curve in curves.items():
            if probed.recall_states[label].get(width):
                size = int(probed.recall_states[label][width])
                by_state.setdefault(label, {})[size] = sum(curve.values()) / len(curve)

    def extent(pairs: int) -> str:
        return {0: "recalls no pair", 1: "recalls only one pair"}.get(pairs, f"recalls up to {pairs} pairs")

    sentence = f"At width {widest}, {_reading(probed, by_width[widest], extent, 'graded_recall', widest)}"
    plots = [
        Plot(f"pairs, at width {widest}", "accuracy", by_width[widest]),
        Plot("numbers in one layer's state", "mean accuracy", by_state),
    ]
    return sentence, plots


def _needle(probed: Probed) -> tuple[str, list[Plot]]:
    def extent(distance: int) -> str:
        return f"finds the item up to {distance} tokens back" if distance else "does not find the item"

    within, longer = probed.accuracies("needle", metric="test/accuracy_within_length_at"), probed.accuracies("needle")
    sentence = f"In inputs of {NEEDLE_LENGTH} tokens, as in training, {_reading(probed, within, extent, 'needle')}"
    if solved_up_to(within.get(probed.mixer, {})):
        reached = solved_up_to(longer[probed.mixer])
        sentence += (
            f" In {4 * NEEDLE_LENGTH}, {probed.mixer} {extent(reached) if reached else 'often misses the item'}."
        )
    plots = [
        Plot(f"tokens since the item, of {NEEDLE_LENGTH}", "accuracy", within),
        Plot(f"tokens since the item, of {4 * NEEDLE_LENGTH}", "accuracy", longer),
    ]
    return sentence, plots


def _tracking(probed: Probed) -> tuple[str, list[Plot]]:
    sentences, plots = [], []
    for probe, name in (("parity", "parity"), ("permutations", "permutations of three")):

        def extent(tokens: int, name: str = name) -> str:
            return f"tracks {name} for {tokens} tokens" if tokens else f"does not track {name}"

        curves = probed.accuracies(probe)
        sentences.append(_reading(probed, curves, extent, probe))
        plots.append(Plot(f"tokens read, of {name}", "accuracy", curves, TRACKING_LENGTH))
    return f"Trained on {TRACKING_LENGTH} tokens, {sentences[0]} On the harder probe, {sentences[1]}", plots


def _reading(
    probed: Probed, curves: Mapping[str, Curve], extent: Callable[[int], str], probe: str, width: int | None = None
) -> str:
    """Say how far the mixer and attention solve a graded probe, and whether training may be to blame for the rest."""
    attempts = probed.results.of(probed.mixer, probe, width)
    if probed.mixer not in curves:
        return _why_untrained(probed.mixer, attempts)
    reached = {label: solved_up_to(curve) for label, curve in curves.items()}
    own = reached[probed.mixer]
    text = f"{probed.mixer} {extent(own)}"
    if BASELINE in curves and probed.mixer != BASELINE:
        text += f", as {BASELINE} does" if reached[BASELINE] == own else f", and {BASELINE} {extent(reached[BASELINE])}"

    # Another mixer is clearly better if it solves more levels, and is more accurate over all of them.
    overall = {
        label: run.metrics["val/accuracy"] for label in curves if (run := probed.results.of(label, probe, width).best)
    }
    better = (
        label for label in curves if reached[label] > own and overall[label] > overall[probed.mixer] + SAME_ACCURACY
    )
    return f"{text}. {blame(probed.store, attempts, next(better, ''), probed.short_reach)}".strip()


def _why_untrained(mixer: str, attempts: Attempts) -> str:
    run = attempts.runs[0]
    if run.status == "unsupported":
        return f"this probe does not apply to {mixer}: {run.reason}."
    return f"{mixer} failed to train at every rate, which says nothing of what it could solve: {run.reason}."


def solved_up_to(curve: Curve) -> int:
    """Return the highest level that is solved together with all below it, or 0."""
    reached = 0
    for level, accuracy in sorted(curve.items()):
        if accuracy < SOLVED:
            break
        reached = level
    return reached


def blame(store: Store, attempts: Attempts, ahead: str, short_reach: str = "") -> str:
    """Tell a limit of the mixer from one of its training, if the best run leaves any trained level unsolved.

    Args:
        ahead: a mixer on the card that does clearly better, if any does.
    """
    best = attempts.best
    assert best is not None
    levels = _by_level(best, "val/accuracy_at")
    if solved_up_to(levels) == max(levels):
        return ""
    if not any(solved_up_to(_by_level(run, "val/accuracy_at")) for run in attempts.finished):
        cause = f"its reach ({short_reach}) is the likely cause" if short_reach else "it may have failed to train"
        return f"At no rate did {best.label} learn even the easiest cases: {cause}."

    *_, before, last = [math.nan, *store.histories([best.run_id], "val/accuracy")[best.run_id].values()]
    if not last - before <= SAME_ACCURACY:
        return f"{best.label} was still improving, so try more --steps."
    agreeing = sum(last - run.metrics["val/accuracy"] <= SAME_ACCURACY for run in attempts.finished)
    if agreeing < 2:
        return f"{best.label} got that far only at the rate {best.params.get(LR)}, so try --rates near that."
    stop = f"{best.label} stops there at {agreeing} of {len(attempts.runs)} rates"
    if not ahead:
        return f"{stop}, and no other mixer does clearly better, so training may be the limit."
    return f"{stop} while {ahead} gets further, which points to a limit of the mixer."


def _by_level(run: Record, metric: str) -> Curve:
    prefix = f"{metric}/"
    levels = {int(name.removeprefix(prefix)): value for name, value in run.metrics.items() if name.startswith(prefix)}
    return dict(sorted(levels.items()))


def _beyond_the_trained_length(probed: Probed) -> tuple[str, list[Plot]]:
    plot = _context_plot(probed, lambda length: length >= TEXT_LENGTH // 2, TEXT_LENGTH)
    curve = probed.contexts.get(probed.mixer)
    if curve is None:
        return f"On text, {_why_untrained(probed.mixer, probed.results.of(probed.mixer, 'text'))}", [plot]
    longest = max(curve.bits, default=0)
    if longest <= TEXT_LENGTH:
        return f"This probe does not apply, since {probed.mixer} takes no longer input: {curve.why_it_ends}.", [plot]

    def effect(bits: Curve) -> str:
        change = bits[longest] / bits[TEXT_LENGTH] - 1
        return (
            f"is {abs(change):.0%} {'worse' if change > 0 else 'better'}" if abs(change) > SAME_BITS else "is as good"
        )

    sentence = f"Trained on {TEXT_LENGTH} bytes of text, {probed.mixer} {effect(curve.bits)} with {longest:,}"
    if probed.mixer != BASELINE and longest in plot.lines.get(BASELINE, {}):
        sentence += f", and {BASELINE} {effect(plot.lines[BASELINE])}"
    ending = f" {probed.mixer} goes no further: {curve.why_it_ends}." if curve.why_it_ends else ""
    return f"{sentence}.{ending}", [plot]


def _context_used(probed: Probed) -> tuple[str, list[Plot]]:
    plot = _context_plot(probed, lambda length: length <= TEXT_LENGTH, None)

    def used(bits: Curve) -> int:
        return min(length for length, value in bits.items() if value <= (1 + SAME_BITS) * min(bits.values()))

    if not plot.lines.get(probed.mixer):
        return f"There is no language model of {probed.mixer} to measure.", [plot]
    bits = plot.lines[probed.mixer]
    sentence = f"{probed.mixer} comes within {SAME_BITS:.0%} of its best with {used(bits)} bytes of context"
    if plot.lines.get(BASELINE) and probed.mixer != BASELINE:
        sentence += f", and {BASELINE} with {used(plot.lines[BASELINE])}"
    harm = bits[max(bits)] / min(bits.values()) - 1
    ending = f" With {max(bits)} bytes, {probed.mixer} is {harm:.0%} worse again." if harm > SAME_BITS else ""
    return f"{sentence}.{ending}", [plot]


def _context_plot(probed: Probed, is_shown: Callable[[int], bool], trained_up_to: int | None) -> Plot:
    lines = {
        label: {length: bits for length, bits in curve.bits.items() if is_shown(length)}
        for label, curve in probed.contexts.items()
    }
    return Plot("bytes of input", "bits per byte ↓", lines, trained_up_to)


def cost_panel(labels: Sequence[str], timings: Timings, states: Mapping[str, Curve], why_no_state: str) -> Panel:
    """Show one layer's time, memory and state.

    Args:
        states: the numbers that each mixer holds, by the length.
        why_no_state: the reason, if those are not known of the diagnosed mixer.
    """
    [mode], mixer = timings.modes, labels[0]
    points = {label: [point for point in timings.curve(mode, label) if point.times] for label in labels}
    times = {label: {point.tokens: point.quartiles[1] for point in own} for label, own in points.items()}
    memory = {label: {each.tokens: each.memory_mb for each in own if each.memory_mb} for label, own in points.items()}
    plots = [Plot("tokens", "ms a forward pass", times, log_y=True), Plot("tokens", "peak MB", memory, log_y=True)]
    kept = {label: sizes for label, sizes in states.items() if any(sizes.values())}
    if kept:
        plots.append(Plot("tokens", "numbers in the state", kept, log_y=True))
    if not points[mixer]:
        return Panel(TITLES[-1], f"{mixer} could not be timed: {timings.curve(mode, mixer)[0].reason}.", plots)

    longest = points[mixer][-1]
    sentence = f"At {longest.tokens:,} tokens, a layer of {mixer} takes {float(f'{longest.quartiles[1]:.3g}'):,g} ms"
    speedup = timings.speedup(longest)
    if speedup and mixer != BASELINE:
        sentence += f", or {1 / speedup:.2g} times as long as {BASELINE}"
    sizes = set(states.get(mixer, {}).values())
    if len(sizes) == 1:
        sentence += f". Its state is fixed, at {sizes.pop():,} numbers"
    elif sizes:
        sentence += ". Its state grows with the length"
    elif why_no_state:
        sentence += f". {why_no_state}"
    return Panel(TITLES[-1], f"{sentence}.", plots)
