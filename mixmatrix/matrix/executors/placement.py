"""Where a matrix's work runs: which executor trains its cells, and how much of this machine its checks get."""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mixmatrix.cores import usable_cores
from mixmatrix.devices import autocast_type, device_of, visible_gpus, warn_of_an_unseen_gpu
from mixmatrix.errors import UsageError
from mixmatrix.matrix.events import Emit, Event, PreflightResult, Result
from mixmatrix.matrix.executors.base import Executor
from mixmatrix.matrix.executors.local import DebugExecutor, ProcessExecutor, WorkerSlots, divide_machine
from mixmatrix.matrix.executors.slurm import SlurmExecutor
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.plan.matrix_file import Matrix
from mixmatrix.matrix.processes import Handler, Work, run_here, run_in_slots

MAX_LOGIN_NODE_CORES = 4
NODE_MEMORY = 512 * 2**30  # bytes; stands for the memory of a cluster's node, which a login node cannot see

Check = Callable[[Cell, bool, int, int | None, Emit], PreflightResult]  # is given `debug`, the cores and the memory


class Placement:
    def __init__(self, matrix: Matrix, cells: Sequence[Cell], debug: bool) -> None:
        self.matrix, self.debug = matrix, debug
        self.on_slurm = matrix.executor == "slurm"
        columns = {id(cell.task): cell.task for cell in cells}.values()
        self.train_settings = [column.train for column in columns]

        needs_several_devices = any(train.devices * train.nodes > 1 for train in self.train_settings)
        if debug and (self.on_slurm or matrix.timeout or needs_several_devices):
            raise UsageError("--debug runs in this one process, with no time limit, Slurm or further devices")
        if self.on_slurm:  # this machine is a login node, and only runs the checks
            self.slots = WorkerSlots(gpus=[""] * min(usable_cores(), MAX_LOGIN_NODE_CORES), cores=1)
        else:
            devices = [(device_of(train), train) for train in self.train_settings]
            self.slots = divide_machine(devices, 1 if debug else matrix.jobs, usable_cores(), visible_gpus())
            warn_of_an_unseen_gpu(self.train_settings[0])

    def __str__(self) -> str:
        if self.on_slurm:
            uses_gpus = any(train.device == "cuda" for train in self.train_settings)
            return "on Slurm, with GPUs" if uses_gpus else "on Slurm, without GPUs"
        return self.slots.remark or f"{len(self.slots.gpus)} at a time"

    def executor(self, work_folder: Path) -> Executor:
        if self.on_slurm:
            return SlurmExecutor(work_folder, self.matrix.slurm, self.matrix.jobs, self.matrix.timeout)
        if self.debug:
            return DebugExecutor(self.slots.cores)
        return ProcessExecutor(self.slots, self.matrix.timeout)

    def for_this_machine(self, cell: Cell) -> Cell:
        """Return the cell as this machine can run it. A login node uses one core, in the cell's own precision."""
        if not self.on_slurm:
            return cell
        precision = "32" if autocast_type(cell.train) is None else "bf16"
        return replace(cell, changes={"train.device": "cpu", "train.threads": 1, "train.precision": precision})

    def run_on_this_machine(self, works: Sequence[Work], handle: Handler) -> None:
        """Run each work in the next slot that is free, on that slot's GPUs."""
        if self.debug:
            run_here(works, handle)
        else:
            environments = [{"CUDA_VISIBLE_DEVICES": gpus} if gpus else {} for gpus in self.slots.gpus]
            run_in_slots(works, handle, environments)

    def run_checks(self, check: Check, cells: Sequence[Cell], scratch: Path) -> list[tuple[PreflightResult, Path]]:
        """Run `check` on each cell, and return its result and its log. A fault in the matrix raises `UsageError`."""
        memory = NODE_MEMORY if self.on_slurm else None
        works = []
        for cell in cells:
            function = functools.partial(check, self.for_this_machine(cell), self.debug, self.slots.cores, memory)
            works.append(Work(function, scratch / f"check-{uuid.uuid4().hex}.txt", self.matrix.timeout))
        results = {}

        def handle(index: int, event: Event) -> None:
            if isinstance(event, Result):
                results[index] = PreflightResult.of(event)
                failure = results[index].failure
                if failure and failure.bad_usage:
                    raise UsageError(f"{cells[index].task.column}: {failure.reason}")

        self.run_on_this_machine(works, handle)
        return [(results[index], work.log) for index, work in enumerate(works)]
