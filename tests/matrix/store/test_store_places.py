"""A folder store that is moved, copied, read-only or migrated, and a store that refuses one thing."""

import contextlib
import http.client
import http.server
import json
import shutil
import sqlite3
import subprocess
import sys
import threading

import pytest
from helpers.processes import free_port, mlflow_server, read_only, settled_scores
from helpers.reports import runs, stored

import mixmatrix
from mixmatrix import UsageError
from mixmatrix.cli.report import report_command
from mixmatrix.matrix.store.connection import Store
from mixmatrix.tasks.recall.task import Recall


def run(store, **flags):
    return mixmatrix.run(
        **{"preset": "smoke", "tasks": "recall", "mixers": "identity", "debug": True} | flags, store=store
    )


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("original") / "runs")
    return folder


@pytest.fixture
def copied(original, tmp_path):
    return shutil.copytree(original, tmp_path / "é and a space")


def test_a_copy_and_a_moved_store_keep_their_files_with_them(original, copied, tmp_path):
    before = files_in(original)
    run(copied, seeds=2)
    moved = copied.rename(tmp_path / "moved")
    run(moved, seeds=3)
    assert files_in(original) == before and not copied.exists()
    assert len(settled_scores(moved)) == len(list(moved.glob("artifacts/*/artifacts/checkpoint.pt"))) == 3


def test_an_experiment_that_the_user_gave_a_place_keeps_it(tmp_path):
    Store(tmp_path / "runs").client.create_experiment("smoke", (place := tmp_path / "big/artifacts").as_uri())
    run(tmp_path / "runs")
    run(tmp_path / "runs", seeds=2)
    assert len(list(place.glob("*/artifacts/checkpoint.pt"))) == 2


def test_a_store_on_a_read_only_disk_is_reported_and_refuses_a_run(copied):
    before, command = files_in(copied), [*read_only(copied), sys.executable, "-m", "mixmatrix"]
    page = subprocess.run([*command, "report", "--store", copied, "--format", "html"], capture_output=True, text=True)
    assert "data:image/jpeg" in page.stdout, page.stderr
    refused = subprocess.run([*command, "run", "--store", copied], capture_output=True, text=True)
    assert refused.returncode == 2 and "is read-only" in refused.stderr
    assert files_in(copied) == before


def test_a_store_that_a_later_mlflow_has_migrated_opens_after_a_backup(copied):
    with contextlib.closing(sqlite3.connect(copied / "mlflow.db")) as database, database:
        database.execute("CREATE TABLE of_a_later_release (name TEXT NOT NULL)")
        database.execute("UPDATE alembic_version SET version_num = 'f00000000000'")
    assert list(run(copied, seeds=2).status) == ["finished"] * 2
    assert len(settled_scores(shutil.copy(copied / "mlflow.db.schema-f00000000000", copied / "backup.db"))) == 1


def test_a_store_of_an_earlier_mlflow_is_migrated_after_a_backup(tmp_path):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    stored(tmp_path / "new", runs("mine", [1, 2]))
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    command.downgrade(_get_alembic_config(f"sqlite:///{old}/mlflow.db"), "-1")
    assert len(Store(old).runs(Store(old).matrix_ids())) == 2  # reading needs no migration
    assert len(Store(old).client.search_runs(Store(old).matrix_ids())) == 2
    assert len(list(old.glob("mlflow.db.schema-*"))) == 1


def test_a_place_for_files_that_cannot_be_used_is_found_before_training(tmp_path, monkeypatch):
    for library in ("boto3", "botocore"):  # as if they were not installed, so that nothing is sent anywhere
        monkeypatch.setitem(sys.modules, library, None)
    store = Store(tmp_path)
    store.client.create_experiment("smoke", "s3://bucket/runs")
    with pytest.raises(UsageError, match=r"keeps its files in s3://bucket/runs.*boto"):
        run(tmp_path)
    assert not store.runs([store.client.get_experiment_by_name("smoke").experiment_id])


def test_a_run_that_is_deleted_while_it_trains_holds_up_only_its_own_cell(copied, monkeypatch):
    store, trained = Store(copied), []

    def delete_the_first_run(self):
        trained.append(self)
        if len(trained) == 1:
            store.client.delete_run(store.runs(store.matrix_ids(), status="RUNNING")[0].info.run_id)

    monkeypatch.setattr(Recall, "on_train_start", delete_the_first_run)
    cells = run(copied, seeds=3)
    assert list(cells.status) == ["finished", "interrupted", "finished"] and "nothing is lost" in cells.reason[1]
    assert list(run(copied, seeds=3).status) == ["finished"] * 3 and len(trained) == 2
    assert len(settled_scores(copied)) == 3


def test_ctrl_c_leaves_a_cell_interrupted_and_able_to_go_on(copied, monkeypatch, capsys):
    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(Recall, "on_train_end", interrupt)
        run(copied, seeds=2)

    capsys.readouterr()
    report_command([str(copied)], None, "json", None)
    cell = json.loads(capsys.readouterr().out)["cells"][1]
    assert cell["status"] == "interrupted" and "the same command goes on" in cell["reason"]
    assert run(copied, seeds=2).run_id[1] == cell["run_id"]


@contextlib.contextmanager
def proxy(port, refuses):
    """Before the server on that port. It answers 413 to a request that `refuses` picks by its path and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Transfer-Encoding"]:  # an empty file comes as one empty chunk
                self.rfile.read(len(b"0\r\n\r\n"))
                del self.headers["Transfer-Encoding"]
            status, answer = 413, b"<html>Request Entity Too Large</html>"
            if not refuses(self.path, body):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    response = server.getresponse()
                    status, answer = response.status, response.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
def test_a_proxy_that_refuses_large_requests_holds_up_only_their_cells(tmp_path):
    limited = [True]

    def refuses(path, body):
        is_poms_checkpoint = path.endswith("checkpoint.pt") and b"pom" in body
        return limited and (is_poms_checkpoint or b"options.padre" in body)

    with mlflow_server(f"sqlite:///{tmp_path}/server.db", tmp_path, port := free_port()), proxy(port, refuses) as uri:
        cells = run(uri, mixers="pom,padre,identity")
        assert list(cells.status) == ["interrupted", "interrupted", "finished"]
        assert all("413" in reason for reason in cells.reason[:2])
        limited.clear()
        assert list(run(uri, mixers="pom,padre,identity").run_id) == list(cells.run_id)
        assert len(settled_scores(uri)) == 3
