"""State the terms on which the mixers were compared: the preset, the seeds, the matching and the tuning."""

from collections import defaultdict
from collections.abc import Callable

from mixmatrix.matrix.events import NOT_MATCHED
from mixmatrix.matrix.store.records import Record
from mixmatrix.report.comparison import Comparison

_BUDGETS = {"params": "parameters", "macs": "MACs", "state": "state sizes"}


def protocol(comparison: Comparison) -> str:
    """Return one sentence, as in "Preset quick; 3 seeds; sizes not matched; one learning rate for all mixers."."""
    terms = [
        f"Preset {_by_column(comparison, _preset)}",
        _seeds(comparison),
        _by_column(comparison, _matching),
        _by_column(comparison, _tuning),
    ]
    return f"{'; '.join(terms)}."


def dataset_text(run: Record, with_split: bool = True) -> str:
    """Name what a run was scored on, as in "kites (sample data), val split"."""
    text = run.dataset.removesuffix(" (sample data)")
    if run.sample_data:
        text += " (sample data)"
    return f"{text}, {run.split} split" if with_split else text


def _by_column(comparison: Comparison, term_of: Callable[[list[Record]], str]) -> str:
    """Return the term that all columns share, or else each term with its columns."""
    columns_of = defaultdict(list)
    for column in comparison.columns:
        runs = [run for entry in comparison.in_column(column) for run in entry.runs]
        columns_of[term_of(runs)].append(column)
    if len(columns_of) == 1:
        return next(iter(columns_of))
    return ", and ".join(f"{term} on {', '.join(columns)}" for term, columns in columns_of.items())


def _preset(runs: list[Record]) -> str:
    return " and ".join(dict.fromkeys(run.preset for run in runs))


def _matching(runs: list[Record]) -> str:
    budget = next((run.match for run in runs if run.match), None)
    if not budget:
        return "sizes not matched"
    unmatched = dict.fromkeys(run.label for run in runs if any(mark.startswith(NOT_MATCHED) for mark in run.marks))
    return f"{_BUDGETS.get(budget, budget)} matched" + (f" (but not for {', '.join(unmatched)})" if unmatched else "")


def _tuning(runs: list[Record]) -> str:
    search = next((run.search for run in runs if run.search), None)
    if search is None:
        return "one learning rate for all mixers"
    return f"each mixer's learning rate chosen among {len(search['rates'])}"


def _seeds(comparison: Comparison) -> str:
    entries = comparison.entries.values()
    counts = [entry.seeds for entry in entries]
    fewest, most = min(counts), max(counts)
    text = f"{most} seed{'' if most == 1 else 's'}" if fewest == most else f"{fewest} to {most} seeds"
    if any(entry.has_auto_seeds for entry in entries):
        text += ", added while a comparison was open"
    return text
