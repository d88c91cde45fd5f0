"""Reading a folder store straight from its database gives what MLflow's own client gives."""

import math
import subprocess
import sys

import pytest

import mixmatrix
from mixmatrix.matrix.store.connection import Store
from mixmatrix.matrix.store.sqlite_reader import Experiment, RunData, RunInfo


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    client = store.client
    for name in ("kept", "other", "deleted"):
        experiment_id = store.begin_matrix(name)
        for number, status in enumerate(["FINISHED", "RUNNING", "KILLED", "FAILED"]):
            tags = {"side": "left" if number % 2 else "right", "text": "é'\n"}
            run_id = client.create_run(experiment_id, 100 - number, tags, f"run {number}").info.run_id
            client.log_param(run_id, "number", number)
            for step, value in [(2, 0.5), (1, 0.25)]:
                client.log_metric(run_id, "loss", value, step=step)
            client.log_metric(run_id, "undefined", math.nan)
            client.log_metric(run_id, "infinite", math.inf)
            client.update_run(run_id, status)
        client.delete_run(run_id)
    client.delete_experiment(experiment_id)
    return store


def fields(found, kind):
    values = [getattr(found, name) for name in kind._fields]
    return repr([sorted(value.items()) if isinstance(value, dict) else value for value in values])  # NaN is not NaN


def test_the_experiments_are_mlflows(store):
    own, mlflows = store.all_experiments(), store.client.search_experiments()
    assert [fields(each, Experiment) for each in own] == [fields(each, Experiment) for each in mlflows]
    assert {each.name for each in own} == {"Default", "kept", "other"}


@pytest.mark.parametrize(
    ("wanted", "condition", "count"),
    [
        ({}, "", 3),
        ({"tags": {"side": "right"}}, "tags.side = 'right'", 2),
        ({"status": "RUNNING"}, "status = 'RUNNING'", 1),
    ],
)
def test_the_runs_are_mlflows(store, wanted, condition, count):
    ids = [store.experiment("kept").experiment_id]
    own, mlflows = store.runs(ids, **wanted), store.client.search_runs(ids, condition, order_by=["start_time ASC"])
    assert len(own) == count
    for run, other in zip(own, mlflows, strict=True):
        assert fields(run.info, RunInfo) == fields(other.info, RunInfo)
        assert fields(run.data, RunData) == fields(other.data, RunData)


def test_a_file_that_is_no_database_is_refused_by_name(tmp_path):
    (tmp_path / "mlflow.db").write_text("some notes " * 100)
    with pytest.raises(mixmatrix.UsageError, match=r"cannot be opened .*not a database"):
        Store(tmp_path).experiments()


@pytest.mark.long
def test_a_report_and_a_run_with_nothing_to_do_import_no_mlflow(tmp_path):
    def imports_mlflow(line):
        command = [sys.executable, "-X", "importtime", "-m", "mixmatrix", *line.split()]
        return " mlflow\n" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr

    run = "run --preset smoke --tasks text --mixers attention,identity"
    assert [imports_mlflow(line) for line in (run, run, "report")] == [True, False, False]
