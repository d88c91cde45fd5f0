"""Decide which cell runs when, and keep each cell's MLflow run in step with the cell's folder.

Several commands may share a store. A command trains a cell only while it holds the lock of the cell's folder.
"""

import contextlib
import functools
import math
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from mixmatrix.console import ProgressBoard, say
from mixmatrix.errors import UsageError
from mixmatrix.matrix.cell.folder import CellFolder, JournalReader
from mixmatrix.matrix.events import INTERRUPTED, Event, Measured, Notice, Outcome, PreflightResult
from mixmatrix.matrix.executors.base import Assignment, Executor
from mixmatrix.matrix.executors.local import DebugExecutor
from mixmatrix.matrix.executors.slurm import has_live_job
from mixmatrix.matrix.plan.cells import Cell
from mixmatrix.matrix.progress import TimeLeft, expected_seconds
from mixmatrix.matrix.store.connection import Refused, Store
from mixmatrix.matrix.store.liveness import close_dead_runs, is_alive, is_running
from mixmatrix.matrix.store.records import FINAL_STATUSES, TAG, Place, Record, as_records
from mixmatrix.matrix.store.reuse import copy_run, finished_runs, reusable_runs, still_valid
from mixmatrix.matrix.store.writer import RunWriter
from mixmatrix.matrix.tuning import Search

SYNC_SECONDS = 1  # between two writes of new measurements to the store
RETRY_SECONDS = 3  # between two tries at a cell that another command has
FIRST_REPORT_SECONDS = 5  # before the first call of `on_progress`
REPORTING_SHARE = 0.02  # the most of the time that `on_progress` may take
LARGE_LEFTOVERS = 2**30  # bytes of unfinished cells' checkpoints, above which the user is told of them


@dataclass(frozen=True, eq=False)
class Job:
    """A cell to bring to an end. If it did not pass its preflight, that failure is recorded without training."""

    cell: Cell
    preflight: PreflightResult
    preflight_log: Path | None = None
    search: Search | None = None

    @functools.cached_property
    def seconds(self) -> float:
        """How long the cell should take, or 0 if that is not known."""
        return expected_seconds(self.cell, self.preflight) or 0


@dataclass
class _ActiveJob:
    """A job whose folder is locked and whose run is open."""

    job: Job
    lock: BaseFileLock
    run: RunWriter
    journal: JournalReader
    outcome: Outcome | None = None
    was_refused: bool = False  # the store would not take its measurements, so they wait in its journal


class Scheduler:
    """Trains jobs through an executor.

    Args:
        on_progress: is called soon after any runs have begun or ended.
        on_end: is called as each job ends, unless it is the last.
    """

    def __init__(
        self,
        store: Store,
        experiment_id: str,
        executor: Executor,
        reuse: bool,
        on_progress: Callable[[], None],
        on_end: Callable[[Cell, Record], None],
    ) -> None:
        self.store, self.experiment_id, self.executor, self.reuse = store, experiment_id, executor, reuse
        self.active: dict[CellFolder, _ActiveJob] = {}
        self.records: dict[Job, Record] = {}  # of the jobs that have ended
        self.retry_at: dict[Job, float] = {}  # for the jobs that another command has
        self.on_progress, self.on_end = on_progress, on_end
        self.reported_counts = (0, 0)  # of the active and the ended jobs, at the last call of `on_progress`
        self.report_at = time.monotonic() + FIRST_REPORT_SECONDS

    def run(self, jobs: Sequence[Job]) -> list[Record]:
        """Bring every job to an end, and return their records in the same order."""
        now = int(1000 * time.time())
        self.places = {job: Place(now, position) for position, job in enumerate(jobs)}
        # A login node's timing says nothing of a cluster's queue or its GPUs.
        timed = [] if self.executor.adopts_jobs else [job for job in jobs if job.seconds]
        self.time_left = TimeLeft({job: job.seconds for job in timed}, max(self.executor.free_slots(), 1))
        if timed:
            say(f"{self.time_left}, judging by a few passes of each model")
        waiting = _in_running_order(jobs)
        synced_at = -math.inf
        self.board = ProgressBoard("cells", len(jobs))
        with self.board, self.executor:
            try:
                while waiting:
                    assignments = self._fill_free_slots(waiting)
                    if assignments:
                        self.executor.start(assignments, self._handle)
                    if self.active or self.retry_at:
                        self.executor.poll(self._handle)
                    if time.monotonic() - synced_at > SYNC_SECONDS:
                        synced_at = time.monotonic()
                        for active in self.active.values():
                            self._sync(active)
                        self.board.remark(str(self.time_left))
                    self._close_ended_jobs()
                    waiting = [job for job in waiting if job not in self.records]
                    if waiting:
                        self._report_progress()
            except BaseException as error:
                self._shut_down(by_the_user=not isinstance(error, Exception))
                raise
        return [self.records[job] for job in jobs]

    def _report_progress(self) -> None:
        counts = len(self.active), len(self.records)
        started = time.monotonic()
        if counts != self.reported_counts and started > self.report_at:
            self.on_progress()
            self.reported_counts = counts
            self.report_at = started + (time.monotonic() - started) / REPORTING_SHARE

    def _fill_free_slots(self, waiting: Sequence[Job]) -> list[Assignment]:
        """Take waiting jobs until the executor is full. Those that need no training are ended on the way."""
        free_slots = self.executor.free_slots()
        under_way = {active.job for active in self.active.values()}
        assignments: list[Assignment] = []
        for job in waiting:
            if len(assignments) == free_slots:
                break
            if job in under_way or time.monotonic() < self.retry_at.get(job, -math.inf):
                continue
            folder = CellFolder(self.store.work / job.cell.identity)
            if not self._try_to_take(job, folder):
                if job not in self.retry_at and folder not in self.active:
                    say(f"{job.cell.title} is being trained by another command; waiting for that")
                # The random part keeps two commands from colliding again.
                self.retry_at[job] = time.monotonic() + RETRY_SECONDS + random.SystemRandom().random()
                continue
            self.retry_at.pop(job, None)
            if folder in self.active and self.active[folder].outcome is None:
                self.board.start(job, job.cell.title, draw=not isinstance(self.executor, DebugExecutor))
                assignments.append(Assignment(job.cell, folder))
            self._close_ended_jobs()
        return assignments

    def _try_to_take(self, job: Job, folder: CellFolder) -> bool:
        """Return whether the job has now ended or become active. If not, another command is working on it."""
        lock = self.store.with_retries(folder.lock)
        if lock is None:
            return False
        try:
            return self._take(job, folder, lock)
        finally:
            if folder not in self.active:
                lock.release()

    def _take(self, job: Job, folder: CellFolder, lock: BaseFileLock) -> bool:
        cell = job.cell

        # Ask the store again, now that the lock is held. Another command may have finished the cell meanwhile.
        runs = self._runs_of(cell)
        records = still_valid(as_records(runs), [cell], {cell.pair: job.preflight.shapes})
        own_records = [record for record in records if record.experiment_id == self.experiment_id]
        finished = finished_runs([cell], own_records).get(cell)
        if finished:
            self._end(job, finished, "by another command")
            return True
        has_slurm_job = has_live_job(folder)
        if (has_slurm_job and not self.executor.adopts_jobs) or self._any_is_alive(runs, folder):
            return False

        # Open the cell's run. If a finished run can serve, copy that one and train nothing.
        source = reusable_runs([cell], records if self.reuse else own_records).get(cell)
        run = RunWriter(self.store, self.experiment_id, cell, runs)
        try:
            run.open(job.preflight, job.search._asdict() if job.search else None, source, self.places[job])
            if self._began_elsewhere_too(run, folder):
                self.store.client.delete_run(run.id)
                return False
            if source is not None:
                self._end(job, copy_run(self.store, source, run), f"from the run {source.run_id}")
                return True
        except Refused as refusal:
            self._end(job, run.postpone(job.preflight, refusal))
            return True

        # The cell needs training, unless an earlier attempt has left a result or the preflight has failed.
        active = self.active[folder] = _ActiveJob(job, lock, run, JournalReader(folder.journal))
        self.store.with_retries(folder.prepare)
        self._sync(active, show=False)
        earlier_outcome = folder.outcome()
        if earlier_outcome and earlier_outcome.status in FINAL_STATUSES:
            active.outcome = earlier_outcome
        elif not job.preflight.passed:
            active.outcome = job.preflight.failure
            if job.preflight_log and job.preflight_log.exists():
                self.store.with_retries(functools.partial(shutil.copyfile, job.preflight_log, folder.log))
        elif not has_slurm_job:
            folder.reopen()
        return True

    def _runs_of(self, cell: Cell) -> list[Any]:
        return self.store.runs(self.store.matrix_ids(), {f"{TAG}identity": cell.identity})

    def _any_is_alive(self, runs: Sequence[Any], own_folder: CellFolder) -> bool:
        return any(is_running(run) and is_alive(self.store, run, own_folder) for run in runs)

    def _began_elsewhere_too(self, run: RunWriter, folder: CellFolder) -> bool:
        """Return whether a command on another machine, which cannot see our lock, began the cell at the same moment."""
        if run.continued is not None or not self.store.is_shared:
            return False
        others = [other for other in self._runs_of(run.cell) if other.info.run_id != run.id]
        return self._any_is_alive(others, folder)

    def _handle(self, folder: CellFolder, event: Event) -> None:
        active = self.active[folder]
        if isinstance(event, Outcome):
            active.outcome = folder.outcome() or event
        elif isinstance(event, Notice):
            say(f"  {active.job.cell.title}: {event.text}")
        else:
            self._sync(active)

    def _sync(self, active: _ActiveJob, show: bool = True) -> None:
        """Write the journal's new measurements to the store, and show them as progress."""
        measurements = list(active.journal.read_new())
        try:
            if not active.was_refused:
                active.run.log_curves(measurements)
        except Refused as refusal:
            active.was_refused = True
            say(f"  {active.job.cell.title}: {refusal}; it trains on")
        if show:
            for measured, _ in measurements:
                self._show_progress(active.job, measured)

    def _show_progress(self, job: Job, measured: Measured) -> None:
        loss = measured.metrics.get("train/loss")
        self.board.advance(job, measured.step, measured.steps, None if loss is None else f"loss {loss:.3f}")
        self.time_left.advance(job, measured.step / max(measured.steps, 1))
        metric = f"val/{job.cell.task.metric}"
        if metric in measured.metrics and measured.step < measured.steps and not self.board.is_drawn:
            say(
                f"  {job.cell.title}: step {measured.step} of {measured.steps}, {metric} {measured.metrics[metric]:.4f}"
            )

    def _close_ended_jobs(self) -> None:
        for folder, active in list(self.active.items()):
            if active.outcome is not None:
                record = self._close_run(folder, active, active.outcome)
                del self.active[folder]
                active.lock.release()
                self._end(active.job, record)

    def _close_run(self, folder: CellFolder, active: _ActiveJob, outcome: Outcome) -> Record:
        """Write the rest of the run. Then remove the folder, unless a later attempt can resume from it."""
        self._sync(active, show=False)
        can_resume = outcome.status == "failed" and (outcome.stopped or bool(folder.saved_files()))
        try:
            if active.was_refused:
                active.run.log_curves(list(JournalReader(folder.journal).read_new()))
            record = active.run.close(replace(outcome, stopped=can_resume), folder.artifacts)
        except Refused as refusal:  # the outcome stays in the folder, where the next command finds it
            return active.run.postpone(active.job.preflight, refusal)
        if can_resume:
            folder.reopen()
        else:
            folder.remove()
        return record

    def _end(self, job: Job, record: Record, remark: str = "") -> None:
        self.records[job] = record
        self.time_left.end(job, None if remark else record.metrics.get("cost/seconds"))
        if record.status == "finished":
            remark = remark or f"in {record.metrics['cost/seconds']:.0f} s"
            result = f"{job.cell.task.metric} {record.score:.4f} {remark}"
        else:
            result = f"{record.status}: {record.reason}"
        self.board.finish(job, "; ".join(filter(None, [f"{job.cell.title}: {result}", str(self.time_left)])))
        if len(self.records) < len(self.places):
            self.on_end(job.cell, record)

    def _shut_down(self, by_the_user: bool) -> None:
        """Stop the cells after Ctrl-C or an error. A second Ctrl-C skips this, and the next command closes the runs."""
        try:
            if self.executor.adopts_jobs and not by_the_user and any(has_live_job(folder) for folder in self.active):
                say("the Slurm jobs go on, and the same command takes them up again")
                return
            if any(active.outcome is None for active in self.active.values()):
                say("stopping the cells at a checkpoint; the same command goes on from there")
                self.executor.stop(self._handle)
            for folder, active in self.active.items():
                active.outcome = active.outcome or folder.outcome() or INTERRUPTED
                active.journal = JournalReader(folder.journal)  # the interruption may have cut a sync short
            with self.store.without_retries():
                self._close_ended_jobs()
                close_dead_runs(self.store)  # any run that was being opened or copied
        except UsageError as error:
            say(f"warning: {error}. What the cells did is kept in {self.store.work}")
        finally:
            for active in self.active.values():
                active.lock.release()


def _in_running_order(jobs: Sequence[Job]) -> list[Job]:
    """Put the failed jobs first, and order the others seed by seed.

    The quickest task goes first, so that a first comparison comes soon. Within a task the slowest cell goes first, so
    that none ends alone.
    """
    failed = [job for job in jobs if not job.preflight.passed]
    by_task = defaultdict(list)
    for job in jobs:
        if job.preflight.passed:
            by_task[job.cell.seed, job.cell.task.column].append(job)
    groups = sorted(by_task.values(), key=lambda group: (group[0].cell.seed, sum(job.seconds for job in group)))
    return failed + [job for group in groups for job in sorted(group, key=lambda job: -job.seconds)]


def remove_spent_folders(store: Store) -> None:
    """Remove the cells' folders that hold no checkpoint and no outcome. The others' matrices may be run again."""
    kept_sizes = []
    for path in store.work.glob("[0-9a-f]" * 16):
        folder = CellFolder(path)
        lock = folder.lock()
        if lock is None:
            continue
        with contextlib.suppress(FileNotFoundError):  # another command has just finished with the folder
            if folder.saved_files():
                kept_sizes.append(sum(file.stat().st_size for file in folder.saved_files()))
            elif folder.outcome() is None and not has_live_job(folder):
                folder.remove()
        lock.release()
    if sum(kept_sizes) > LARGE_LEFTOVERS:
        say(
            f"{len(kept_sizes)} unfinished cells keep {sum(kept_sizes) / 2**30:.1f} GB of checkpoints in {store.work}; "
            "delete their folders if you will not run them again"
        )
