"""Saved views that open the MLflow UI on the comparison.

Their format is private to MLflow, which is why its version is pinned and a test opens them in a browser.
"""

import json
from collections.abc import Sequence
from typing import Any

from mixmatrix.matrix.records import CURRENT, Record, read_records
from mixmatrix.matrix.store import Store
from mixmatrix.report.table import data_line, labels_of, tasks_of

VIEWS = ("table", "charts")
_DESCRIPTION = "mlflow.note.content"
_OUR_DESCRIPTION = "mixmatrix.description"
_MOST_ROWS = 100  # that are collapsed; a tag holds 20,000 characters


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
    metrics = {task: f"{task}/{record.metric}" for task, record in tasks_of(records).items()}
    common = {
        "searchFilter": f"tags.`{CURRENT}` = 'true'",
        "runsHiddenMode": "SHOW_ALL",
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "param", "groupByData": "label"}]},
        "groupsExpanded": {f"param.label.{label}": False for label in labels_of(records)[:_MOST_ROWS]},
    }
    table = common | {"selectedColumns": [f"metrics.`{metric}`" for metric in metrics.values()]}
    section = {"uuid": "scores", "name": "Scores", "display": True, "isReordered": True}
    charts = [
        {
            "uuid": task,
            "type": "BAR",
            "metricKey": metrics[task],
            "displayName": _chart_title(record),
            "metricSectionId": "scores",
            "runsCountToCompare": _MOST_ROWS,
        }
        for task, record in tasks_of(records).items()
    ]
    made_by_hand = {"deleted": False, "isGenerated": False}
    return {
        "table": table,
        "charts": table
        | {"compareRunSections": [section | made_by_hand], "compareRunCharts": [c | made_by_hand for c in charts]},
    }


def _chart_title(record: Record) -> str:
    return f"{record.task}: {record.metric} {'↑' if record.higher_is_better else '↓'} on {record.dataset}"


def _description(records: Sequence[Record]) -> str:
    lines = [f"{data_line(record)}." for record in tasks_of(records).values()]
    return " ".join(lines)[:4000]
