"""Write the notes that close a report in every format: how the scores came about, and what limits them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from mixmatrix.matrix.plan.matrix_file import LAST_LOOK, LOOKS
from mixmatrix.matrix.plan.rows import options_in_label
from mixmatrix.matrix.store.records import TRIAL, Record
from mixmatrix.registry.builtin import LOCAL_CONTROL
from mixmatrix.report.comparison import Comparison
from mixmatrix.report.entries import Entry
from mixmatrix.report.protocol import protocol
from mixmatrix.report.stats import ALPHA, MIN_SEEDS, missable_failure_rate


def notes(comparison: Comparison) -> list[str]:
    """Return the notes as lines. An indented line is about the column that the last unindented line names."""
    if not comparison.records:
        return list(_earlier_runs(comparison))
    about_mixers = [*_row_names(comparison), *_code_versions(comparison), *_marks_and_failures(comparison)]
    return [
        protocol(comparison),
        *_statistics(comparison),
        *_hidden(comparison),
        *_earlier_runs(comparison),
        *_ranking(comparison),
        *_scaling(comparison),
        *_unequal_terms(comparison),
        *_data(comparison),
        *_training_needs(comparison),
        *dict.fromkeys(about_mixers),
    ]


def _statistics(comparison: Comparison) -> Iterator[str]:
    entries = comparison.entries.values()
    if any(entry.seeds > 1 for entry in entries):
        yield f"Scores are the mean ± its {1 - ALPHA:.0%} interval over the n seeds that finished."
    else:
        yield f"One seed: differences may be noise, and a verdict needs at least --seeds {MIN_SEEDS}."
    if comparison.comparisons:
        yield (
            f"Verdicts are paired t-tests with Holm's correction over each mixer's tasks (at most "
            f"{comparison.comparisons}). The chance of any wrong verdict is at most {ALPHA:.0%} for one mixer, and is "
            "higher for the report as a whole. The intervals are not corrected. Inconclusive does not mean equal: "
            "--margin tests that."
        )
    if any(entry.has_auto_seeds for entry in entries):
        yield (
            f"Seeds are added where a comparison is open, up to {LAST_LOOK}. The {ALPHA:.0%} is shared among the "
            f"looks at {', '.join(map(str, LOOKS))} seeds and one further look, with a larger --seeds N."
        )
    seeds_of_matches = [len(entry.by_seed) for entry in entries if entry.matches]
    if seeds_of_matches:
        seeds = min(seeds_of_matches)
        rate = missable_failure_rate(seeds)
        yield f"A match cannot rule out failures: {seeds} seeds can miss one that hits {rate:.0%} of runs."


def _hidden(comparison: Comparison) -> Iterator[str]:
    if comparison.hidden:
        yield f"Not shown: {', '.join(comparison.hidden)}. The verdicts and the ranking are those of the whole matrix."


def _earlier_runs(comparison: Comparison) -> Iterator[str]:
    """Say what has changed since the earlier runs that are shown, or else how to show them."""
    if all(run.current for run in comparison.records) and comparison.changes:
        runs = {run.run_id for change in comparison.changes for run in change.runs}
        names = ", ".join(dict.fromkeys(change.name for change in comparison.changes))
        count = "1 earlier run is" if len(runs) == 1 else f"{len(runs)} earlier runs are"
        yield f"{count} not shown ({names}): `mixmatrix report --earlier` shows them, and says what changed."
        return
    for change in comparison.changes:
        run_id = change.run_with_the_code
        yield f"{change}; --plugin run:{run_id} has that code." if run_id else f"{change}."


def _ranking(comparison: Comparison) -> Iterator[str]:
    """Say which columns the ranking leaves out, and why."""
    baseline, ranking, reach, scaled = comparison.baseline, comparison.ranking, comparison.reach, comparison.scaled
    unscaled = [column for column in comparison.columns if ranking.separates(column) is None]
    if not comparison.has_row(baseline):
        yield f"There are no verdicts, since {baseline} is not among the mixers; name another with --baseline."
    elif unscaled and len(comparison.columns) > 1:
        lacking = f"{baseline} or the control, {ranking.control}"
        if not comparison.has_row(ranking.control):
            lacking = f"the control {ranking.control}, which is not among the mixers"
        yield f"Not ranked, for lack of scores of {lacking}: {', '.join(unscaled)}."
    for column in reach.unseparated:
        yield f"{column} does not separate {baseline} from {reach.control}, so it does not count for reach."
    for column in scaled.unseparated:
        left_out = "has no scaled score" if column in reach.scales else "is not ranked"
        yield f"{column} does not tell mixers apart, and {left_out}: {baseline} is not shown to beat {scaled.control}."
    if ranking is scaled and scaled.standings:
        remedy = f"add the mixer {LOCAL_CONTROL} to rank by reach"
        if reach.unseparated:
            remedy = "no task here needs reach"
        yield f"This ranking is against {scaled.control}, and so rewards any mixing of neighbours too: {remedy}."


def _scaling(comparison: Comparison) -> Iterator[str]:
    if comparison.scaling.fits:
        yield (
            "A scaling fit is error = a * size^exponent, where the error is the score, or 1 - score if higher is "
            "better. It holds only for the training that these runs had, which was the same at every size."
        )
    yield from (f"{refusal}." for refusal in comparison.scaling.refusals)


def _unequal_terms(comparison: Comparison) -> Iterator[str]:
    """Say where sizes are not matched, rates are not tuned, or the variants of a task come from different sweeps."""
    unmatched = _columns_without(comparison, lambda run: run.match)
    if unmatched:
        yield f"Sizes are not matched{_on_columns(unmatched, comparison)}: --match params does that."
    untuned = _columns_without(comparison, lambda run: run.search)
    if untuned:
        yield f"All mixers share one learning rate{_on_columns(untuned, comparison)}: --tune finds each its own."

    for task in dict.fromkeys(run.task for run in comparison.columns.values() if run.variant):
        by_family = defaultdict(list)
        for column, run in comparison.columns.items():
            if run.task == task:
                by_family[run.family].append(column)
        if len(by_family) > 1:
            groups = " / ".join(", ".join(columns) for columns in by_family.values())
            yield f"These come from different matrices, and may differ in more than the swept settings: {groups}."


def _columns_without(comparison: Comparison, attribute: Callable[[Record], object]) -> list[str]:
    """Return the columns in which no mixer's runs have this attribute set."""
    having = {entry.column for entry in comparison.entries.values() if attribute(entry.example)}
    return [column for column in comparison.columns if column not in having]


def _on_columns(columns: Sequence[str], comparison: Comparison) -> str:
    """Name the columns to which a note applies, unless it applies to all."""
    return "" if len(columns) == len(comparison.columns) else f" on {', '.join(columns)}"


def _data(comparison: Comparison) -> Iterator[str]:
    """Say on which data each column is scored. Indented lines add what else is particular to the column."""
    presets_differ = len({run.preset for run in comparison.records}) > 1
    for column, example in comparison.columns.items():
        dataset = example.dataset.removesuffix(" (sample data)")
        warning = f": {TRIAL}" if example.sample_data else ""
        yield f"{column} is scored on the {example.split} split of {dataset}{warning}."

        entries = comparison.in_column(column)
        runs = [run for entry in entries for run in entry.runs]
        if presets_differ:
            yield f"  its preset is {' and '.join(dict.fromkeys(run.preset for run in runs))}"
        precisions = {_precision(run) for run in runs if run.hardware}
        if len(precisions) > 1:
            yield f"  its runs differ in precision: {' and '.join(sorted(precisions))}"
        if comparison.stored_name(column) != example.column:
            yield f"  it is kept apart from {example.column}, whose data, settings, budget or version differ"
        yield from _folds(entries)
        yield from _stored_notes(entries)


def _precision(run: Record) -> str:
    autocast = re.search(r"(\w+) autocast", run.hardware)
    return autocast[1] if autocast else "float32"


def _folds(entries: Sequence[Entry]) -> Iterator[str]:
    folds_of = {entry.row: ", ".join(map(str, sorted(filter(None, entry.folds)))) for entry in entries if entry.score}
    if len(set(folds_of.values())) > 1:
        by_row = "; ".join(f"{row} has {folds}" for row, folds in folds_of.items())
        yield f"  these means are over different folds, and cannot be compared: {by_row}"
    elif any(folds_of.values()):
        yield f"  folds averaged: {next(iter(folds_of.values()))}"


def _stored_notes(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield each note of a column's runs once. A note that only some mixers have is followed by their names."""
    rows_of: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        for note in dict.fromkeys(note for run in entry.runs for note in run.notes):
            rows_of[note].append(entry.row)
    for note, rows in rows_of.items():
        yield f"  {note}" if len(rows) == len(entries) else f"  {note} ({', '.join(rows)})"


def _training_needs(comparison: Comparison) -> Iterator[str]:
    for row in comparison.rows:
        examples = [entry.example for entry in comparison.entries.values() if entry.row == row]
        needs = dict.fromkeys(need for example in examples for need in example.needs)
        if needs:
            yield f"{row} asks the trainer for: {'; '.join(needs)}."


def _row_names(comparison: Comparison) -> Iterator[str]:
    """Say which mixer and options a row stands for, where its name does not."""
    for entry in comparison.entries.values():
        example = entry.example
        if comparison.stored_name(entry.row) != example.label:
            yield f"{entry.row} is {example.description}, with other code, options or shapes than {example.label}."
        elif not _names_its_mixer(entry.row, example.description):
            yield f"{entry.row} is {example.description}."


def _names_its_mixer(row: str, description: str) -> bool:
    """Return whether a name such as `mine@1[a=1,b=2]` shows the mixer and all the options of `mine[a=1]`."""
    stem = re.sub(r"@\d+$", "", row.partition("[")[0])
    shows_the_options = options_in_label(description).items() <= options_in_label(row).items()
    return row == description or (stem == description.partition("[")[0] and shows_the_options)


def _code_versions(comparison: Comparison) -> Iterator[str]:
    """Say where two rows ran different code under one mixer's name."""
    rows_of: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by mixer, then by version
    for entry in comparison.entries.values():
        if not entry.example.current:  # `_earlier_runs` has said so
            continue
        versions = entry.example.tags.get("version.mixer", "").split("+")
        for mixer, version in zip(entry.example.mixer.split("+"), versions, strict=False):
            rows_of[mixer][version].add(entry.row)
    for mixer, by_version in rows_of.items():
        if len(by_version) > 1:
            groups = " / ".join(", ".join(sorted(rows)) for rows in by_version.values())
            yield f"These ran different versions of the code of {mixer}: {groups}."


def _marks_and_failures(comparison: Comparison) -> Iterator[str]:
    for row in comparison.rows:
        columns_of = defaultdict(list)
        for entry in comparison.in_row(row):
            for mark in entry.marks:
                columns_of[mark].append(entry.column)
        for mark, columns in columns_of.items():
            yield f"* {','.join(columns)}/{row}: {mark}"
    for entry in comparison.entries.values():
        for run in entry.runs:
            if run.reason:
                yield f"{entry.column}/{entry.row} {run.status}: {run.reason}"
