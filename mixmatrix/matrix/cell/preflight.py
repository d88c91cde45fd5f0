"""Before any training, find out whether a mixer fits a task's model and keeps the rules, and what it costs."""

import traceback
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from mixmatrix.devices import autocast_type, open_device, using_threads
from mixmatrix.errors import Unsupported
from mixmatrix.matrix.cell import recompute
from mixmatrix.matrix.cell.budget import TOLERANCE, Match, match_budget
from mixmatrix.matrix.cell.checkpoint import unwrapped
from mixmatrix.matrix.cell.memory import TooLarge, build_within_memory, check_pass_size
from mixmatrix.matrix.cell.model import build_model, load_pattern, survey
from mixmatrix.matrix.cell.state_budget import match_state
from mixmatrix.matrix.events import NOT_MATCHED, Emit, Outcome, PreflightResult
from mixmatrix.matrix.plan.cells import Cell, short_hash
from mixmatrix.mixers.collector import collecting
from mixmatrix.registry import builtin
from mixmatrix.registry.bridges import unbridged
from mixmatrix.registry.checks.leaks import writes_to_prefix
from mixmatrix.registry.checks.under_test import LONG, Case, MixerUnderTest
from mixmatrix.registry.checks.violations import explain_violation, find_violation
from mixmatrix.registry.needs import describe_needs
from mixmatrix.registry.plugins.versions import only_covered_files
from mixmatrix.registry.rules import rules_for
from mixmatrix.registry.slots import Slot, bridges_in_use, slots_of
from mixmatrix.tasks.base import Task

# The rules that a score rests on. `mixmatrix check` tests these and more.
CAUSAL_RULES = {"future", "blocks"}
RULES = CAUSAL_RULES | {"shapes", "repeatable", "gradients", "batch", "padding", "mask", "inputs", "streaming"}


def preflight(cell: Cell, debug: bool, cores: int, memory: int | None, emit: Emit) -> PreflightResult:
    """Build the cell's model, size it if the matrix asks for that, and check its mixers on the model's own shapes."""
    device = open_device(cell.train)
    with using_threads(cell.train.threads or cores), only_covered_files(cell.mixer.snapshots, debug):
        try:
            match = _match(cell, debug, device)
            changes = match.changes if match else {}
            cell = cell.with_changes(changes)
            model, info = build_within_memory(cell, debug, memory)
            surveyed = survey(model.to(device), info)
            recomputes = check_pass_size(cell, model, info, memory)
        except Unsupported as error:
            return PreflightResult(failure=Outcome("unsupported", str(error)))
        except TooLarge as error:
            return PreflightResult(failure=Outcome("failed", str(error)))

        mixers = _mixers_under_test(cell, debug, model, surveyed.cases, device)
        broken_rule = _first_broken_rule(mixers, mixed_precision=autocast_type(cell.train) is not None)
        if broken_rule:
            return PreflightResult(failure=Outcome("failed", broken_rule))
        marks = declared_marks(model) + _observed_marks(mixers, match)
        depends_on_pass_size = any(_depends_on_pass_size(mixer) for mixer in mixers.values())

    needs = [need for slot in mixers for need in describe_needs(unwrapped(slot.mixer))]
    return PreflightResult(
        metrics=surveyed.costs | ({"cost/mismatch": match.mismatch} if match else {}),
        marks=tuple(marks),
        bridges=(*bridges_in_use(model, exact=True), *([recompute.NOTE] if recomputes else [])),
        needs=tuple(dict.fromkeys(needs)),
        notes=(f"MACs are unknown: {surveyed.why_no_macs}",) if surveyed.why_no_macs else (),
        changes={**changes, recompute.SETTING: True} if recomputes else changes,
        implementation=surveyed.implementation,
        shapes=short_hash([[tuple(weight.shape) for weight in slot.parameters()] for slot in mixers]),
        depends_on_pass_size=depends_on_pass_size,
    )


def _match(cell: Cell, debug: bool, device: torch.device) -> Match | None:
    budget = cell.task.budget
    if budget is None:
        return None
    return match_state(cell, budget, debug) if budget.measure == "state" else match_budget(cell, budget, debug, device)


def pair_only(cell: Cell) -> PreflightResult:
    """Find out whether the mixer fits the model, without checking any rule."""
    try:
        model, _ = build_model(cell, debug=True)
    except Unsupported as error:
        return PreflightResult(failure=Outcome("unsupported", str(error)))
    return PreflightResult(marks=tuple(declared_marks(model)))


def declared_marks(model: nn.Module) -> list[str]:
    """Return the ways in which the model is not simply the task's with this mixer, as far as they are declared."""
    slots = slots_of(model).values()
    marks = bridges_in_use(model, exact=False)
    for slot in slots:
        capabilities = slot.mixer.capabilities
        for rule in rules_for(slot.site, slot.uses, capabilities):
            if rule in capabilities.exceptions:
                marks.append(f"excepted from the rule {rule!r}: {capabilities.exceptions[rule]}")

    caveats = {slot.mixer.capabilities.caveat for slot in slots}
    where = "in some layers, " if len(caveats) > 1 else ""
    marks += [where + caveat for caveat in sorted(caveats) if caveat]

    if any(slot.starts_behind for slot in slots):
        how = "is fitted to" if isinstance(model, Task) and model.settings.train.fit_steps else "starts untrained in"
        marks.append(f"{how} a pretrained model, where attention starts trained")
    return list(dict.fromkeys(marks))


def _observed_marks(mixers: Mapping[Slot, MixerUnderTest], match: Match | None) -> list[str]:
    """Return the marks that no mixer declares."""
    plugins = dict.fromkeys(mixer.plugin.name for mixer in mixers.values() if not mixer.plugin.built_in)
    marks = [f"{name} is a plugin, not the built-in" for name in plugins if name in builtin.MIXERS]
    before_the_class_token = [mixer for slot, mixer in mixers.items() if "prefix" in slot.uses]
    if before_the_class_token and not any(writes_to_prefix(mixer) for mixer in before_the_class_token):
        marks.append("cannot write to the class token, which is what the model reads")
    if match and abs(match.mismatch) > TOLERANCE:
        marks.append(f"{NOT_MATCHED}: its size differs from the baseline's by {match.mismatch:+.1%}")
    return marks


def _depends_on_pass_size(mixer: MixerUnderTest) -> bool:
    """Return whether the mixer reads the other samples of a pass, or is a plugin that adds a term to the loss.

    Such a term may be any function of the whole pass, as a loss that balances experts is.
    """
    with collecting() as collector:
        if not mixer.plugin.built_in:
            mixer.output(*mixer.inputs(mixer.cases[0], 2), "training")
    return "batch" in mixer.capabilities.exceptions or bool(collector.losses)


def _mixers_under_test(
    cell: Cell, debug: bool, model: Task, cases: Mapping[Slot, Case], device: torch.device
) -> dict[Slot, MixerUnderTest]:
    """Return a fresh copy of each slot's mixer, with an input shaped like one that the model gave it."""
    pattern = load_pattern(cell, debug)
    mixers = {}
    for slot in slots_of(model).values():
        site = slot.site
        case = cases.get(slot) or Case.near(min(site.max_len or LONG, LONG), site)
        # A mixer with no decoding step of its own decodes by recomputing, and that only draws a preview.
        uses = slot.uses if unbridged(slot.mixer).streams else slot.uses - {"step"}
        plugin, options = pattern[site.layer % len(pattern)]
        mixers[slot] = MixerUnderTest.as_in_a_run(plugin, options, site, case, uses, device)
    return mixers


def _first_broken_rule(mixers: Mapping[Slot, MixerUnderTest], mixed_precision: bool) -> str | None:
    """Check causality in every layer, and the other rules in one even and one odd layer of each kind."""
    all_rules = RULES | {"precision"} if mixed_precision else RULES
    checked_kinds = set()
    for slot, mixer in mixers.items():
        site, capabilities = slot.site, slot.mixer.capabilities
        kind = (replace(site, layer=site.layer % 2), slot.uses, mixer.plugin.name, repr(mixer.options), repr(slot))
        wanted = CAUSAL_RULES if kind in checked_kinds else all_rules
        checked_kinds.add(kind)
        for rule in rules_for(site, mixer.uses, capabilities):
            if rule not in wanted or rule in capabilities.exceptions:
                continue
            broken = find_violation(mixer, rule)
            if broken:
                if broken.__cause__ is not None:
                    traceback.print_exception(broken.__cause__)  # into the log that the failed run gets
                return f"in layer {site.layer}, {mixer.plugin.name} {explain_violation(rule, broken)}"
    return None
