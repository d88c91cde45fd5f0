"""Keep the work folder's size bounded."""

import contextlib

from mixmatrix.matrix.records import CURRENT, RESUMABLE, TAG
from mixmatrix.matrix.store import Store
from mixmatrix.matrix.work.folder import CellFolder
from mixmatrix.matrix.work.queue import has_live_job

MOST_SPARE = 10


def tidy(store: Store) -> None:
    """A cell's folder stays while a current run can go on from it. Of the others, the newest few stay."""
    resumable = store.runs(store.matrix_ids(), f"tags.`{RESUMABLE}` = 'true' and tags.`{CURRENT}` = 'true'")
    needed = {run.data.tags[f"{TAG}identity"] for run in resumable}
    changed = {}
    for path in store.work.glob("[0-9a-f]" * 16):
        with contextlib.suppress(FileNotFoundError):  # another command has just finished with it
            changed[path] = path.stat().st_mtime
    spare = sorted((path for path in changed if path.name not in needed), key=changed.__getitem__)
    for folder in map(CellFolder, spare[:-MOST_SPARE]):
        if lock := folder.claim():
            if folder.outcome() is None and not has_live_job(folder):
                folder.remove()
            lock.release()
