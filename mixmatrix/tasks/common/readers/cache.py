"""Work on data that is done once and kept in the user's cache folder."""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from mixmatrix.cores import usable_cores
from mixmatrix.errors import UsageError
from mixmatrix.tasks.common.readers.faults import with_fault_count

Item = TypeVar("Item")

_JOURNAL_SUFFIX = ".journal"
_ITEMS_PER_STEP = 256  # items that are inspected between two entries of the journal


def cache_root() -> Path:
    return Path(os.environ.get("MIXMATRIX_CACHE") or platformdirs.user_cache_dir("mixmatrix")).expanduser().resolve()


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Build a folder of files once, such as a task's sample data or a decoded copy of the user's, and keep it.

    The folder is in the user's cache, or under `MIXMATRIX_CACHE` if that is set. It appears whole or not at all. If
    several processes ask for it at once, one builds it and the others wait.

    Args:
        kind: the name of the subfolder that holds all the folders of this sort, such as the task's name.
        key: whatever the contents depend on, as text, numbers, bytes, and tuples, lists and dicts of them. Include
            a version number to raise when `build` changes, and the `file_stamp` of any files that it reads.
        build: is given an empty folder to fill. It is not called if this kind and key have been built before.

    Returns:
        The folder.
    """
    folder = cache_root() / kind / digest(key)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # another process may have built it meanwhile
                _build_and_rename(folder, build)
    return folder


def _build_and_rename(folder: Path, build: Callable[[Path], object]) -> None:
    """Build under another name. If the build stops, its steps of `run_resumably` are kept, unless the data was bad."""
    partial = folder.with_suffix(".partial")
    if not any(partial.glob(f"*{_JOURNAL_SUFFIX}")):
        shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(exist_ok=True)
    try:
        build(partial)
    except UsageError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    partial.rename(folder)
    for journal in folder.glob(f"*{_JOURNAL_SUFFIX}"):
        journal.unlink()


def run_resumably(file: Path, steps: Iterable[Item], work: Callable[[Item, BinaryIO], Any]) -> list[Any]:
    """Return `work(step, output)` for each step, after a round trip through JSON. `work` may append to `file`.

    A journal beside the file records each finished step, so that a build which was stopped goes on from there. A line
    of the journal holds the file's size after the step, and the step's result.
    """
    journal_path = file.with_name(file.name + _JOURNAL_SUFFIX)
    with file.open("ab") as output, journal_path.open("a+b") as journal:
        # Read back the steps that an earlier build has finished, and has written in full.
        results = []
        size_on_disk = output.tell()
        output_end = journal_end = 0
        journal.seek(0)
        for line in journal:
            try:
                size, result = json.loads(line)
            except ValueError:  # this line was being written
                break
            if size > size_on_disk or not line.endswith(b"\n"):
                break
            results.append(result)
            output_end = size
            journal_end += len(line)

        # Cut off whatever follows them.
        journal.truncate(journal_end)
        journal.seek(journal_end)
        output.truncate(output_end)
        output.seek(output_end)

        for step in itertools.islice(steps, len(results), None):
            result = work(step, output)
            output.flush()
            entry = json.dumps([output.tell(), result])
            journal.write(f"{entry}\n".encode())
            journal.flush()
            results.append(json.loads(entry)[1])
    return results


def inspect_once(
    kind: str, key: object, items: Sequence[Item], inspect: Callable[[Item], Any], plural: str
) -> list[Any]:
    """Return `inspect(item)` for each item, after a round trip through JSON. It runs once for this key, on every core.

    If `inspect` raises `UsageError`, the first such fault is raised with a count of all of them, and nothing is kept.
    """

    def result_and_fault(item: Item) -> tuple[Any, str | None]:
        try:
            return inspect(item), None
        except UsageError as fault:
            return None, str(fault)

    def build(folder: Path) -> None:
        steps = with_progress(chunks(items, _ITEMS_PER_STEP), f"checking {len(items):,} {plural}")
        with ThreadPoolExecutor(usable_cores()) as threads:
            by_step = run_resumably(folder / "steps", steps, lambda step, _: list(threads.map(result_and_fault, step)))
        outcomes = list(itertools.chain.from_iterable(by_step))
        faults = [fault for _, fault in outcomes if fault]
        if faults:
            raise with_fault_count(UsageError(faults[0]), len(faults), plural)
        (folder / "found.json").write_text(json.dumps([result for result, _ in outcomes]))

    return json.loads((cached(kind, key, build) / "found.json").read_bytes())


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def digest(*values: object) -> str:
    """Return a short hash of values whose `repr` is complete: text, numbers, bytes, and lists and dicts of them."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def file_stamp(paths: Iterable[Path] | Iterable[str]) -> str:
    """Make a key for `cached` that changes when any of some files does. The files are not read.

    The time of a file's last change of status counts too, since a program can set the time of modification back.

    Args:
        paths: the files, which must exist.

    Returns:
        A hash of their paths, sizes and times. It depends on the paths, so it cannot be a `DataInfo.fingerprint`.
    """
    stamp = hashlib.sha256()
    for path in paths:
        status = os.stat(path)
        stamp.update(repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return stamp.hexdigest()


def file_digest(path: Path) -> str:
    """Return a hash of the file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yield the items, with a progress bar on standard error if that is a terminal."""
    console = Console(stderr=True)
    return track(items, escape(description), total, console=console, transient=True, disable=not console.is_terminal)
