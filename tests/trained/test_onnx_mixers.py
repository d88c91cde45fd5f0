"""Every built-in mixer in ONNX Runtime, at other lengths and batch sizes than those that were traced."""

import json

import onnxruntime
import pytest
import torch
from helpers import long_except
from helpers.commands import invoke
from torch.testing import assert_close

from mixmatrix import Unsupported, UsageError, create_mixer
from mixmatrix.registry import builtin
from mixmatrix.trained.onnx_files import write_graph

SHORT_REACH = {"bigbird": {"block_size": 8}, "window": {"window": 16}}


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", long_except(list(builtin.MIXERS), "rwkv", "diffussm"))
@torch.no_grad()
def test_a_mixer_runs_at_any_length(name, causal, tmp_path):
    torch.manual_seed(0)
    site = {"heads": 2, "max_len": 300, "depth": 2, "layer": 1, **SHORT_REACH.get(name, {})}
    try:
        mixer = create_mixer(name, 16, causal=causal, adapt=True, **site)
    except Unsupported:
        assert name in ("enhanced", "focused", "sima", "vim")  # these read ahead
        return
    for weight in mixer.parameters():  # some mixers start silent
        weight.add_(torch.randn_like(weight), alpha=0.05)
    model = torch.nn.Sequential(mixer, torch.nn.Linear(16, 16)).eval()

    write_graph(model, (torch.randn(2, 150, 16),), {"x": {0: "batch", 1: "tokens"}}, ["y"], tmp_path / "m.onnx", {})
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for batch, tokens in [(1, 1), (3, 37), (1, 128), (1, 290)]:
        x = torch.randn(batch, tokens, 16)
        expected = model(x)
        [y] = session.run(None, {"x": x.numpy()})
        assert_close(torch.from_numpy(y), expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


@pytest.mark.long
def test_bench_times_the_exported_layers(write):
    found = json.loads(invoke("bench --onnx --mixers padre,identity --lengths 16 --dim 16 --format json").stdout)
    assert "in ONNX Runtime" in found["subject"] and len(found["points"]) == 6
    assert all(point["status"] == "measured" and point["memory_mb"] is None for point in found["points"])
    with pytest.raises(UsageError, match="mode of --onnx"):
        invoke("bench --onnx --modes decode")
