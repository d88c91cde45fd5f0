"""A cell's folder holds all that the cell has done and the store does not have yet, so any process can die at any time.

The cell's process writes to the folder. The command reads the folder, writes to MLflow, and then removes the folder.
"""

import contextlib
import dataclasses
import io
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from mixmatrix.matrix.events import Measured, Outcome
from mixmatrix.retries import is_disk_full


@dataclasses.dataclass(frozen=True)
class CellFolder:
    """The folder is named by the cell's identity, so that no text of the user's becomes part of a path."""

    path: Path

    @property
    def artifacts(self) -> Path:
        """The files that become the MLflow run's artifacts."""
        return self.path / "artifacts"

    @property
    def log(self) -> Path:
        return self.artifacts / "log.txt"

    @property
    def journal(self) -> Path:
        """The cell's measurements so far."""
        return self.path / "journal.jsonl"

    @property
    def checkpoint(self) -> Path:
        """The checkpoint that training resumes from."""
        return self.path / "resume.pt"

    def scoring_progress(self, rank: int) -> Path:
        """The metrics' states that a validation or a test resumes from."""
        return self.path / f"scoring-{rank}.pt"

    def saved_files(self) -> list[Path]:
        """Return the files that a later attempt can resume from."""
        return sorted(self.path.glob("*.pt"))

    @property
    def job_file(self) -> Path:
        return self.path / "job"

    def slurm_job(self) -> str | None:
        """Return the id of the cell's Slurm job, if it has one."""
        with contextlib.suppress(FileNotFoundError):
            return self.job_file.read_text()
        return None

    def lock(self) -> BaseFileLock | None:
        """Lock the folder, or return None if another command has it. The system frees a lock when its holder dies."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path.with_suffix(".lock"))
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=0)
        return lock if lock.is_locked else None

    def prepare(self) -> None:
        self.artifacts.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        self.journal.touch()

    def outcome(self) -> Outcome | None:
        """Return how the cell ended, or None if it has not."""
        try:
            saved = json.loads((self.path / "outcome.json").read_text())
        except FileNotFoundError:
            return None
        saved["notes"] = tuple(saved["notes"])
        # The first release wrote more keys, which were always empty.
        return Outcome(
            **{key: saved[key] for key in saved.keys() & {field.name for field in dataclasses.fields(Outcome)}}
        )

    def write_outcome(self, outcome: Outcome) -> None:
        """Keep the first outcome. When one node of a cell fails, the others fail after it for that reason alone."""
        if self.outcome() is None:
            write_atomically(self.path / "outcome.json", json.dumps(dataclasses.asdict(outcome)).encode())

    def reopen(self) -> None:
        """Forget the last attempt's outcome and job, and keep what the next attempt can resume from."""
        (self.path / "outcome.json").unlink(missing_ok=True)
        self.job_file.unlink(missing_ok=True)

    def remove(self) -> None:
        self.reopen()  # the outcome goes first, so that it is never found without its artifacts
        shutil.rmtree(self.path, ignore_errors=True)


class JournalWriter:
    """Appends a cell's measurements to its journal, one JSON line each. While the disk is full, they wait in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwritten = ""

    def add(self, event: Measured) -> None:
        timestamp = int(1000 * time.time())
        self.unwritten += json.dumps([event.step, event.steps, event.metrics, timestamp]) + "\n"
        try:
            self.flush()
        except OSError as error:
            if not is_disk_full(error):
                raise

    def flush(self) -> None:
        with self.path.open("a") as file:
            file.write("\n" + self.unwritten)  # the first newline ends any line that a crash cut short
        self.unwritten = ""


class JournalReader:
    """Follows a journal while it is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        self.seen: set[int] = set()

    def read_new(self) -> Iterator[tuple[Measured, int]]:
        """Yield each new measurement with its time in milliseconds. One that a resumed cell repeats is skipped."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.position)
            whole_lines = file.read().rpartition(b"\n")[0]
            self.position += len(whole_lines)
            for line in whole_lines.split(b"\n"):
                try:
                    step, steps, metrics, timestamp = json.loads(line)
                except ValueError:  # the line is empty, or was cut short
                    continue
                key = hash(repr((step, metrics)))
                if key not in self.seen:
                    self.seen.add(key)
                    yield Measured(step, steps, metrics), timestamp


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Write a file so that it holds either its old contents or its new ones, even after a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_atomically(path: Path, values: dict[Any, Any]) -> None:
    """Do `torch.save` through `write_atomically`. Torch's own file writer would hide that the disk is full."""
    import torch

    buffer = io.BytesIO()
    torch.save(values, buffer)
    write_atomically(path, buffer.getbuffer())
