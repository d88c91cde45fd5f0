"""Run a matrix: plan it, check every pair, tune, and train what is not finished."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mixmatrix.errors import UsageError
from mixmatrix.matrix import history
from mixmatrix.matrix.cells import Cell
from mixmatrix.matrix.devices import device_of
from mixmatrix.matrix.events import Event, Outcome
from mixmatrix.matrix.jobs import Job, Workshop
from mixmatrix.matrix.plan import plan
from mixmatrix.matrix.processes import Work, run_works
from mixmatrix.matrix.progress import say
from mixmatrix.matrix.records import CURRENT, Record, read_records
from mixmatrix.matrix.spec import Matrix
from mixmatrix.matrix.store import Store
from mixmatrix.matrix.tuning import LR, Search, choose, trials_of
from mixmatrix.tasks.cores import usable_cores
from mixmatrix.tasks.settings import TrainSettings

MOST_DEFAULT_JOBS = 8
Searched = tuple[str, str, int | None]  # the identities of a setup and a contender, and a fold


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
        earlier = read_records(self.store, experiment.experiment_id) if experiment else []
        self.earlier = [record for record in earlier if not record.is_trial]
        self.earlier_trials = [record for record in earlier if record.is_trial]
        self.finished = history.finished_runs(self.cells, self.earlier)
        self.pending = [cell for cell in self.cells if cell not in self.finished]
        self.fits = self._check_pairs()

    def run(self) -> list[Record]:
        """A record for each cell of the matrix."""
        self.experiment_id = self.store.begin(self.matrix.experiment)
        self._set_current_runs()
        count = f"{len(self.pending)} to run, {self.jobs} at a time"
        say(f"{self.matrix.experiment}: {len(self.cells)} cells, {len(self.finished)} finished earlier, {count}")
        if any(c.setup.margin not in (None, record.margin) for c, record in self.finished.items() if c.seed == 0):
            say("a margin counts only if it was declared before a mixer's first run, so it is not applied to all")

        fitted = {cell: replace(cell, changes=self.fits[cell.pair].outcome.changes) for cell in self.pending}
        searches = self._tune(list(fitted.values()))
        jobs = {cell: self._job(each, searches.get(_searched(each))) for cell, each in fitted.items()}
        trained = dict(zip(jobs, self._train(list(jobs.values())), strict=True))
        return [self.finished.get(cell) or trained[cell] for cell in self.cells]

    def trials(self, cells: Sequence[Cell]) -> dict[Searched, list[Cell]]:
        """Those that these cells wait for. Further seeds take the rate that the earlier ones were given."""
        known, fit = self._earlier_searches(), [c for c in cells if self.fits[c.pair].outcome.status == "finished"]
        return {_searched(cell): trials_of(cell) for cell in fit if cell.setup.tuning and _searched(cell) not in known}

    def _earlier_searches(self) -> dict[Searched, Search]:
        return {(r.setup, r.contender, r.fold): Search(**r.search) for r in self.earlier if r.search}

    def _tune(self, cells: Sequence[Cell]) -> dict[Searched, Search]:
        grids, searches = self.trials(cells), self._earlier_searches()
        trials = [trial for grid in grids.values() for trial in grid]
        records = history.finished_runs(trials, self.earlier_trials)
        if waiting := [trial for trial in trials if trial not in records]:
            say(f"tuning the learning rate: {len(waiting)} trials")
            records |= zip(waiting, self._train([self._job(trial, None) for trial in waiting]), strict=True)
        for key, grid in grids.items():
            searches[key] = choose({trial.changes[LR]: records[trial] for trial in grid})
        return searches

    def _job(self, cell: Cell, search: Search | None) -> Job:
        outcome, log = self.fits[cell.pair]
        if search is None or outcome.status != "finished":
            return Job(cell, outcome, log)
        if search.chosen is None:
            return Job(cell, Outcome("failed", search.problem), log)
        edge = (f"its best learning rate, {search.chosen:g}, is at the edge of the grid",) * search.at_edge
        tuned = replace(cell, changes={**cell.changes, LR: search.chosen})
        return Job(tuned, replace(outcome, marks=outcome.marks + edge), log, search)

    def _train(self, jobs: list[Job]) -> list[Record]:
        return Workshop(self.store, self.experiment_id, self.scratch, self.debug, self.jobs, self.cores).train(jobs)

    def _check_pairs(self) -> dict[tuple[str, str], Fit]:
        from mixmatrix.matrix.preflight import preflight

        pairs = {cell.pair: cell for cell in self.pending}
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

        run_works(works, handle, None if self.debug else self.jobs)
        return fits

    def _set_current_runs(self) -> None:
        standing = history.standing_runs(self.cells, self.earlier)
        changed = [record for record in self.earlier if record.current != (record.run_id in standing)]
        for record in changed:
            self.store.client.set_tag(record.run_id, CURRENT, "false" if record.current else "true")
        for reason in history.why_superseded(self.cells, [record for record in changed if record.current]):
            say(f"{reason}, so its earlier runs leave the comparison; they are kept, and --name keeps matrices apart")


@contextmanager
def prepared(matrix: Matrix, debug: bool) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as scratch:
        yield Runner(matrix, debug, Path(scratch))


def _searched(cell: Cell) -> Searched:
    return cell.setup.identity, cell.contender.identity, cell.setup.fold


def _share_the_machine(cells: Sequence[Cell], jobs: int | None) -> tuple[int, int]:
    """Cells at once, and the cores of each. By default only CPU cells with a set number of threads run together."""
    cores, best = usable_cores(), device_of(TrainSettings())
    wanted = {(train["device"], train["threads"]) for train in (cell.setup.settings["train"] for cell in cells)}
    for device, _ in wanted:
        device_of(TrainSettings(device=device))
    if jobs is None:
        on_cpu = all(device == "cpu" or best == "cpu" for device, _ in wanted)
        widest = max(threads or cores for _, threads in wanted)
        jobs = min(max(cores // widest, 1), MOST_DEFAULT_JOBS) if on_cpu else 1
    return jobs, max(cores // (jobs if cells[0].setup.tuning else min(jobs, len(cells))), 1)
