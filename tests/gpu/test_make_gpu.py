"""`make gpu`, on whatever this machine has. No test depends on a time that it measures."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, long_except
from helpers.gpus import Misbehaves
from helpers.tasks import describe, settings_of
from pytorch_lightning import LightningModule
from torch.utils.data._utils.pin_memory import pin_memory

from mixmatrix import register_mixer
from mixmatrix.gpu import checks, mixers
from mixmatrix.gpu.checks import Check, run_checks
from mixmatrix.gpu.made_up import build_task, made_up
from mixmatrix.matrix.plan.settings import task_class
from mixmatrix.matrix.processes import start_server
from mixmatrix.mixers.fast.tuned import runs_eagerly
from mixmatrix.mixers.pom import PoM
from mixmatrix.registry import builtin

# Only torch, Triton, typer and rich can be imported, with what they require. No connection can be made.
LIGHT_MACHINE = """
import importlib.metadata, re, socket, sys

def with_requirements(name, found):
    if name not in found:
        found.add(name)
        for requirement in importlib.metadata.requires(name) or ():
            if "extra ==" not in requirement:
                try:
                    with_requirements(re.match(r"[\\w.-]+", requirement)[0].lower().replace("_", "-"), found)
                except importlib.metadata.PackageNotFoundError:
                    pass
    return found

allowed = {"mixmatrix", *ALSO}
for name in ("torch", "triton", "typer", "rich"):
    with_requirements(name, allowed)
for module, owners in importlib.metadata.packages_distributions().items():
    if not allowed & {owner.lower().replace("_", "-") for owner in owners} and module not in sys.stdlib_module_names:
        sys.modules.setdefault(module, None)

def refuse_the_network(event, arguments):
    if event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
        raise OSError("no network")

sys.addaudithook(refuse_the_network)
"""


def make_gpu(folder, flags, site=""):
    (folder / "sitecustomize.py").write_text(site)
    command = ["make", "-C", ROOT, "gpu", f"PYTHON={sys.executable}", "BIN=none", f"FLAGS=--folder {folder} {flags}"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True)
    assert (folder / "report.md").exists(), done.stderr
    report = (folder / "report.md").read_text()
    return done.returncode, report, dict(re.findall(r"^\| (.+?) \| (ok|FAILED|not run) \|", report, re.MULTILINE))


@pytest.mark.long
def test_mixers_and_the_benchmark_need_only_four_libraries_and_the_rest_says_what_it_lacks(tmp_path):
    """Triton's interpreter, which stands in for a GPU, needs NumPy besides."""
    site = f"ALSO = {[] if torch.cuda.is_available() else ['numpy']}\n{LIGHT_MACHINE}"
    status, report, results = make_gpu(tmp_path, "--mixers pom,gla --tasks recall", site)
    assert status == 0 and "0 failed" in report, report
    assert {name for name, result in results.items() if result != "ok"} == {"recall/pom", "recall/gla", "gla"}
    assert len([name for name in results if name.endswith(": pom[triton=true]")]) >= 3
    assert "it lacks the library pytorch_lightning" in report and "it lacks the library fla" in report
    assert ("No CUDA GPU was used" in report) != torch.cuda.is_available()


@pytest.mark.long
def test_every_mixer_is_compared_with_nothing_but_torch(tmp_path):
    status, report, results = make_gpu(tmp_path, "--parts mixers", f"ALSO = []\n{LIGHT_MACHINE}")
    assert status == 0 and list(results.items())[1:] == [(name, "ok") for name in builtin.MIXERS], report


@pytest.mark.long
def test_every_task_trains(tmp_path):
    status, report, results = make_gpu(tmp_path, "--parts paper --mixers pom")
    assert status == 0 and list(results.items())[1:] == [(f"{name}/pom", "ok") for name in builtin.TASKS], report


@pytest.mark.long
def test_it_goes_on_past_an_error_a_crash_and_a_hang_until_its_time_is_up(tmp_path, monkeypatch):
    start_server([])  # with the usual imports, since later tests share the server
    sound = Check("identity", "mixers.check_mixer", (False,))
    assert next(run_checks([sound], time.monotonic() + 300, tmp_path / "log")).status == "ok"  # the server is up now
    monkeypatch.setattr(checks, "CHECK_SECONDS", 15)
    faulty = [Check("identity", "mixers.check_mixer", (Misbehaves(how),)) for how in ("raises", "crashes", "hangs")]
    found = list(run_checks([*faulty, sound], time.monotonic() + 300, tmp_path / "log"))
    assert [finding.status for finding in found] == ["FAILED"] * 3 + ["ok"]
    assert all(words in each.remark for words, each in zip(["illegal", "SIGKILL", "not ended"], found, strict=False))

    late = list(run_checks([faulty[2], sound], time.monotonic() + 1, tmp_path / "log"))
    assert [finding.status for finding in late] == ["not run"] * 2


@pytest.mark.parametrize("fault", ["output", "gradient", "nan"])
def test_a_mixer_whose_fast_form_is_wrong_fails(fault):
    @register_mixer("wrong")
    class Wrong(PoM):
        def forward(self, x, layout):
            y = super().forward(x, layout)
            if not runs_eagerly():
                return y
            return {"output": 1.001 * y, "gradient": 1.001 * y - 0.001 * y.detach(), "nan": y * torch.nan}[fault]

    finding = mixers.check_mixer("wrong", has_fla_kernel=False)
    assert finding.status == "FAILED" and "on a grid in float32 the gap is" in finding.remark


def test_a_kernel_that_does_not_run_fails():
    finding = mixers.check_kernel("none", "identity", {}, "torch")
    assert (finding.status, finding.remark) == ("FAILED", "no kernel ran")


@pytest.mark.parametrize("name", long_except(builtin.TASKS, "recall"))
def test_real_batches_survive_the_way_to_a_gpu_and_made_up_ones_are_like_them(name, monkeypatch):
    """On a CPU, no batch is pinned or moved."""
    settings = settings_of(name)
    data = task_class(name).Data(settings, describe(name), 0)
    task = build_task(name, "smoke", "identity", {})
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
    real = next(iter(data.train_dataloader()))
    for batch in (pin_memory(real), pin_memory(next(iter(data.scored_dataloader()))), data.preview_batch()):
        LightningModule.transfer_batch_to_device(task, batch, torch.device("meta"), 0)

    for theirs, ours in zip(real, made_up(name, settings, 2)[1], strict=True):
        if isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor):
            assert theirs.ndim == ours.ndim
