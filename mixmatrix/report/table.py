"""The table of mixers by tasks, with the notes that must travel with it."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from mixmatrix.matrix.records import TRIAL, Record

BASELINES = ("attention", "identity")


def labels_of(records: Sequence[Record]) -> list[str]:
    """In the order of their first runs, after the baselines."""
    labels = dict.fromkeys(record.label for record in records)
    return [label for label in BASELINES if label in labels] + [label for label in labels if label not in BASELINES]


def tasks_of(records: Sequence[Record]) -> dict[str, Record]:
    """A record of each task, for what all of its records share."""
    return {record.task: record for record in records}


def direction(record: Record) -> str:
    return "↑" if record.higher_is_better else "↓"


def _data_line(record: Record) -> str:
    trial = f": {TRIAL}" if record.sample_data else ""
    return (
        f"{record.task} is scored on the {record.split} split of {record.dataset.removesuffix(' (sample data)')}{trial}"
    )


def print_table(title: str, records: Sequence[Record], console: Console) -> None:
    by_place = defaultdict(list)
    for record in records:
        by_place[record.label, record.task].append(record)
    tasks = tasks_of(records)

    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("mixer", overflow="fold")
    for task, record in tasks.items():
        heading = f"{task}\n{record.metric} {direction(record)}"
        table.add_column(heading, justify="right", overflow="fold")
        table.add_column("params", justify="right", style="dim", header_style="dim", overflow="fold")
    for label in labels_of(records):
        cells = [by_place[label, task] for task in tasks]
        table.add_row(label, *(text for seeds in cells for text in (_score(seeds), _size(seeds))))
    console.print(table)
    for line in dict.fromkeys(_notes(records)):
        console.print(line, soft_wrap=True)


def _score(seeds: Sequence[Record]) -> str:
    scores = [record.score for record in seeds if record.score is not None]
    others = Counter(record.status for record in seeds if record.score is None)
    if not scores:
        return ", ".join(others) or "not run"
    text = f"{statistics.mean(scores):.4f}"
    if len(scores) > 1:
        text += f" ± {statistics.stdev(scores):.4f}"
    if len(seeds) > 1:
        text += f" ({', '.join([f'n={len(scores)}', *(f'{count} {status}' for status, count in others.items())])})"
    return text + ("*" if any(record.marks for record in seeds) else "")


def _size(seeds: Sequence[Record]) -> str:
    count = next((record.parameters for record in seeds if record.parameters is not None), None)
    if count is None:
        return ""
    return f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count / 1e3:.1f}k"


def _folds(runs: Sequence[Record]) -> Iterator[str]:
    folds = {
        label: ", ".join(
            map(str, sorted({r.fold for r in runs if r.label == label and r.score is not None and r.fold is not None}))
        )
        for label in labels_of(runs)
    }
    scored = {label: listed for label, listed in folds.items() if listed}
    if len(set(scored.values())) == 1:
        yield f"  folds averaged: {next(iter(scored.values()))}"
    elif scored:
        each = "; ".join(f"{label} has {listed}" for label, listed in scored.items())
        yield f"  these means are over different folds, and cannot be compared: {each}"


def _notes(records: Sequence[Record]) -> Iterator[str]:
    seeds = Counter((record.label, record.task) for record in records)
    if max(seeds.values()) > 1:
        yield "Scores are the mean ± standard deviation over the n runs that finished."
    else:
        yield "One seed: small differences may be noise. --seeds 3 shows the spread."
    for task, example in tasks_of(records).items():
        yield f"{_data_line(example)}."
        runs = [record for record in records if record.task == task]
        yield from _folds(runs)
        for note in dict.fromkeys(note for record in runs for note in record.notes):
            whose = dict.fromkeys(record.label for record in runs if note in record.notes)
            yield f"  {note}" + (f" ({', '.join(whose)})" if len(whose) < len(labels_of(runs)) else "")
    for record in records:
        if record.description != record.label:
            yield f"{record.label} is {record.description}."
    for record in records:
        yield from (f"* {record.task}/{record.label}: {mark}" for mark in record.marks)
        if record.reason:
            yield f"{record.task}/{record.label} {record.status}: {record.reason}"
