"""`mixmatrix bench`: what it reports and stores. No test depends on a time that it measures."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from typer.testing import CliRunner

from mixmatrix import UsageError
from mixmatrix.bench.passes import Shape, Workload, squarest_grid
from mixmatrix.bench.processes import Benchmark
from mixmatrix.bench.results import Point, Results
from mixmatrix.bench.runner import bench_layers
from mixmatrix.bench.timing import Conditions, observe, time_cases
from mixmatrix.cli.main import app
from mixmatrix.devices import autocast_type
from mixmatrix.matrix.plan.matrix_file import read_matrix
from mixmatrix.matrix.store.connection import LAST_BENCH, Store
from mixmatrix.tasks.settings import TrainSettings

GREEDY = Path(__file__).with_name("greedy_mixers.py")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("bench"))


@pytest.fixture
def bench(store):
    def invoke(line, status=0):
        result = CliRunner().invoke(app, f"bench --repeats 2 --store {store} {line}", catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    return invoke


def by_place(output):
    return {(point["label"], point["mode"], point["tokens"]): point for point in json.loads(output)["points"]}


def test_every_mode_is_measured_stored_and_drawn(bench, store, tmp_path):
    plot = tmp_path / "plot.png"
    points = by_place(bench(f"--mixers pom,sima --dim 64 --lengths 512,64 --format json --plot {plot}"))
    assert len(points) == 3 * 4 * 2
    for (label, mode, tokens), point in points.items():
        if label == "sima" and mode in ("causal", "decode"):
            assert point["status"] == "unsupported" and "reads ahead" in point["reason"]
        else:
            assert point["ms_low"] <= point["ms"] <= point["ms_high"] and point["speedup"] > 0
            assert mode == "decode" or point["memory_mb"] >= tokens * 64 * 4 / 2**20  # its output at least
    assert points["attention", "forward", 64]["marks"] == "runs PyTorch's fused attention for CPUs"
    assert points["pom", "decode", 64]["memory_mb"] == points["pom", "decode", 512]["memory_mb"]
    assert points["attention", "decode", 512]["memory_mb"] == pytest.approx(2 * 512 * 64 * 4 / 2**20, rel=0.1)

    [experiment] = store.experiments(LAST_BENCH)
    runs = {run.info.run_name: run.info.run_id for run in store.runs([experiment.experiment_id])}
    curve = {point.step: point.value for point in store.client.get_metric_history(runs["pom"], "causal/ms")}
    assert curve == {tokens: points["pom", "causal", tokens]["ms"] for tokens in (64, 512)}
    assert Image.open(store.artifact(runs["pom"], "bench.png", tmp_path)).size == Image.open(plot).size
    assert not store.experiments()  # so `report` never takes it for a matrix


@pytest.mark.long
def test_giving_out_is_a_result_and_spares_the_others(bench):
    table = bench(f"--plugin {GREEDY} --dim 16 --lengths 10,100,200 --modes forward --memory 1", status=1)
    rows = re.findall(r"^ (\w*) +(?:10|100|200) +(out of memory|failed|\d)", table, re.MULTILINE)
    found = {rows[start][0]: [row[1][0] for row in rows[start : start + 3]] for start in range(0, len(rows), 3)}
    assert all("".join(found[label]).isdigit() for label in ("attention", "pom", "padre"))
    assert [found[label][1:] for label in ("greedy", "killed", "crashes", "raises")] == [["o", "o"]] * 2 + [
        ["f", "f"]
    ] * 2
    assert "SIGSEGV" in table and "ValueError: too <b>long</b> (greedy_mixers.py" in table


def test_a_slow_mixer_is_not_tried_at_greater_lengths(bench):
    line = "--mixers pom --set pom.degree=3 --dim 16 --lengths 8,16 --modes causal-backward --patience 0 --format json"
    points = by_place(bench(line))
    assert points["pom", "causal-backward", 8]["marks"] == "is pom[degree=3]"
    assert [point["status"] for point in points.values()] == ["measured"] * 2 + ["too slow"] * 2


def test_a_tasks_whole_model_over_its_context(bench):
    points = by_place(bench("--task text --preset smoke --mixers pom --sweep model.context=32,16 --format json"))
    assert [place[1:] for place in points if place[0] == "pom"] == [
        (m, n) for m in ("forward", "backward") for n in (16, 32)
    ]
    memory = {place[1:]: point["memory_mb"] for place, point in points.items() if place[0] == "pom"}
    assert memory["forward", 16] < memory["forward", 32] < memory["backward", 32]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lengths 1,024", "whole numbers"),
        ("--lengths 4k", "whole numbers"),
        ("--modes casual", "did you mean 'causal'"),
        ("--mixers pmo", "did you mean 'pom'"),
        ("--dim 100 --heads 3", "must divide"),
        ("--set train.lr=1", "need --task"),
        ("--preset paper", "need --task"),
        ("--set pom.degree=0 --lengths 4", "at least 1"),
        ("--task text --lengths 64", "--sweep model.context"),
        ("--task text --modes decode", "unknown mode of a task"),
        ("--precision 8", "precision should be"),
        ("--plot absent/plot.png", "can be written"),
    ],
)
def test_bad_usage(bench, line, message):
    with pytest.raises(UsageError, match=message):
        bench(line)


def test_peak_memory_counts_what_is_alive_at_once():
    def run():
        first = torch.ones(1000)
        torch.ones(500), first
        torch.ones(200)

    assert observe(run, torch.device("cpu")).memory == 4 * 1500


class Spy(NamedTuple):
    """A case that notes which attention kernels it may use, or that raises what a faulty CUDA kernel does."""

    label: str
    tokens = 8

    def workload(self, mode, train):
        if self.label == "faulty":
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        allowed = f"flash {torch.backends.cuda.flash_sdp_enabled()}, cudnn {torch.backends.cuda.cudnn_sdp_enabled()}"
        x = torch.randn(1, 1, 8, 8)
        return Workload(lambda: lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), 8, (allowed,))


def test_cudnn_cannot_take_flash_attentions_place_and_an_unfused_baseline_is_named(monkeypatch):
    monkeypatch.setattr("mixmatrix.bench.timing._limit_memory", lambda *_: None)
    events = []
    time_cases([Spy("spy")], "forward", Conditions(TrainSettings(device="cpu"), 1), events.append)
    assert events[-1].point.marks == ("flash True, cudnn False", "runs unfused attention, with its N x N matrix")
    with pytest.raises(torch.AcceleratorError):  # which ends the process, so that the next case gets a sound one
        time_cases([Spy("faulty"), Spy("spy")], "forward", Conditions(TrainSettings(device="cpu"), 1), events.append)


@pytest.mark.parametrize(("given", "dtype"), [({}, torch.bfloat16), ({"precision": "32"}, None)])
def test_a_gpu_is_timed_in_bfloat16_unless_told_otherwise(monkeypatch, given, dtype):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("mixmatrix.devices._lacks_bfloat16", lambda: False)
    monkeypatch.setattr("mixmatrix.bench.runner.start_server", lambda *_: None)
    monkeypatch.setattr(Benchmark, "run", lambda self, *_: autocast_type(self.conditions.train))
    assert bench_layers(read_matrix(None, {}), [8], [], Shape(), given, {}) == dtype


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ([4, 40, 400], (400, "at about 400")),  # N / 25 against N^2 / 10,000
        ([0.5, 50, 400], (100, "already at 100")),
        ([0.5, 200, 5000], (3200, "at about 3,200")),
        ([0.5, 50, 20_000], (None, "not at 10,000")),
        ([0.5, 50, 9999], (None, "not at 10,000")),
        ([0.5, 50, "out of memory"], (None, "not at 10,000")),
        (["unsupported"] * 3, (None, "")),
    ],
)
def test_the_crossover_of_known_curves(ours, expected):
    def line(label, values):
        fields = [{"status": v} if isinstance(v, str) else {"times": (0.9 * v, v, 1.1 * v)} for v in values]
        return [Point(label=label, mode="forward", tokens=100 * 10**i, **each) for i, each in enumerate(fields)]

    results = Results(line("attention", [1, 100, 10_000]) + line("ours", ours), "attention", "", "")
    assert results.crossover("forward", "ours") == expected


def test_a_sweep_that_keeps_the_length_has_no_crossover():
    times = {("attention", "k=1"): 1, ("attention", "k=2"): 4, ("ours", "k=1"): 2, ("ours", "k=2"): 2}
    points = [Point(label=name, mode="forward", tokens=8, variant=k, times=(ms,)) for (name, k), ms in times.items()]
    results = Results(points, "attention", "", "")
    assert results.crossover("forward", "ours") == (None, "") and "same number of tokens" in results.notes()[0]


def test_grids_are_as_square_as_they_can_be():
    assert [squarest_grid(4096, 2), squarest_grid(4096, 3), squarest_grid(200, 2), squarest_grid(13, 2)] == [
        (64, 64),
        (16, 16, 16),
        (10, 20),
        (1, 13),
    ]
