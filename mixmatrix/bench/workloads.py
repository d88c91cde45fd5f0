"""The cases that a benchmark times: one mixer layer on random tokens, or a task's whole model on a real batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mixmatrix.bench.onnx_passes import onnx_pass
from mixmatrix.bench.passes import Shape, Workload, inference_pass, layer_workload, training_pass
from mixmatrix.devices import DeviceSettings, compile_each, device_of, switch_off_tf32
from mixmatrix.matrix.cell.model import build_model
from mixmatrix.matrix.cell.preflight import declared_marks
from mixmatrix.matrix.plan.cells import Cell, MixerConfig
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.site import Site
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import Slot, blocks_of, bridges_in_use, fill_slots, slots_of
from mixmatrix.tasks.common.batches import Draw, Transformed


@dataclass(frozen=True)
class LayerCase:
    """One layer of a mixer, on random tokens."""

    mixer: MixerConfig
    tokens: int
    shape: Shape
    in_onnx: bool = False

    @property
    def label(self) -> str:
        return self.mixer.label

    def workload(self, mode: str, train: DeviceSettings) -> Workload:
        marks: list[str] = []

        def build(site: Site) -> Mixer:
            """Build the layer as a task's model would: in a slot, with any bridges that its site needs."""
            slot = Slot(site, ["step"] if mode == "decode" else [])
            fill_slots(slot, [(layer.snapshot.load(), layer.options) for layer in self.mixer.pattern], seed=0)
            switch_off_tf32()
            marks.extend(_marks(slot, self.mixer))
            return slot.mixer

        workload = layer_workload(build, mode, self.tokens, self.shape, train, onnx_pass if self.in_onnx else None)
        return workload._replace(marks=tuple(marks))


@dataclass(frozen=True)
class ModelCase:
    """A task's model with its loss, on the samples of one training pass. Its length is the longest input of a mixer."""

    cell: Cell
    tokens = 0  # the length is not known until the model has run

    @property
    def label(self) -> str:
        return self.cell.mixer.label

    def workload(self, mode: str, train: DeviceSettings) -> Workload:
        task, info = build_model(self.cell, debug=False)
        device = torch.device(device_of(train))
        task.to(device)

        # Take the first samples of the training split as the batch.
        data = task.Data(task.settings, info, 0)
        samples = Transformed(info.splits["train"], data)
        pass_size = task.settings.train.batch_size // task.settings.train.passes
        batch = data.collate([samples[Draw(index % len(samples), index, 0)] for index in range(pass_size)])
        batch = task.transfer_batch_to_device(batch, device, 0)

        def loss() -> Tensor:
            reseed("bench", device=device)
            return task.loss(batch)

        # One pass shows how many tokens the mixers are given.
        with _recorded_lengths(task) as lengths:
            run = inference_pass(task, loss, train)
            run()
        if train.compile:
            compile_each(blocks_of(task))
        run = training_pass(task, loss, train) if mode == "backward" else inference_pass(task, loss, train)
        return Workload(lambda: run, max(lengths), _marks(task, self.cell.mixer))


def _marks(model: nn.Module, mixer: MixerConfig) -> tuple[str, ...]:
    """Return what a reader must know of the timed mixer: its options, its declared exceptions and its bridges."""
    marks = (*declared_marks(model), *bridges_in_use(model, exact=True))
    if mixer.description == mixer.label:
        return marks
    return f"is {mixer.description}", *marks


@contextmanager
def _recorded_lengths(model: nn.Module) -> Iterator[list[int]]:
    """Yield a list that receives the number of tokens in each call of one of the model's mixers."""
    lengths: list[int] = []
    slots = slots_of(model).values()
    hooks = [slot.register_forward_hook(lambda slot, args, y: lengths.append(y.shape[1])) for slot in slots]
    yield lengths
    for hook in hooks:
        hook.remove()
