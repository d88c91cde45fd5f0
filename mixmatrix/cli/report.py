"""`mixmatrix report`: print the comparison of a stored matrix, or write it to a file."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mixmatrix.cli.output import console
from mixmatrix.errors import UsageError, unknown_name
from mixmatrix.matrix.store.connection import BASELINE_TAG, Store, without_garbage_collection
from mixmatrix.matrix.store.earlier import Change, earlier_runs
from mixmatrix.matrix.store.liveness import close_dead_runs
from mixmatrix.matrix.store.records import Record, read_records
from mixmatrix.report import formats
from mixmatrix.report.comparison import Comparison, compare
from mixmatrix.report.evaluations import evaluated_runs
from mixmatrix.report.latex import as_latex
from mixmatrix.report.selection import select
from mixmatrix.report.terminal import print_comparison

_FIGURE_FORMATS = ("pdf", "svg", "png")
_FORMAT_OF_SUFFIX = {
    ".txt": "table",
    ".md": "md",
    ".csv": "csv",
    ".json": "json",
    ".tex": "latex",
    ".html": "html",
    ".htm": "html",
    **{f".{format}": format for format in _FIGURE_FORMATS},
}


@without_garbage_collection()
def report_command(
    locations: Sequence[str | None],
    name: str | None,
    format: str | None,
    output: Path | None,
    baseline: str | None = None,
    *,
    mixers: Sequence[str] = (),
    tasks: Sequence[str] = (),
    renames: Sequence[str] = (),
    figure: str | None = None,
    against: str | None = None,
    with_earlier: bool = False,
    with_evaluations: bool = False,
) -> None:
    format = _format_of(output, format)
    if figure and format not in _FIGURE_FORMATS:
        raise UsageError("--figure needs -o with a file that ends in .pdf, .svg or .png")
    if against and figure not in ("cost", "scaling", "sweep"):
        raise UsageError("--against goes with --figure cost, scaling or sweep")

    # Read the matrix's runs from each store.
    records: list[Record] = []
    changes: list[Change] = []
    store_of: dict[str, Store] = {}
    experiments = []
    for store in map(Store, locations):
        experiment = store.experiment(name)
        close_dead_runs(store)
        runs = read_records(store, experiment.experiment_id)
        earlier, own_changes = earlier_runs(runs)
        shown = [run for run in runs if run.current] + (earlier if with_earlier else [])
        if not shown:
            advice = "run it again, or see its earlier ones with --earlier" if earlier else "run it again"
            raise UsageError(f"the matrix {experiment.name!r} in {store} has no current runs; {advice}")
        experiments.append(experiment)
        records += shown
        changes += own_changes
        store_of |= {record.run_id: store for record in shown}
    if with_evaluations:
        evaluated = evaluated_runs(records)
        if not evaluated:
            raise UsageError("no run of this matrix has been scored on other terms; `mixmatrix eval --set` does that")
        records += evaluated

    # Compare them. The default baseline is the one that the first store's matrix was run with.
    title = " + ".join(dict.fromkeys(experiment.name for experiment in experiments))
    comparison = compare(title, records, baseline or experiments[0].tags.get(BASELINE_TAG))
    if baseline and baseline not in comparison.rows:
        raise UsageError(
            f"the baseline must be a mixer of the report: {unknown_name('label', baseline, comparison.rows)}"
        )
    comparison = replace(select(comparison, mixers, tasks, renames), changes=changes)

    if output is None and format == "table":
        print_comparison(comparison, console())
    elif output is None:
        print(_render(comparison, format, store_of), end="")
    elif format in _FIGURE_FORMATS:
        from mixmatrix.report.figures import as_figure

        _write_file(output, as_figure(comparison, store_of, figure or "scores", against, format))
    else:
        # A spreadsheet reads a CSV file as UTF-8 only if the file begins with a byte order mark.
        encoding = "utf-8-sig" if format == "csv" else "utf-8"
        _write_file(output, _render(comparison, format, store_of).encode(encoding))


def _format_of(output: Path | None, given: str | None) -> str:
    """Return the format that `--format` gives, or else the one that the file's suffix stands for."""
    suffix = output.suffix.lower() if output else ""
    by_suffix = _FORMAT_OF_SUFFIX.get(suffix)
    if given and by_suffix in _FIGURE_FORMATS:
        raise UsageError(f"--format {given} is text, and {output} is the name of a figure; drop one of them")
    if suffix and not given and not by_suffix:
        known = ", ".join(_FORMAT_OF_SUFFIX)
        raise UsageError(f"{output} has an unknown suffix; use one of {known}, or give a --format")
    return given or by_suffix or "table"


def _render(comparison: Comparison, format: str, store_of: dict[str, Store]) -> str:
    if format == "html":
        from mixmatrix.report.html_page import as_html

        return as_html(comparison, store_of)
    if format == "table":
        text = io.StringIO()
        print_comparison(comparison, console(text))
        return text.getvalue()
    writers = {"md": formats.as_markdown, "csv": formats.as_csv, "json": formats.as_json, "latex": as_latex}
    return writers[format](comparison)


def _write_file(path: Path, contents: bytes) -> None:
    try:
        path.write_bytes(contents)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from error
