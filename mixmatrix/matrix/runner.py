"""Run a matrix: plan it, check every pair, train what is not finished, and record it all."""

import functools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mixmatrix.errors import UsageError
from mixmatrix.matrix import history
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.devices import device_of
from mixmatrix.matrix.events import Event, Measured, Outcome, Started
from mixmatrix.matrix.plan import plan
from mixmatrix.matrix.processes import Handle, Work, run_here, run_in_processes
from mixmatrix.matrix.progress import Board, say
from mixmatrix.matrix.records import CURRENT, Record, Run, read_records
from mixmatrix.matrix.spec import Matrix
from mixmatrix.matrix.store import Store
from mixmatrix.tasks.cores import usable_cores
from mixmatrix.tasks.settings import TrainSettings

MOST_DEFAULT_JOBS = 8


class Fit(NamedTuple):
    """What the preflight found for a task and a contender, and what it printed."""

    outcome: Outcome
    log: Path


class Runner:
    """Building one raises `UsageError` for whatever is wrong with the matrix, and writes nothing to the store."""

    def __init__(self, matrix: Matrix, debug: bool, scratch: Path) -> None:
        self.matrix, self.debug, self.scratch = matrix, debug, scratch
        self.store = Store(matrix.store)
        self.cells = plan(matrix, scratch, in_processes=not debug)
        self.jobs, self.cores = _share_the_machine(self.cells, 1 if debug else matrix.jobs)

        experiment = {found.name: found for found in self.store.experiments()}.get(matrix.experiment)
        self.earlier = read_records(self.store, experiment.experiment_id) if experiment else []
        self.finished = history.finished_runs(self.cells, self.earlier)
        self.pending = [cell for cell in self.cells if cell not in self.finished]
        self.fits = self._check_pairs()

    def run(self) -> list[Record]:
        """A record for each cell of the matrix."""
        self.experiment_id = self.store.begin(self.matrix.experiment)
        self._set_current_runs()
        count = f"{len(self.pending)} to run, {self.jobs} at a time"
        say(f"{self.matrix.experiment}: {len(self.cells)} cells, {len(self.finished)} finished earlier, {count}")

        self.records = dict(self.finished)
        self.open_runs: dict[Cell, Run] = {}
        with Board(len(self.pending)) as self.board:
            try:
                self._run_pending()
            finally:
                for cell in list(self.open_runs):
                    self._close(cell, Outcome("failed", "the command was interrupted"))
        return [self.records[cell] for cell in self.cells]

    def _check_pairs(self) -> dict[Cell, Fit]:
        from mixmatrix.matrix.preflight import preflight

        pairs = {(cell.setup.task.name, cell.contender.label): cell for cell in self.pending}
        works = [
            Work(functools.partial(preflight, cell, self.debug, self.cores), self.scratch / f"preflight-{index}.txt")
            for index, cell in enumerate(pairs.values())
        ]
        keys, fits = list(pairs), {}

        def handle(index: int, event: Event) -> None:
            if isinstance(event, Outcome):
                if event.bad_usage:
                    raise UsageError(f"{keys[index][0]}: {event.reason}")
                fits[keys[index]] = Fit(event, works[index].log)

        self._execute(works, handle)
        return {cell: fits[cell.setup.task.name, cell.contender.label] for cell in self.pending}

    def _set_current_runs(self) -> None:
        standing = history.standing_runs(self.cells, self.earlier)
        changed = [record for record in self.earlier if record.current != (record.run_id in standing)]
        for record in changed:
            self.store.client.set_tag(record.run_id, CURRENT, "false" if record.current else "true")
        for reason in history.why_superseded(self.cells, [record for record in changed if record.current]):
            say(f"{reason}, so its earlier runs leave the comparison; they are kept, and --name keeps matrices apart")

    def _run_pending(self) -> None:
        from mixmatrix.matrix.training import train

        fit_to_train = []
        for cell in self.pending:
            outcome, log = self.fits[cell]
            if outcome.status == "finished":
                fit_to_train.append(cell)
                continue
            self._open(cell)
            if log.exists():
                shutil.copyfile(log, self._folder(cell) / "log.txt")
            self._close(cell, outcome)
        fit_to_train = self._without_a_straggler(fit_to_train)

        def handle(index: int, event: Event) -> None:
            cell = fit_to_train[index]
            if isinstance(event, Started):
                self._open(cell)
                self.board.start(cell, live_bars=not self.debug)  # they would draw over a debugger's prompt
            elif isinstance(event, Measured):
                self.open_runs[cell].log(event.metrics, event.step)
                self.board.advance(cell, event)
            else:
                self._close(cell, event)

        folders = {cell: self._folder(cell) for cell in fit_to_train}
        works = [
            Work(functools.partial(train, cell, self.debug, self.cores, folder), folder / "log.txt")
            for cell, folder in folders.items()
        ]
        self._execute(works, handle)

    def _without_a_straggler(self, cells: list[Cell]) -> list[Cell]:
        """The last task starts its costliest cells first, so none ends alone. The first sets the reports' order."""
        last = [cell for cell in cells if cell.setup is cells[-1].setup and cell.seed == cells[-1].seed]
        if self.jobs == 1 or len(last) == len(cells):
            return cells
        return cells[: -len(last)] + sorted(last, key=lambda cell: -self.fits[cell].outcome.metrics.get("cost/macs", 0))

    def _open(self, cell: Cell) -> None:
        self._folder(cell).mkdir()
        fit = self.fits[cell].outcome
        self.open_runs[cell] = Run(self.store, self.experiment_id, cell, fit)
        self.open_runs[cell].log(fit.metrics)

    def _close(self, cell: Cell, outcome: Outcome) -> None:
        self.records[cell] = self.open_runs[cell].close(outcome, self._folder(cell))
        del self.open_runs[cell]
        shutil.rmtree(self._folder(cell))
        self.board.end(cell, outcome)

    def _folder(self, cell: Cell) -> Path:
        return self.scratch / f"cell-{id(cell)}"  # a label is the user's text, and no part of a path

    def _execute(self, works: Sequence[Work], handle: Handle) -> None:
        if self.debug:
            run_here(works, handle)
        else:
            run_in_processes(works, handle, self.jobs)


@contextmanager
def prepared(matrix: Matrix, debug: bool) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        yield Runner(matrix, debug, Path(scratch))


def _share_the_machine(cells: Sequence[Cell], jobs: int | None) -> tuple[int, int]:
    """Cells at once, and the cores of each. By default only CPU cells with a set number of threads run together."""
    cores, best = usable_cores(), device_of(TrainSettings())
    wanted = {(train["device"], train["threads"]) for train in (cell.setup.settings["train"] for cell in cells)}
    for device, _ in wanted:
        if device not in ("auto", "cpu", best):
            raise UsageError(f"train.device is {device}, and PyTorch finds no such device here; leave it at auto")
    if jobs is None:
        on_cpu = all(device == "cpu" or best == "cpu" for device, _ in wanted)
        widest = max(threads or cores for _, threads in wanted)
        jobs = min(max(cores // widest, 1), MOST_DEFAULT_JOBS) if on_cpu else 1
    return jobs, max(cores // min(jobs, len(cells)), 1)
