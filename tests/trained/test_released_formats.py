"""A store that the first release wrote, with that release's own code, opens in this one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mixmatrix
from mixmatrix.cli.main import app
from mixmatrix.matrix.store import Store
from mixmatrix.registry.builtin import CORE_TASKS

FORMAT_1 = "743623a"
MATRIX = "preset: smoke\nmixers: [{label: hybrid, pattern: [attention, plga, pom]}]\nset: {model.depth: 3}\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "archive", "--output", folder / "code.tar", FORMAT_1, "mixmatrix"]
    if subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True).returncode:
        pytest.skip(f"needs a clone that has the commit {FORMAT_1}")
    shutil.unpack_archive(folder / "code.tar", folder)
    (folder / "matrix.yaml").write_text(MATRIX)
    command = [sys.executable, "-m", "mixmatrix", "run", "matrix.yaml", "--debug"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    return folder


def printed(folder, line):
    arguments = [*line.split(), "--format", "json", "--store", str(folder / "mixmatrix-runs")]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


@pytest.mark.long
def test_its_runs_report_and_score_what_they_did_and_are_not_pooled_with_new_ones(folder):
    old = printed(folder, "report")["cells"]
    assert len(old) == len(CORE_TASKS)
    for cell in old:
        again = printed(folder, f"eval {cell['run_id']}")
        logged = Store(folder / "mixmatrix-runs").client.get_run(cell["run_id"]).data.metrics
        assert again["scores"] == pytest.approx(
            {key: logged[f"{cell['split']}/{key}"] for key in again["scores"]}, 1e-4
        )

    # Even on the same data, with the same settings and the same seed.
    same = {"tasks": "text", "set": {"data.sample_version": 1}, "store": folder / "mixmatrix-runs"}
    new = mixmatrix.run(folder / "matrix.yaml", seeds=2, debug=True, **same)
    assert not set(new.identity) & {cell["identity"] for cell in old}
    summary = printed(folder, "report")["summary"]
    assert [row["seeds"] for row in summary if row["task"].startswith("text")] == [2]
