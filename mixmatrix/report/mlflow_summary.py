"""Keep a matrix's summary in MLflow: the report's own figures, which the UI has only to show.

The summary is an experiment of its own, so that nothing in it can be counted as a seed. One of its runs holds the table
and the report as pages. MLflow forgets a saved view when the browser reloads, but it never forgets a page. Each mixer
has a further run with its means, for the UI's charts.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from mixmatrix.matrix.plan.cells import short_hash
from mixmatrix.matrix.store.connection import BASELINE_TAG, REPORT_FILE, Refused, Store
from mixmatrix.matrix.store.records import NOTE_TAG, TAG, metric_name, metric_prefix, read_records
from mixmatrix.matrix.store.writer import log_metrics
from mixmatrix.report import mlflow_views as views
from mixmatrix.report.comparison import Comparison, compare_matrix
from mixmatrix.report.findings import findings
from mixmatrix.report.html_page import as_html, table_page
from mixmatrix.report.mlflow_views import escape_markdown

TABLE_FILE = "table.html"
SUMMARY_OF = f"{TAG}summary_of"  # on the summary's experiment: the id of the matrix's

_KIND = f"{TAG}kind"  # on the summary's runs: "pages", or "means" for a mixer's run
_ROW = f"{TAG}row"  # a hash of a mixer's row
_REPORT_RUN = f"{TAG}report"  # on the matrix's experiment: the id of the cell's run that holds the report too
_NO_REPORT_YET = "<p>The runs have changed. This page is written when their command ends, or by mixmatrix ui.</p>"


class Summary:
    """The summary of one matrix. `update` reads the matrix's runs afresh, and writes whatever has changed."""

    def __init__(self, store: Store, experiment: Any) -> None:
        self.store = store
        self.matrix_id = experiment.experiment_id
        name = f"{experiment.name} (summary)"
        self.id = store.derived_experiment(name, SUMMARY_OF, self.matrix_id).experiment_id
        self.pages_id = ""  # of the run that holds the pages; known after `update`

    @property
    def links(self) -> dict[str, str]:
        """The links to the summary and the seeds, each from its `#` on."""
        return {
            "table": views.file_link(self.id, self.pages_id, TABLE_FILE),
            "charts": views.bars_link(self.id),
            "seeds": views.seeds_link(self.matrix_id),
            "report": views.file_link(self.id, self.pages_id, REPORT_FILE),
        }

    def update(self, with_report: bool) -> Comparison:
        """Bring the summary up to date, and return the comparison that it shows.

        Args:
            with_report: also write the HTML report, whose charts take seconds to draw. Otherwise a report that no
                longer holds is withdrawn.
        """
        with self._lock():
            matrix = self.store.experiment_with_id(self.matrix_id)
            runs = read_records(self.store, self.matrix_id)
            comparison = compare_matrix(matrix.name, runs, matrix.tags.get(BASELINE_TAG))
            own_runs = self.store.runs([self.id])

            pages = self._pages_run(own_runs)
            self.pages_id = pages.info.run_id
            self._write_pages(pages, matrix, comparison, with_report)
            metrics = self._write_means(comparison, own_runs)

            description = self._description(comparison)
            if pages.data.tags.get(NOTE_TAG) != description:
                self.store.client.set_tag(self.pages_id, NOTE_TAG, description)
            bars = views.summary_views(comparison, f"tags.`{_KIND}` = 'means'", metrics)
            views.save_views(self.store, self.store.experiment_with_id(self.id), bars, description)
            with contextlib.suppress(Refused):  # the matrix may belong to another user
                views.save_views(self.store, matrix, views.seed_views(comparison), description)
        return comparison

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        """Make the commands of one machine take turns, so that an older summary never overwrites a newer one."""
        if self.store.is_read_only:
            return contextlib.nullcontext()
        self.store.work.mkdir(parents=True, exist_ok=True)
        return FileLock(self.store.work / "summary.lock")

    # The pages

    def _pages_run(self, own_runs: list[Any]) -> Any:
        for run in own_runs:
            if run.data.tags.get(_KIND) == "pages":
                return run
        return self._create_run("comparison", {_KIND: "pages"})

    def _write_pages(self, pages: Any, matrix: Any, comparison: Comparison, with_report: bool) -> None:
        """Write each page that is out of date. A tag that is named after a page says which table it goes with."""
        table = table_page(comparison)
        state = short_hash([table, [(run.run_id, run.score) for run in comparison.records]])

        def write(name: str, page: str, page_state: str) -> None:
            self.store.client.log_text(self.pages_id, page, name)
            self.store.client.set_tag(self.pages_id, TAG + name, page_state)

        if pages.data.tags.get(TAG + TABLE_FILE) != state:
            write(TABLE_FILE, table, state)
        report_state = pages.data.tags.get(TAG + REPORT_FILE)
        if report_state == state:
            return
        if with_report and comparison.records:
            store_of = {run.run_id: self.store for run in comparison.records}
            report = as_html(comparison, store_of, with_links=False)  # the UI lets no page's link be followed
            self._attach_to_first_run(matrix, comparison, report)
            write(REPORT_FILE, report, state)
        elif report_state != "none":
            write(REPORT_FILE, _NO_REPORT_YET, "none")

    def _attach_to_first_run(self, matrix: Any, comparison: Comparison, report: str) -> None:
        """Store the report in one cell's run too, so that the matrix's own experiment is complete by itself."""
        run_ids = [run.run_id for run in comparison.records]
        run_id = matrix.tags[_REPORT_RUN] if matrix.tags.get(_REPORT_RUN) in run_ids else run_ids[0]
        if not self.store.is_read_only:
            with contextlib.suppress(Refused):
                self.store.client.log_text(run_id, report, REPORT_FILE)
                self.store.client.set_experiment_tag(self.matrix_id, _REPORT_RUN, run_id)

    def _description(self, comparison: Comparison) -> str:
        """Lead to all the other views, in Markdown. Of an experiment's description the UI shows only one line."""
        names = {"table": "Table", "charts": "Charts", "seeds": "Seeds", "report": "Report"}
        text = " · ".join(f"[{names[key]}]({link})" for key, link in self.links.items())
        if any(run.sample_data for run in comparison.records):
            text += " · **Sample data is a trial, and no evidence about a benchmark.**"
        marked = dict.fromkeys(entry.row for entry in comparison.entries.values() if entry.marks)
        if marked:
            text += f" **Marked in the table: {escape_markdown(', '.join(marked)[:100])}.**"
        columns = list(comparison.columns.items())[: views.MAX_COLUMNS]
        curves = [f"[{escape_markdown(column[:40])}]({views.curves_link(run)})" for column, run in columns]
        while len(text + " · ".join(curves)) > 4900:  # an experiment's tag holds 5,000 characters
            curves.pop()
        return f"{text}\n\nLearning curves: {' · '.join(curves)}"

    # A run for each mixer

    def _write_means(self, comparison: Comparison, own_runs: list[Any]) -> list[str]:
        """Give each row a run with its means, and delete any other. Return the names of the metrics."""
        means_runs = [run for run in own_runs if run.data.tags.get(_KIND) == "means"]
        run_of = {run.data.tags.get(_ROW): run for run in reversed(means_runs)}
        sentences = findings(comparison)
        used = set()
        names: dict[str, float] = {}
        for row in comparison.rows:
            run = run_of.get(short_hash(row)) or self._create_run(row, {_KIND: "means", _ROW: short_hash(row)})
            means = _means(comparison, row)
            sentence = escape_markdown(sentences.get(row, f"{row} is the baseline.")[:700])
            note = f"{sentence}\n\n[Its seeds]({views.mixer_link(comparison.in_row(row)[0].example)})"
            self._write_run(run, means, note)
            used.add(run.info.run_id)
            names |= means
        for run in means_runs:
            if run.info.run_id not in used:
                self.store.client.delete_run(run.info.run_id)
        return sorted(names, key=lambda name: name.startswith("mean/overall/"))

    def _write_run(self, run: Any, means: Mapping[str, float], note: str) -> None:
        changed = changed_metrics(run.data.metrics, {**dict.fromkeys(run.data.metrics), **means})
        if changed:
            log_metrics(self.store.client, run.info.run_id, changed)
        if run.data.tags.get(NOTE_TAG) != note:
            self.store.client.set_tag(run.info.run_id, NOTE_TAG, note)

    def _create_run(self, name: str, tags: Mapping[str, str]) -> Any:
        run = self.store.client.create_run(self.id, tags=dict(tags), run_name=name[:250])
        self.store.client.set_terminated(run.info.run_id)
        return run


def _means(comparison: Comparison, row: str) -> dict[str, float]:
    """Return a row's means, rounded as the report rounds them. No seed has a metric of such a name."""
    means = {}
    for entry in comparison.in_row(row):
        if entry.score:
            name = metric_name(f"mean/{metric_prefix(entry.column)}/{entry.example.metric}")
            means[name] = round(entry.score.mean, 4)
    for ranking in (comparison.reach, comparison.scaled):
        overall = ranking.overall(row)
        if overall:
            means[f"mean/overall/{ranking.metric}"] = round(overall.mean, 2)
    return means


def changed_metrics(stored: Mapping[str, float], metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Return the metrics that differ from a run's. MLflow cannot delete one, so a value that is gone becomes NaN."""
    stored = {name: value for name, value in stored.items() if not math.isnan(value)}
    return {name: math.nan if value is None else value for name, value in metrics.items() if value != stored.get(name)}


def delete_orphans(store: Store) -> None:
    """Delete the summary of each matrix that has been deleted."""
    matrix_ids = store.matrix_ids()
    for summary in store.all_experiments():
        if SUMMARY_OF in summary.tags and summary.tags[SUMMARY_OF] not in matrix_ids:
            with contextlib.suppress(Refused):
                store.client.delete_experiment(summary.experiment_id)
