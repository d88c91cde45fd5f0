"""A recipe that is cut short, by a setting or for a tuning trial, is the whole recipe in miniature."""

import numpy as np
import pytest
import torch
from helpers.tasks import build_task, describe, settings_of
from pytorch_lightning import LightningModule, Trainer
from torch import nn

from mixmatrix.matrix.plan.settings import task_class
from mixmatrix.registry import builtin
from mixmatrix.tasks.common.callbacks import moving_average
from mixmatrix.tasks.common.schedule import lr_factor

SCHEDULES = ["trapezoid", "cosine", "stepped_cosine", "one_cycle", "step", "constant"]
SAMPLES = 1_281_167


def rates(train, points=600):
    """At even shares of the run."""
    steps = train.total_steps(SAMPLES) - train.fit_steps
    return np.array([lr_factor(train, steps, steps * point // points) for point in range(points)])


@pytest.mark.parametrize("shorter", [{"train.epochs": epochs} for epochs in (0.5, 1, 7, 150)] + [{"train.steps": 1200}])
def test_deit_keeps_its_shape(shorter):
    whole, short = (rates(settings_of("imagenet", "paper", overrides=each).train) for each in ({}, shorter))
    assert np.abs(short - whole).mean() < 0.005 and short.max() == pytest.approx(whole.max())


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", builtin.TASKS)
def test_every_preset_keeps_its_shape_under_every_schedule(name, schedule):
    for preset in task_class(name).presets:
        train = settings_of(name, preset, overrides={"train.schedule": schedule}).train
        lengths = {"steps": None, "epochs": 300}, {"steps": None, "epochs": 1}, {"steps": 600}
        whole, *shorter = (rates(train.model_copy(update=length), 100) for length in lengths)
        assert all(np.abs(short - whole).mean() < 0.04 and short.max() > 0.85 for short in shorter), preset


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_shortest_runs_still_learn(schedule, steps):
    train = settings_of("imagenet", "paper", overrides={"train.schedule": schedule, "train.steps": steps}).train
    assert max(lr_factor(train, steps, step) for step in range(steps)) > 0.5


def test_a_long_recipe_of_ones_own_has_a_stair_for_each_epoch():
    train = settings_of("imagenet", "paper", overrides={"train.epochs": 90, "train.warmup": 5 / 90}).train
    assert len(set(rates(train, 900))) == 90


def test_epochs_change_no_rate_of_a_run_that_is_timed_in_steps():
    timed = {"train.steps": 900, "train.warmup": 0.1}
    few, many = (settings_of("imagenet", "paper", overrides=timed | {"train.epochs": n}).train for n in (60, 600))
    assert np.array_equal(rates(few), rates(many))


@pytest.mark.parametrize("steps", [20, 200])
def test_a_moving_average_for_a_long_run_keeps_up_with_a_short_one(steps):
    class Rising(LightningModule):
        """Its weight rises evenly from 0 to 1."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return -self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1 / steps)

    model, quiet = Rising(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=steps, accelerator="cpu", callbacks=[moving_average(0.9999, "cpu", ramp=1)], **quiet)
    trainer.fit(model, [0] * steps)
    assert 0.85 < model.weight.item() < 0.95  # the average has taken the weight's place


@pytest.mark.parametrize("name", ["nuscenes", "points"])
@pytest.mark.long
def test_batch_norm_settles_within_a_short_run_and_keeps_its_momentum_in_a_long_one(name):
    for steps, most_left in ((60, 0.01), (600, 0.99**600)):
        task = build_task(name, settings_of(name), describe(name).facts)
        task.trainer = Trainer(max_steps=steps, logger=False, accelerator="cpu")
        task.on_fit_start()
        slowest = min(module.momentum for module in task.modules() if hasattr(module, "running_mean"))
        assert (1 - slowest) ** steps <= most_left
    assert slowest == 0.01
