"""A cell is fitted into its memory, and a size that no machine could train is refused before it is tried."""

import copy
import random

import numpy as np
import pytest
import torch
from helpers.tasks import build_task, describe, settings_of
from torch import nn
from torch.profiler import ProfilerActivity, profile

import mixmatrix
from mixmatrix import UsageError
from mixmatrix.bench.timing import observe
from mixmatrix.matrix.cell.activations import estimate_peak, extrapolated, measure_activations
from mixmatrix.matrix.cell.recompute import recompute_mixers
from mixmatrix.matrix.runner import prepared
from mixmatrix.matrix.store.connection import Store


@pytest.mark.parametrize(
    ("task", "key", "value", "figure"),
    [
        ("text", "model.dim", 2**20, r"at least [\d,]+ weights, which need [\d,.]+ GB"),
        ("text", "model.dim", 2**40, "GB of memory"),
        ("text", "model.depth", 10**7, "over 5,000 tensors"),
        ("text", "train.batch_size", 10**9, r"a pass of 1,000,000,000 samples needs at least [\d,.]+ GB"),
        ("imagenet", "model.image_size", 2**20, "GB of memory"),
        ("coco", "train.batch_size", 10**8, "GB of memory"),
    ],
)
def test_it_is_refused_with_the_figure_and_the_setting_even_in_a_dry_run(tmp_path, task, key, value, figure):
    flags = {"preset": "smoke", "tasks": task, "set": {key: value}, "store": str(tmp_path / "runs")}
    with pytest.raises(UsageError, match=f"{task}: .*{figure}.*lower {key}={value}"), prepared(None, flags, True, True):
        pass
    assert not (tmp_path / "runs").exists()


def test_a_mixer_that_is_too_large_fails_alone(tmp_path):
    flags = {"preset": "smoke", "tasks": "recall", "mixers": "padre,mamba", "set": {"mamba.expand": 10**7}}
    cells = mixmatrix.run(store=tmp_path, debug=True, **flags)
    assert list(cells.status) == ["finished", "failed"] and "lower mamba.expand=10000000" in cells.reason[1]


def test_the_estimate_is_near_what_the_allocator_holds_after_a_forward_pass():
    settings, info = settings_of("text"), describe("text")
    model = build_task("text", settings, info.facts)
    batch = next(iter(model.Data(settings, info, 0).train_dataloader()))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        loss = model.loss(batch)
    held = sum(event.self_cpu_memory_usage for event in profiled.key_averages())
    of_two, of_three = (measure_activations(model, [part[:count].clone() for part in batch]) for count in (2, 3))
    assert loss.requires_grad and 0.8 * held < extrapolated(of_two, of_three, len(batch[0])).kept(False) < 1.1 * held


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("mixer", ["attention", "plga"])
def test_the_estimated_peak_is_near_a_steps_real_one(mixer, recomputed):
    settings, info = settings_of("text", overrides={"model.depth": 6, "model.context": 128}), describe("text")
    model = build_task("text", settings, info.facts, mixer)
    batch = torch.randint(256, (3, 8, 128))
    estimate = estimate_peak(model, measure_activations(model, batch), recomputed)
    if recomputed:
        recompute_mixers(model)
    held = 4 * sum(weight.nbytes for weight in model.parameters())  # all but the gradients
    real = held + observe(lambda: model.loss(batch).backward(), torch.device("cpu")).memory
    assert 0.9 * real < estimate < 1.4 * real


class Restless(mixmatrix.Mixer):
    """Draws from every generator, reads a buffer that it changes, and adds to the loss."""

    def __init__(self, site):
        super().__init__(site)
        self.linear = nn.Linear(site.dim, site.dim)
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x, layout):
        self.calls += 1
        y = (self.linear(x) * self.calls.clone() * (random.random() + np.random.rand() + torch.rand(()))).tanh()
        self.collector.add_loss("size", y.square().mean())
        return y.sin()


@pytest.mark.parametrize("mixer", ["restless", "plga", "pom"])
def test_recomputing_changes_no_bit_of_the_training(mixer):
    mixmatrix.register_mixer("restless")(Restless)
    settings, info = settings_of("imagenet", overrides={"model.drop_path": 0.5}), describe("imagenet")
    batch = torch.randn(4, 3, 32, 32), torch.zeros(4, dtype=torch.long)
    results = []
    for recomputed in (False, True):
        model = build_task("imagenet", settings, info.facts, mixer)
        if recomputed:
            recompute_mixers(model)
        model = copy.deepcopy(model)  # as a moving average does
        outputs = model.run_pass(batch)
        outputs["loss"].backward()
        gradients = [weight.grad for weight in model.parameters()]
        results.append([outputs, gradients, model.state_dict(), torch.rand(()), random.random()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.long
def test_a_cell_that_is_short_of_memory_is_recomputed_and_stays_the_same_cell(tmp_path, monkeypatch):
    flags = {"preset": "smoke", "tasks": "text", "mixers": "identity,plga", "set": {"model.depth": 6}, "debug": True}
    roomy = mixmatrix.run(store=tmp_path / "roomy", **flags)
    recomputed = []
    monkeypatch.setattr("mixmatrix.matrix.cell.memory._available", lambda *_: 25 * 2**20)
    monkeypatch.setattr(
        "mixmatrix.matrix.cell.model.recompute_mixers", lambda m: recomputed.append(recompute_mixers(m))
    )
    tight = mixmatrix.run(store=tmp_path / "tight", **flags)
    assert len(recomputed) == 1 and list(tight.status) == ["finished"] * 2
    assert list(tight.identity) == list(roomy.identity) and list(tight.score) == list(roomy.score)
    tags = Store(tmp_path / "tight").client.get_run(tight.run_id[1]).data.tags
    assert "recomputed in the backward pass" in tags["mixmatrix.bridges"]

    flags["set"]["train.recompute_mixers"] = False
    refused = mixmatrix.run(store=tmp_path / "refused", **flags)
    assert list(refused.status) == ["finished", "failed"] and "needs at least" in refused.reason[1]
