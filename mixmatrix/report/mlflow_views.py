"""Save the views of MLflow's UI that show a matrix, and give the links to them.

No view lets the UI average anything, because the UI averages only the runs that it has loaded. The means come from
`mlflow_summary.py`. The format of a view is private to MLflow, which is why a test opens these in a browser.

A link here starts at the `#`, so that it leads to the server on which it is read, whatever its port.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from mixmatrix.matrix.store.connection import Store
from mixmatrix.matrix.store.records import CURRENT, NOTE_TAG, TAG, Record, metric_name
from mixmatrix.report.comparison import Comparison
from mixmatrix.report.tables import arrow

RUNS_PER_PAGE = 100  # that the UI loads at once
MAX_COLUMNS = 24  # a view or a description must fit into a tag

_VIEW_TAG = "mlflow.sharedViewState."
_OUR_NOTE_TAG = "mixmatrix.description"  # a copy of the description that mixmatrix wrote last
_CURRENT_RUNS = f"tags.`{CURRENT}` = 'true'"
_SHOWN = {"deleted": False, "isGenerated": False}


# Links


def seeds_link(experiment_id: str) -> str:
    return _view_link(experiment_id, "table")


def curves_link(run: Record) -> str:
    """Return the link to the learning curves of all runs in this run's column."""
    return _view_link(run.experiment_id, f"curves-{run.task_identity}") + "&compareRunsMode=CHART"


def bars_link(summary_id: str) -> str:
    return _view_link(summary_id, "charts") + "&compareRunsMode=CHART"


def mixer_link(run: Record) -> str:
    """Return the link to the current runs of this run's mixer. It selects by hash, since a label is any text."""
    search_filter = f"{_CURRENT_RUNS} and tags.`{TAG}contender` = '{run.mixer_identity}'"
    return f"{_runs_page(run.experiment_id)}&searchFilter={quote(search_filter)}"


def file_link(experiment_id: str, run_id: str, name: str) -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}/artifacts/{name}?workflowType=machine_learning"


def _view_link(experiment_id: str, view: str) -> str:
    return f"{_runs_page(experiment_id)}&viewStateShareKey={view}"


def _runs_page(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"


# Views


def seed_views(comparison: Comparison) -> dict[str, Any]:
    """Return the views of a matrix's own experiment: a list of its runs, and each column's learning curves."""
    columns = ["params.`task`", "params.`label`", "params.`seed`", "metrics.`score`", f"tags.`{TAG}status`"]
    views = {"table": _runs_view(_CURRENT_RUNS) | {"selectedColumns": columns, "columnOrder": columns}}
    for column, run in list(comparison.columns.items())[:MAX_COLUMNS]:
        metrics = [metric_name(f"val/{run.metric}"), "train/loss"]
        charts = [{"type": "LINE", "metricKey": metric, "selectedMetricKeys": [metric]} for metric in metrics]
        in_column = f"{_CURRENT_RUNS} and tags.`{TAG}setup` = '{run.task_identity}'"
        views[f"curves-{run.task_identity}"] = _runs_view(in_column) | _charts_view(_heading(column, run), charts)
    return views


def summary_views(comparison: Comparison, search_filter: str, metrics: Sequence[str]) -> dict[str, Any]:
    """Return the view of the summary runs: a bar chart for each of these metrics, and nothing else."""
    heading = "; ".join(_heading(column, run) for column, run in comparison.columns.items())[:2000]
    charts = [{"type": "BAR", "metricKey": metric} for metric in metrics[:MAX_COLUMNS]]
    return {"charts": _runs_view(search_filter) | _charts_view(heading, charts)}


def _runs_view(search_filter: str) -> dict[str, Any]:
    order = {"orderByKey": "attributes.start_time", "orderByAsc": True}
    return {"searchFilter": search_filter, **order, "runsHiddenMode": "SHOW_ALL"}


def _charts_view(heading: str, charts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    section = {"uuid": "first", "name": heading, "display": True, "isReordered": True, "columns": 2, "cardHeight": 280}
    placed = {"metricSectionId": "first", "runsCountToCompare": RUNS_PER_PAGE, **_SHOWN}
    return {
        "compareRunSections": [section | _SHOWN],
        "compareRunCharts": [{"uuid": chart["metricKey"], **chart, **placed} for chart in charts],
        "isAccordionReordered": True,
    }


def _heading(column: str, run: Record) -> str:
    return f"{column} {arrow(run)} on {run.dataset[:60]}"


def save_views(store: Store, experiment: Any, views: Mapping[str, Any], description: str) -> None:
    """Save the views and the description. Only a description that the user has written stays as it is."""
    experiment_id = experiment.experiment_id
    tags = {_VIEW_TAG + name: json.dumps(view) for name, view in views.items()}
    if experiment.tags.get(NOTE_TAG) == experiment.tags.get(_OUR_NOTE_TAG):
        tags[NOTE_TAG] = tags[_OUR_NOTE_TAG] = description
    for key, value in tags.items():
        if experiment.tags.get(key) != value:
            store.client.set_experiment_tag(experiment_id, key, value)

    # Drop our views of columns that are gone, and the first release's charts, in which the UI took the means.
    for key in experiment.tags.keys() - tags.keys():
        if re.fullmatch(rf"{_VIEW_TAG}(charts|curves-[0-9a-f]{{16}})", key):
            store.client.delete_experiment_tag(experiment_id, key)


def escape_markdown(text: str) -> str:
    return re.sub(r"([^\w\s↑↓;,]|_)", lambda match: f"&#{ord(match[0])};", text)
