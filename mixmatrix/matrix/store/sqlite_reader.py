"""Read a folder store's experiments and runs straight from its database.

Importing MLflow takes several times as long as a report does, so a command that only reads does without it. The
objects here have the same attributes as MLflow's own, as far as mixmatrix uses them.
"""

import json
import math
import sqlite3
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Experiment(NamedTuple):
    experiment_id: str
    name: str
    artifact_location: str
    tags: dict[str, str]


class RunInfo(NamedTuple):
    run_id: str
    experiment_id: str
    run_name: str
    status: str
    start_time: int
    end_time: int | None


class RunData(NamedTuple):
    params: dict[str, str]
    metrics: dict[str, float]  # the latest value of each
    tags: dict[str, str]


class Run(NamedTuple):
    info: RunInfo
    data: RunData


_IN_LIST = "IN (SELECT value FROM json_each(?))"  # takes a list of any length, as JSON


def read_experiments(database: sqlite3.Connection) -> list[Experiment]:
    """Return the experiments that have not been deleted, newest first."""
    rows = database.execute(
        "SELECT experiment_id, name, artifact_location FROM experiments WHERE lifecycle_stage = 'active' "
        "ORDER BY creation_time DESC, experiment_id"
    )
    experiments = {number: Experiment(str(number), name, location, {}) for number, name, location in rows}
    for number, key, value in database.execute("SELECT experiment_id, key, value FROM experiment_tags"):
        if number in experiments:
            experiments[number].tags[key] = value
    return list(experiments.values())


def read_runs(
    database: sqlite3.Connection, experiment_ids: Sequence[str], tags: Mapping[str, str], status: str | None
) -> list[Run]:
    """Return the experiments' runs that have these tags and this status and have not been deleted, oldest first."""
    query = (
        "SELECT run_uuid, CAST(experiment_id AS TEXT), name, status, start_time, end_time FROM runs "
        f"WHERE lifecycle_stage = 'active' AND experiment_id {_IN_LIST} AND status = coalesce(?, status)"
    )
    arguments = [json.dumps([int(number) for number in experiment_ids]), status]
    for key, value in tags.items():
        query += " AND run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value = ?)"
        arguments += [key, value]
    rows = database.execute(f"{query} ORDER BY start_time, run_uuid", arguments)
    runs = {row[0]: Run(RunInfo(*row), RunData({}, {}, {})) for row in rows}

    def rows_of_the_runs(selection: str) -> sqlite3.Cursor:
        return database.execute(f"SELECT run_uuid, {selection} WHERE run_uuid {_IN_LIST}", [json.dumps(list(runs))])

    for run_id, key, value in rows_of_the_runs("key, value FROM params"):
        runs[run_id].data.params[key] = value
    for run_id, key, value in rows_of_the_runs("key, value FROM tags"):
        runs[run_id].data.tags[key] = value
    for run_id, key, value, is_nan in rows_of_the_runs("key, value, is_nan FROM latest_metrics"):
        runs[run_id].data.metrics[key] = math.nan if is_nan else value
    return list(runs.values())


def read_histories(database: sqlite3.Connection, run_ids: Sequence[str], metric: str) -> dict[str, dict[int, float]]:
    """Return each run's values of a metric, by step. MLflow's client would make one query for each run."""
    query = f"SELECT run_uuid, step, value FROM metrics WHERE key = ? AND NOT is_nan AND run_uuid {_IN_LIST}"
    histories: dict[str, dict[int, float]] = {run_id: {} for run_id in run_ids}
    for run_id, step, value in database.execute(f"{query} ORDER BY timestamp", [metric, json.dumps(run_ids)]):
        histories[run_id][step] = value
    return histories
