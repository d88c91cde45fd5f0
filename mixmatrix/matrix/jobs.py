"""Train cells, and keep each one's MLflow run in step with its process."""

import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.events import Event, Measured, Outcome, Started
from mixmatrix.matrix.processes import Work, run_works
from mixmatrix.matrix.progress import Board
from mixmatrix.matrix.recording import Run
from mixmatrix.matrix.records import Record
from mixmatrix.matrix.store import Store
from mixmatrix.matrix.tuning import Search


@dataclass(frozen=True, eq=False)
class Job:
    cell: Cell
    fit: Outcome  # of the preflight; anything but `finished` is recorded without training
    log: Path  # what the preflight printed
    search: Search | None = None


@dataclass
class Workshop:
    store: Store
    experiment_id: str
    scratch: Path
    debug: bool
    at_once: int
    cores: int  # of each cell
    open_runs: dict[Job, Run] = field(default_factory=dict)
    records: dict[Job, Record] = field(default_factory=dict)

    def train(self, jobs: list[Job]) -> list[Record]:
        with Board(len(jobs)) as self.board:
            try:
                for job in jobs:
                    if job.fit.status != "finished":
                        self._record_refusal(job)
                self._run(self._without_a_straggler([job for job in jobs if job.fit.status == "finished"]))
            finally:
                for job in list(self.open_runs):
                    self._close(job, Outcome("failed", "the command was interrupted"))
        return [self.records[job] for job in jobs]

    def _record_refusal(self, job: Job) -> None:
        self._open(job)
        if job.log.exists():
            shutil.copyfile(job.log, self._folder(job) / "log.txt")
        self._close(job, job.fit)

    def _without_a_straggler(self, jobs: list[Job]) -> list[Job]:
        """The last task starts its costliest cells first, so none ends alone. The first sets the reports' order."""
        last = [job for job in jobs if job.cell.setup is jobs[-1].cell.setup and job.cell.seed == jobs[-1].cell.seed]
        if self.at_once == 1 or len(last) == len(jobs):
            return jobs
        return jobs[: -len(last)] + sorted(last, key=lambda job: -job.fit.metrics.get("cost/macs", 0))

    def _run(self, jobs: list[Job]) -> None:
        from mixmatrix.matrix.training import train

        def handle(index: int, event: Event) -> None:
            job = jobs[index]
            if isinstance(event, Started):
                self._open(job)
                self.board.start(job.cell, live_bars=not self.debug)  # they would draw over a debugger's prompt
            elif isinstance(event, Measured):
                self.open_runs[job].log(event.metrics, event.step)
                self.board.advance(job.cell, event)
            elif isinstance(event, Outcome):
                self._close(job, event)

        works = [
            Work(functools.partial(train, job.cell, self.debug, self.cores, folder), folder / "log.txt")
            for job, folder in zip(jobs, map(self._folder, jobs), strict=True)
        ]
        run_works(works, handle, None if self.debug else self.at_once)

    def _open(self, job: Job) -> None:
        self._folder(job).mkdir()
        self.open_runs[job] = Run(self.store, self.experiment_id, job.cell, job.fit, job.search)
        self.open_runs[job].log(job.fit.metrics)

    def _close(self, job: Job, outcome: Outcome) -> None:
        self.records[job] = self.open_runs[job].close(outcome, self._folder(job))
        del self.open_runs[job]
        shutil.rmtree(self._folder(job))
        self.board.end(job.cell, outcome)

    def _folder(self, job: Job) -> Path:
        return self.scratch / f"cell-{id(job)}"  # a label is the user's text, and no part of a path
