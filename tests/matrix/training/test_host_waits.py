"""A training step on a GPU does not make the host wait, and a divergence is caught all the same."""

import contextlib
import copy

import pytest
import torch
from helpers import long_except
from helpers.host_waits import HostWaits
from helpers.tasks import build_task, describe, settings_of
from pytorch_lightning import Callback, Trainer

import mixmatrix
from mixmatrix.matrix.training.ddp import Ranks
from mixmatrix.matrix.training.layers import LayerStatistics
from mixmatrix.matrix.training.monitor import Diverged, Monitor
from mixmatrix.registry.slots import slots_of
from mixmatrix.tasks.base import Task
from mixmatrix.tasks.common.transfers import fetched_later, sent

STEPS = 1000  # of which only the first few are taken, so that none of them is logged
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Task, "runs_ahead", True)


def prepared(name, overrides):
    overrides = {"train.steps": STEPS, "train.batch_size": 4} | overrides
    settings, info = settings_of(name, overrides=overrides), describe(name, overrides=overrides)
    task = build_task(name, settings, info.facts)
    return task, task.Data(settings, info, 0)


def fit(task, data, steps, *callbacks, **options):
    train, events = task.settings.train, []
    monitor = Monitor(0, STEPS, Ranks(train), events.append)
    options = {"limit_val_batches": 0, "num_sanity_val_steps": 0, **QUIET, **options}
    Trainer(
        accelerator="cpu",
        max_steps=steps,
        accumulate_grad_batches=train.passes,
        gradient_clip_val=train.clip,
        callbacks=[monitor, LayerStatistics(monitor), *callbacks],
        **options,
    ).fit(task, datamodule=data)
    return events


class CountsTheThirdStep(Callback):
    """The second step is watched too, since the third reads what it has left."""

    def __init__(self):
        self.waits, self.stack = HostWaits(), contextlib.ExitStack()

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        passes = task.settings.train.passes
        if batch_idx + 1 == passes:
            self.waits.mark(list(task.parameters()), list(task.buffers()))
            for callback in trainer.callbacks:
                if hasattr(callback, "_average_model"):
                    self.waits.mark(callback._average_model.state_dict())
            task.transfer_batch_to_device = self.transfer
            self.stack.enter_context(self.waits.watching())
        if batch_idx + 1 == 2 * passes:
            self.waits.places.clear()

    def transfer(self, batch, *_):
        batch = copy.deepcopy(batch)
        self.waits.mark(batch)
        return batch

    def teardown(self, *_, **__):
        self.stack.close()

    on_exception = on_train_end = teardown


CUT = {"train.micro_batch": 2}
PRESENT_DAY = {"model.local_mixing": True, "model.rotary": True, "model.qk_norm": True, "train.optimizer": "muon"}
# Each task with its settings, and the waits in one pass that docs/gpu.md gives for it.
CASES = {
    "text": ("text", PRESENT_DAY | CUT, 0),
    "recall": ("recall", CUT, 0),
    "imagenet": ("imagenet", PRESENT_DAY | CUT | {"augment.mixup": 0.8, "model.drop_path": 0.1}, 0),
    "earth": ("earth", PRESENT_DAY | CUT, 0),
    "imagegen": ("imagegen", CUT | {"train.ema": 0.9, "train.objective": "diffusion"}, 0),
    "videogen": ("videogen", PRESENT_DAY | CUT, 0),
    "handwriting": ("handwriting", PRESENT_DAY | {"augment.mask": 0.4, "train.ema": 0.9}, 2),
    "handwriting with SAM": ("handwriting", {"train.sam": 0.05, "model.padding": "white"}, 2),
    "coco": ("coco", PRESENT_DAY | CUT, 1),
    "nuscenes with pillars": ("nuscenes", PRESENT_DAY | {"model.head": "pillars"}, 4),
    "nuscenes with queries": ("nuscenes", {}, 6),
    "points": ("points", PRESENT_DAY, 12),
}


@pytest.mark.parametrize("case", long_except(CASES, "text", "coco"))
def test_a_step_waits_only_where_a_shape_or_a_matching_needs_the_data(case):
    name, overrides, waits_in_a_pass = CASES[case]
    task, data = prepared(name, overrides)
    counter = CountsTheThirdStep()
    fit(task, data, 3, counter)
    places = counter.waits.places
    assert places.total() == waits_in_a_pass * task.settings.train.passes, "\n".join(map(str, places.items()))


@pytest.mark.parametrize(
    ("act", "waits"),
    [
        (lambda x: bool(x.sum() > 0), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu().tolist(), 1),
        (lambda x: torch.tensor([1, 2], device=x.device), 1),
        (lambda x: torch.arange(3, device=x.device).unique(), 1),
        (lambda x: torch.ones(3).sum().item(), 0),
        (lambda x: x[sent(torch.tensor([0, 1]), x.device)], 0),
        (lambda x: fetched_later(x)().tolist(), 0),
    ],
)
def test_the_counter_knows_a_wait(act, waits):
    counter, x = HostWaits(), torch.ones(3)
    counter.mark(x)
    with counter.watching():
        act(x)
    assert counter.places.total() == waits


class Spoils(Callback):
    """Makes the second mixer's output or gradient NaN in the third step, and notes the weights that this step had."""

    def __init__(self, what):
        self.what, self.batch = what, None

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        if batch_idx == 2 * task.settings.train.passes:
            self.weights = copy.deepcopy(dict(task.named_parameters()))
            layer = list(slots_of(task).values())[1].mixer.value
            layer.register_forward_pre_hook(self.note_input)
            layer.register_forward_hook(self.spoil, prepend=True)

    def note_input(self, layer, args):
        self.batch = args[0].detach() if self.batch is None else self.batch

    def spoil(self, layer, args, y):
        """Only the same tokens under the same weights go wrong again, so the step has to be replayed exactly."""
        if not torch.allclose(args[0], self.batch, atol=1e-6):
            return y
        return y * torch.nan if self.what == "loss" else y + (0 * y).sqrt()


class Saves(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, task, *_):
        trainer.save_checkpoint(self.path, weights_only=False)


@pytest.mark.parametrize("overrides", [{}, CUT | {"train.optimizer": "muon"}])
@pytest.mark.parametrize("what", ["loss", "gradient"])
@pytest.mark.parametrize("then", ["a step", "a checkpoint", "a validation"])
def test_a_late_check_names_the_step_and_the_layer_and_spoils_nothing(tmp_path, overrides, what, then):
    task, data = prepared("text", overrides | {"train.lr": 0.1, "train.warmup": 0})
    spoils = Spoils(what)
    saves = [Saves(tmp_path / "resume.pt")] if then == "a checkpoint" else []
    validates = {"limit_val_batches": 1, "val_check_interval": 3 * task.settings.train.passes}
    message = rf"{what} was .*by step 3 of 1000; .* is model.decoder.blocks.1.slot.mixer.value \(Linear\)"
    with pytest.raises(Diverged, match=message):
        fit(task, data, 5, spoils, *saves, **(validates if then == "a validation" else {}))
    torch.testing.assert_close(dict(task.named_parameters()), spoils.weights, rtol=0, atol=0)
    if saves:
        assert torch.load(tmp_path / "resume.pt", weights_only=False)["global_step"] == 2


ONE_DEVICE_DIVERGES = """
import os, torch
from mixmatrix import Task, register_mixer

@register_mixer("mine", reads_ahead=False)
class Mine(torch.nn.Linear):
    def __init__(self, dim):
        super().__init__(dim, dim)
        self.calls = 0
        if "RANK" in os.environ:
            Task.runs_ahead = True

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (torch.nan if self.calls >= 3 and os.environ.get("RANK") == "1" else 1)
"""


@pytest.mark.long
def test_of_two_devices_the_one_with_the_bad_loss_names_the_layer(write):
    write("mine.py", ONE_DEVICE_DIVERGES)
    settings = {"train.devices": 2, "train.steps": 200}
    [cell] = mixmatrix.run(preset="smoke", tasks="text", mixers="mine", plugins="mine.py", set=settings).itertuples()
    assert cell.status == "diverged" and "loss was nan by step 3 of 200" in cell.reason, cell.reason
    assert "whose output is not finite is model.decoder.blocks.0.slot" in cell.reason
