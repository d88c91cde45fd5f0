"""What Slurm has in its queue."""

import contextlib
import subprocess
import time

from mixmatrix.matrix.work.folder import CellFolder


def slurm(*command: str) -> str | None:
    """What the command printed, or None if Slurm did not answer."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def queued_jobs() -> dict[str, str] | None:
    """The state of each job that has not ended, by its id."""
    listed = slurm("squeue", "--noheader", "--array", "--all", "--format=%i %T")
    return None if listed is None else dict(line.split() for line in listed.splitlines())


def job_of(folder: CellFolder) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return folder.job.read_text()
    return None


def has_live_job(folder: CellFolder) -> bool:
    """Where Slurm cannot be asked, a job without an outcome counts as alive for a day after its last sign of life."""
    if (job := job_of(folder)) is None or folder.outcome() is not None:
        return False
    if (queued := queued_jobs()) is None:
        return time.time() - max(path.stat().st_mtime for path in (folder.job, folder.journal)) < 86400
    return job in queued
