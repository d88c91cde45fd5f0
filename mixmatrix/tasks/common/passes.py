"""What a loss needs to know of its whole batch, when `train.micro_batch` or several devices cut it into passes.

The trainer averages the gradients of a step's passes. That is the whole batch's gradient if the loss is a mean over
the samples. Any other loss calls the functions here, and must make the same calls in the same order in every pass.
In a batch that is not cut, they change nothing and cost nothing.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsFloat, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from torch import Tensor

from mixmatrix.errors import UsageError
from mixmatrix.registry.seeding import reseed
from mixmatrix.tasks.common.rng_state import RandomState
from mixmatrix.tasks.common.transfers import sent

Value = TypeVar("Value")

_running: list["_RunningPass"] = []  # the last is the current one; a dry run of another pass nests inside it


def pass_weight(count: Callable[[Any], SupportsFloat]) -> float:
    """Weight a loss that is a mean over targets, so that every target of the whole batch counts equally.

    Args:
        count: gives the number of targets, such as tokens or labelled pixels, in a pass's batch on the CPU.

    Returns:
        The factor for this pass's loss. It is 1 if the batch is not cut.
    """
    counts = of_each_pass(lambda batch: float(count(batch)))
    if not any(counts):
        return 1
    return len(counts) * counts[_running[-1].number] / sum(counts)


def of_each_pass(measure: Callable[[Any], Value]) -> list[Value]:
    """Measure every pass of the current batch, for instance to find the batch's longest sample.

    Args:
        measure: is called with each pass's batch, on the CPU.

    Returns:
        Its value for each pass of each device. The list is empty if the batch is not cut.
    """
    return _running[-1].measure(measure) if _running else []


def joined(rows: Tensor) -> Tensor:
    """Concatenate a tensor over all passes, for a loss that has to see the whole batch at once.

    Every pass then computes the whole batch's loss, and takes the gradient through its own rows. To learn the rows of
    its other passes, a device runs them once more, without gradients.

    Args:
        rows: this pass's rows [n, ...]. They must not be computed from the result of an earlier call.

    Returns:
        The rows of all the passes, end to end.

    Raises:
        UsageError: if the loss calls this more often in one pass than in another.
    """
    return _running[-1].join(rows) if _running else rows


def batch_mean(total: Tensor, count: Tensor | int) -> Tensor:
    """Return the whole batch's total over its count, or over 1 if that is 0.

    Use this in place of `pass_weight` where only the forward pass can tell the count.
    """
    divisor = count.to(total.dtype) if isinstance(count, Tensor) else total.new_full((), count)
    if _running:
        total, divisor = joined(torch.stack([total, divisor])[None]).sum(0)
    return total / divisor.clamp(min=1)


def batch_randomness() -> AbstractContextManager[None]:
    """Draw something once for the whole batch, such as the blend of mixup.

    Returns:
        A context manager. Inside it, every pass draws the random numbers that the uncut batch would draw.
    """
    return _running[-1].batch_randomness() if _running else nullcontext()


def drawn_for_batch(draw: Callable[[int], Tensor], samples: int) -> Tensor:
    """Draw something for each sample, such as noise, so that a sample gets the same values however its batch is cut.

    Args:
        draw: `draw(n)` gives random values [n, ...] for n samples.
        samples: the number of samples in this pass.

    Returns:
        The values [samples, ...] that this pass's samples would get in the uncut batch.
    """
    if not _running:
        return draw(samples)
    step, position = _running[-1].current
    with batch_randomness():
        drawn = draw(step.batch_size)
    return drawn[sent(torch.tensor(step.rows[position][:samples]), drawn.device)]


@contextmanager
def without_joining() -> Iterator[None]:
    """Make `joined` return what it is given, while a loss is run only to see its layers' inputs and outputs."""
    if not _running:
        yield
        return
    running = _running[-1]
    recorded = running.recorded
    running.recorded = []
    try:
        yield
    finally:
        running.recorded = recorded


@dataclass
class Step:
    """One device's passes of a batch that is cut. The devices take the batch's passes in turn."""

    seed: int
    number: int
    batch_size: int
    rank: int
    ranks: int
    batches: Sequence[Any]  # one for each of this device's passes, on the CPU
    rows: Sequence[Sequence[int]]  # the positions of their samples in the whole batch, with any borrowed ones last

    # For each call of `of_each_pass` and of `joined` in the loss, the values of all the passes of all the devices.
    measured: list[list[Any]] = field(default_factory=list)
    joined: list[list[Tensor]] = field(default_factory=list)

    def passes(self) -> list["Pass"]:
        return [Pass(self, position) for position in range(len(self.batches))]

    def gather(self, values: list[Value]) -> list[Value]:
        """Take a value for each of this device's passes, and return one for each pass of the whole batch."""
        if self.ranks == 1:
            return values
        by_rank: list[Any] = [None] * self.ranks
        dist.all_gather_object(by_rank, values)
        return list(itertools.chain.from_iterable(zip(*by_rank, strict=True)))

    def gather_rows(self, parts: list[Tensor]) -> list[Tensor]:
        """Do what `gather` does for tensors of any length, without taking them off the devices."""
        if self.ranks == 1:
            return parts
        lengths = self.gather([len(part) for part in parts])
        padded = parts[0].new_zeros(len(parts), max(*lengths, 1), *parts[0].shape[1:])
        for index, part in enumerate(parts):
            padded[index, : len(part)] = part
        by_rank = [torch.empty_like(padded) for _ in range(self.ranks)]
        dist.all_gather(by_rank, padded)
        return [by_rank[number % self.ranks][number // self.ranks, :length] for number, length in enumerate(lengths)]


class Pass(NamedTuple):
    """One forward pass of a batch that is cut."""

    step: Step
    position: int  # among this device's passes of the step

    @property
    def batch(self) -> Any:
        return self.step.batches[self.position]

    def copy_for(self, task: LightningModule) -> Any:
        """Return the batch on the task's device, for an extra run. It is a copy, since a loss may write into it."""
        return task.transfer_batch_to_device(copy.deepcopy(self.batch), task.device, 0)

    def run(self, task: LightningModule, forward: Callable[[Any], Value], batch: Any) -> Value:
        """Return `forward(batch)`, run as this pass. A pass draws the same random numbers whenever it is run."""
        with _RunningPass(self, task, forward).active():
            return forward(batch)


class _RunningPass:
    """The state of a pass while its loss is being computed."""

    def __init__(self, current: Pass, task: LightningModule, forward: Callable[[Any], object]) -> None:
        self.current, self.task, self.forward = current, task, forward
        self.step = current.step
        self.device = task.device
        self.number = current.position * self.step.ranks + self.step.rank  # among the passes of all the devices
        self.measure_calls = itertools.count()
        self.join_calls = itertools.count()
        self.recorded: list[Tensor] | None = None  # a list in a dry run, where `join` only records its rows
        self.dry_runs: dict[int, list[Tensor]] = {}  # what the device's other passes have recorded, by position
        device_type = self.device.type
        self.autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the current pass. It gets a seed of its own, so that no two passes have the same dropout masks."""
        reseed(self.step.seed, "pass", self.step.number, device=self.device)
        self.batch_state = RandomState(self.device)
        reseed(self.step.seed, "pass", self.step.number, self.number, device=self.device)
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()

    @contextmanager
    def batch_randomness(self) -> Iterator[None]:
        pass_state = RandomState(self.device)
        self.batch_state.restore()
        try:
            yield
        finally:
            self.batch_state = RandomState(self.device)
            pass_state.restore()

    def measure(self, measure: Callable[[Any], Value]) -> list[Value]:
        call = next(self.measure_calls)
        if call == len(self.step.measured):  # no earlier pass of the step has made this call
            self.step.measured.append(self.step.gather([measure(batch) for batch in self.step.batches]))
        return self.step.measured[call]

    def join(self, rows: Tensor) -> Tensor:
        if self.recorded is not None:
            self.recorded.append(rows.detach())
            return rows

        # The first pass that makes this call gathers the rows of all the passes, without gradients.
        call = next(self.join_calls)
        if call == len(self.step.joined):
            of_this_device = [
                rows.detach() if other.position == self.current.position else self._rows_of(other, call)
                for other in self.step.passes()
            ]
            self.step.joined.append(self.step.gather_rows(of_this_device))

        # This pass's own rows take their place with their gradient. The trainer will average the passes' gradients,
        # and these have to add up, so they are multiplied by the number of passes.
        parts = list(self.step.joined[call])
        passes = len(parts)
        own_rows = rows.view_as(rows)
        if own_rows.requires_grad:
            own_rows.register_hook(lambda gradient: gradient * passes)
        parts[self.number] = own_rows
        return torch.cat(parts)

    def _rows_of(self, other: Pass, call: int) -> Tensor:
        """Return what another pass of this device gives to `joined` in this call."""
        if other.position not in self.dry_runs:
            self.dry_runs[other.position] = self._dry_run(other)
        recorded = self.dry_runs[other.position]
        if call >= len(recorded):
            raise UsageError("the loss calls joined() more often in one pass of a batch than in another")
        return recorded[call]

    def _dry_run(self, other: Pass) -> list[Tensor]:
        """Return all that another pass will give to `joined`. The generators and running statistics stay unchanged."""
        random_state = RandomState(self.device)
        buffers = [(buffer, buffer.clone()) for buffer in self.task.buffers()]
        dtype = self.autocast_dtype
        with torch.no_grad(), torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
            dry_run = _RunningPass(other, self.task, self.forward)
            dry_run.recorded = []
            with dry_run.active():
                self.forward(other.copy_for(self.task))
        for buffer, value in buffers:
            buffer.data.copy_(value)  # autograd would take a plain copy for a change to what this pass has saved
        random_state.restore()
        return dry_run.recorded
