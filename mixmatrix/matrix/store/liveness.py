"""Find out whether anything is still working on an open run, and close the runs that a dead command has left open."""

import contextlib
import re
import time
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from mixmatrix.errors import UsageError
from mixmatrix.matrix.cell.folder import CellFolder, write_atomically
from mixmatrix.matrix.events import CUT_OFF
from mixmatrix.matrix.executors.slurm import has_live_job
from mixmatrix.matrix.store.connection import Store
from mixmatrix.matrix.store.records import GOES_ON, MLFLOW_STATUS, NOTE_TAG, RESUMABLE, TAG

WORK = f"{TAG}work"  # the id and the path of the work folder of the command that writes the run
HEARTBEAT = f"{TAG}heartbeat"  # the time of that command's last sign of life
HEARTBEAT_SECONDS = 60
DEAD_AFTER_SECONDS = 900  # without a heartbeat


def is_running(run: Any) -> bool:
    """Return whether a run says that it is running. `is_alive` finds out whether that is true."""
    return run.data.tags.get(f"{TAG}status") == "running"


def is_alive(store: Store, run: Any, own_folder: CellFolder | None = None) -> bool:
    """Return whether a command or a Slurm job is working on the run.

    The lock of the run's folder tells, if that folder can be seen from here. Otherwise the run's heartbeat tells.

    Args:
        own_folder: a folder that the caller itself has locked.
    """
    folder = _folder_of(store, run)
    if folder is None:
        last_heartbeat = float(run.data.tags.get(HEARTBEAT, run.info.start_time / 1000))
        return time.time() - last_heartbeat < DEAD_AFTER_SECONDS
    if folder == own_folder:
        return False
    lock = folder.lock()
    if lock is None:
        return True
    lock.release()
    return has_live_job(folder)


def close_dead_runs(store: Store) -> None:
    """Mark the runs that nothing is working on as interrupted. A read-only store is left as it is."""
    for found in store.runs(store.matrix_ids(), status="RUNNING"):
        with contextlib.suppress(OSError, UsageError), store.without_retries():
            if f"{TAG}identity" not in found.data.tags or is_alive(store, found):
                continue
            run = store.client.get_run(found.info.run_id)  # it may have ended since the search
            if is_running(run):
                reason = f"{CUT_OFF}; {GOES_ON}"
                tags = {f"{TAG}status": "interrupted", f"{TAG}reason": reason, RESUMABLE: "true", NOTE_TAG: reason}
                store.set_tags(run.info.run_id, tags)
            store.client.set_terminated(run.info.run_id, MLFLOW_STATUS.get(run.data.tags[f"{TAG}status"], "KILLED"))


def work_tag(store: Store) -> str:
    """Return the work folder's id and path. The id is needed because one path is another folder on another machine."""
    id_file = store.work / "id"
    if not id_file.exists():
        store.work.mkdir(parents=True, exist_ok=True)
        with FileLock(store.work / "id.lock"):
            if not id_file.exists():
                write_atomically(id_file, uuid.uuid4().hex.encode())
    return f"{id_file.read_text()} {store.work}"


def _folder_of(store: Store, run: Any) -> CellFolder | None:
    """Return the folder of a run's cell, if the run's work folder can be seen from here."""
    identity = run.data.tags[f"{TAG}identity"]
    work_id, _, work_path = run.data.tags.get(WORK, "").partition(" ")
    if not work_id or not re.fullmatch("[0-9a-f]+", identity):
        return None
    for work in (store.work, Path(work_path)):
        with contextlib.suppress(OSError):
            if (work / "id").read_text() == work_id:
                return CellFolder(work / identity)
    return None
