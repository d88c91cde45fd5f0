"""Diagnose one mixer: train the probes, measure the costs, and store the card in MLflow."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mixmatrix.bench.runner import bench_layers
from mixmatrix.bench.workloads import Shape
from mixmatrix.console import say
from mixmatrix.diagnose.card import Card, as_page, as_picture
from mixmatrix.diagnose.context import context_curve
from mixmatrix.diagnose.panels import SOLVED, Curve, Panel, Probed, cost_panel, panels_that_do_not_apply, probe_panels
from mixmatrix.diagnose.probes import MATRICES, RECALL_WIDTHS, run_probes
from mixmatrix.diagnose.rival import nearest_rival, why_not_causal
from mixmatrix.errors import Unsupported
from mixmatrix.matrix.plan.matrix_file import Matrix, MixerEntry, read_matrix
from mixmatrix.matrix.plan.planner import resolve_names
from mixmatrix.matrix.plan.rows import format_values
from mixmatrix.matrix.store.connection import CARD_TAG, CARDS_OF, Store
from mixmatrix.matrix.store.plugins import fetch_plugins
from mixmatrix.matrix.store.records import TAG
from mixmatrix.mixers.site import Site
from mixmatrix.registry.builtin import BASELINE, LOCAL_CONTROL
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.checks.measures import measure
from mixmatrix.registry.checks.suite import mixer_checks
from mixmatrix.registry.options import check_options
from mixmatrix.registry.states import state_size
from mixmatrix.report.mlflow_results import publish
from mixmatrix.report.mlflow_views import file_link
from mixmatrix.trained.saved_model import loaded_plugins

LENGTHS = (64, 256, 1024, 4096)  # at which costs are measured
TIMING_LIMITS = {"repeats": 3, "patience": 10}


def diagnose(
    mixer: str,
    options: Mapping[str, Any],
    rival: str | None,
    rates: Sequence[float],
    steps: int | None,
    flags: Mapping[str, Any],
    debug: bool,
) -> Card:
    """Make the mixer's card, and store it.

    Args:
        rival: the mixer to draw beside it, by default the nearest.
        steps: train every probe for this many steps, in the place of its own number.
        flags: keys of a matrix file that say where the cells run and are stored, and which plugins to load.
    """
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        # Check the names and the options, and choose the mixers that are drawn.
        matrix = read_matrix(None, {**flags, "mixers": [mixer, rival or BASELINE]})
        store = Store(matrix.store)
        store.require_writable()
        plugins, _ = fetch_plugins(matrix.plugins, store, matrix.experiment, Path(scratch))
        matrix = matrix.model_copy(update={"plugins": plugins})
        resolve_names(matrix)
        options = check_options(MIXERS.get(mixer), options)
        label = f"{mixer}[{format_values(options)}]" if options else mixer
        references = [BASELINE, MIXERS.name_of_built_in(LOCAL_CONTROL), rival or nearest_rival(mixer, options)]
        entries = {label: MixerEntry(name=mixer, label=label, options=options)}
        entries |= {name: MixerEntry(name=name) for name in references if name != label}
        matrix = matrix.model_copy(update={"mixers": list(entries.values())})

        reason = why_not_causal(mixer, options)
        notes: list[str] = []
        if reason:
            panels = panels_that_do_not_apply(reason)
        else:
            mixers = [entry.model_dump(exclude_defaults=True) for entry in entries.values()]
            own_flags = {**flags, "plugins": plugins, "mixers": mixers}
            shortened = {} if steps is None else {"train.steps": steps}
            panels, notes = _train_and_read(store, entries, own_flags, rates, shortened, debug)

        say("timing one layer of each mixer")
        shape = Shape(grid_dims=1)
        timings = bench_layers(matrix, LENGTHS, ["forward" if reason else "causal"], shape, {}, TIMING_LIMITS)
        site = Site(dim=shape.dim, heads=shape.heads)
        places = {length: (site, length) for length in LENGTHS}
        states = {name: _state_sizes(entry, places) for name, entry in entries.items()}
        panels.append(cost_panel(list(entries), timings, states, _why_no_state(entries[label], site)))
        notes.append(f"Costs are those of {timings.subject}, on {timings.hardware}.")

    card = Card(list(entries), panels, notes)
    _store_card(store, matrix, card)
    return card


def _train_and_read(
    store: Store,
    entries: Mapping[str, MixerEntry],
    flags: Mapping[str, Any],
    rates: Sequence[float],
    shortened: Mapping[str, Any],
    debug: bool,
) -> tuple[list[Panel], list[str]]:
    results = run_probes(next(iter(entries)), flags, rates, shortened, debug)
    publish(store, flags["name"])

    say("measuring how the language models use their context")
    best_on_text = {label: results.of(label, "text").best for label in entries}
    with loaded_plugins(flags["plugins"], store, flags["name"]) as open_model:
        contexts = {label: context_curve(store, run, open_model) for label, run in best_on_text.items() if run}
    recall_sites = {width: (Site(dim=width), MATRICES[0].settings["data.length"]) for width in RECALL_WIDTHS}
    states = {label: _state_sizes(entry, recall_sites) for label, entry in entries.items()}

    own = next(iter(entries.values()))
    notes = [
        f"Every probe is a model of two layers with one seed, at the best of the rates {', '.join(map(str, rates))}.",
        f"A level counts as solved from {SOLVED:.0%}, the dotted line. Grey marks lengths beyond those of training.",
        "Every model has a filter of three taps outside its mixer, and the text is sample data.",
    ]
    if shortened:
        notes.append(f"The probes ran with {format_values(shortened)}, in the place of their own.")
    notes += dict.fromkeys(f"{run.label}: {mark}." for run in results.runs for mark in run.marks)
    return probe_panels(Probed(store, list(entries), results, states, contexts, _short_reach(own))), notes


def _short_reach(entry: MixerEntry) -> str:
    """Return what `mixmatrix check` measures of the mixer's reach at a causal site, if that is not global."""
    checks = mixer_checks(str(entry.name), **entry.options)
    reach = measure({check.site: check.under_test for check in checks if check.site == "causal"}).get("reach", "")
    return reach if reach.startswith(("local", "none")) else ""


def _state_sizes(entry: MixerEntry, places: Mapping[int, tuple[Site, int]]) -> Curve:
    """Return the size of the mixer's state at each site and length. It is empty if that is unknown."""
    try:
        return {key: state_size(MIXERS.get(str(entry.name)), entry.options, *place) for key, place in places.items()}
    except Unsupported:
        return {}


def _why_no_state(entry: MixerEntry, site: Site) -> str:
    try:
        state_size(MIXERS.get(str(entry.name)), entry.options, site, min(LENGTHS))
    except Unsupported as error:
        return str(error)
    return ""


def _store_card(store: Store, matrix: Matrix, card: Card) -> None:
    """Store the card as a run of its own. The cards have their own experiment, since they are no cells."""
    client = store.client
    cards = store.derived_experiment(f"{matrix.experiment} (cards)", CARDS_OF, matrix.experiment)
    run_id = client.create_run(cards.experiment_id, tags={f"{TAG}kind": "card"}, run_name=card.labels[0]).info.run_id
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as folder:
        Path(folder, "card.html").write_text(as_page(card), encoding="utf-8")
        Path(folder, "card.png").write_bytes(as_picture(card))
        Path(folder, "card.json").write_text(json.dumps(dataclasses.asdict(card), indent=2))
        store.log_artifacts(run_id, Path(folder))
    client.set_terminated(run_id)
    client.set_experiment_tag(cards.experiment_id, CARD_TAG, file_link(cards.experiment_id, run_id, "card.html"))
