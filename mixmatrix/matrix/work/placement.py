"""Which executor a matrix gets, and how much of this machine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mixmatrix.errors import UsageError
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.spec import Matrix
from mixmatrix.matrix.work.local import Executor, Here, InProcesses
from mixmatrix.matrix.work.slurm import OnSlurm, check_slurm
from mixmatrix.tasks.cores import usable_cores

MOST_ON_A_LOGIN_NODE = 4  # cores


class Placement:
    def __init__(self, matrix: Matrix, cells: Sequence[Cell], debug: bool) -> None:
        from mixmatrix.matrix.devices import device_of, train_of
        from mixmatrix.matrix.work.lanes import Lanes, share_out, visible_gpus

        self.matrix, self.debug, self.on_slurm = matrix, debug, matrix.executor == "slurm"
        setups = {id(cell.setup): cell.setup for cell in cells}.values()
        trains = [train_of(setup) for setup in setups]
        if debug and (self.on_slurm or matrix.timeout or any(train.devices * train.nodes > 1 for train in trains)):
            raise UsageError("--debug runs in this one process, with no time limit, Slurm or further devices")
        if self.on_slurm:
            check_slurm(matrix.slurm)
            self.lanes = Lanes([""] * min(usable_cores(), MOST_ON_A_LOGIN_NODE), 1)
        else:
            kinds = [(device_of(train), train) for train in trains]
            self.lanes = share_out(kinds, 1 if debug else matrix.jobs, usable_cores(), visible_gpus())

    def __str__(self) -> str:
        return "on Slurm" if self.on_slurm else self.lanes.remark or f"{len(self.lanes.gpus)} at a time"

    def as_checked_here(self, cell: Cell) -> Cell:
        """A login node checks on one of its cores what will train elsewhere."""
        return replace(cell, changes={"train.device": "cpu", "train.threads": 1}) if self.on_slurm else cell

    def executor(self, work: Path) -> Executor:
        if self.on_slurm:
            return OnSlurm(work, self.matrix.slurm, self.matrix.jobs, self.matrix.timeout)
        return Here(self.lanes.cores) if self.debug else InProcesses(self.lanes, self.matrix.timeout)
