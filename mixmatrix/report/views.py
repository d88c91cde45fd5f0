"""Saved views that open the MLflow UI on the comparison.

Their format is private to MLflow, which is why its version is pinned and a test opens them in a browser.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from mixmatrix.matrix.records import CURRENT, Record, read_records
from mixmatrix.matrix.store import Store
from mixmatrix.report.table import direction, labels_of, tasks_of

VIEWS = ("table", "charts")
_DESCRIPTION = "mlflow.note.content"
_OUR_DESCRIPTION = "mixmatrix.description"
PAGE = 100  # runs that the UI loads at once


def current_records(store: Store, experiment: Any) -> list[Record]:
    return [record for record in read_records(store, experiment.experiment_id) if record.current]


def publish_views(store: Store, experiment: Any) -> None:
    records = current_records(store, experiment)
    tags = {f"mlflow.sharedViewState.{name}": json.dumps(view) for name, view in _views(records).items()}
    if experiment.tags.get(_DESCRIPTION) == experiment.tags.get(_OUR_DESCRIPTION):  # unless the user has written one
        tags[_DESCRIPTION] = tags[_OUR_DESCRIPTION] = _description(records)
    for key, value in tags.items():
        store.client.set_experiment_tag(experiment.experiment_id, key, value)


def link(server: str, experiment: Any, view: str) -> str:
    page = f"{server.rstrip('/')}/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"
    return f"{page}&viewStateShareKey={view}" + ("&compareRunsMode=CHART" if view == "charts" else "")


def _views(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    tasks = tasks_of(records)
    metrics = {task: f"{task}/{record.metric}" for task, record in tasks.items()}
    columns = [f"metrics.`{metric}`" for metric in metrics.values()]
    table = {
        "searchFilter": f"tags.`{CURRENT}` = 'true'",
        "orderByKey": "attributes.start_time",
        "orderByAsc": True,
        "runsHiddenMode": "SHOW_ALL",
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "param", "groupByData": "label"}]},
        "groupsExpanded": {f"param.label.{label}": False for label in labels_of(records)[:PAGE]},
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": {column: 8 * len(column) - 50 for column in columns},
    }
    shown = {"deleted": False, "isGenerated": False}
    section = {
        "uuid": "scores",
        "name": _subjects(records),
        "display": True,
        "isReordered": True,
        "columns": 2,
        "cardHeight": 280,
    }
    charts = [
        {
            "uuid": task,
            "type": "BAR",
            "metricKey": metrics[task],
            "metricSectionId": "scores",
            "runsCountToCompare": PAGE,
        }
        for task in tasks
    ]
    chart_view = {
        "compareRunSections": [section | shown],
        "compareRunCharts": [chart | shown for chart in charts],
        "isAccordionReordered": True,
        # Hides the charts that the UI adds by itself, which would average a loss or a cost over unlike tasks.
        "chartsSearchFilter": f"^({'|'.join(tasks)})/",
    }
    return {"table": table, "charts": table | chart_view}


def _subjects(records: Sequence[Record]) -> str:
    tasks = tasks_of(records).items()
    return "; ".join(f"{task} {direction(record)} on {record.dataset[:60]}" for task, record in tasks)


def _description(records: Sequence[Record]) -> str:
    """In Markdown. The UI shows only the first line, so warnings come first."""
    text = _as_text(_subjects(records))
    if marked := dict.fromkeys(f"{r.task}/{r.label}: {'; '.join(r.marks)}" for r in records if r.marks):
        names = ", ".join(dict.fromkeys(record.label for record in records if record.marks))
        text = f"**Marked: {_as_text(names)}.** {text}\n\n" + "\n".join(f"- {_as_text(line)}" for line in marked)
    if any(record.sample_data for record in records):
        text = f"**Sample data is a trial, and no evidence about a benchmark.** {text}"
    if len(records) > PAGE:
        text = f"**Press Load more until all {len(records)} runs are listed: means cover only those.** {text}"
    return text[:4000]


def _as_text(text: str) -> str:
    return re.sub(r"([^\w\s↑↓;]|_)", lambda mark: f"&#{ord(mark[0])};", text)
