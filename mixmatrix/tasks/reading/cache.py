"""Work on data that is done once and kept in the user's cache folder."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.markup import escape
from rich.progress import track

Item = TypeVar("Item")


def cache_root() -> Path:
    return Path(os.environ.get("MIXMATRIX_CACHE") or platformdirs.user_cache_dir("mixmatrix")).expanduser().resolve()


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills for this key. It appears whole or not at all, and is built by one process."""
    folder = cache_root() / kind / digest(key)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder


def digest(*values: object) -> str:
    """A short hash of values whose `repr` is complete: text, numbers, bytes, and lists and dicts of them."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def file_stamp(paths: Iterable[Path]) -> str:
    """Changes when any of the files does, without reading them: a key for `cached`."""
    stamp = hashlib.sha256()
    for path in paths:
        status = path.stat()
        stamp.update(repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return stamp.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, escape(description), total, console=console, transient=True, disable=not console.is_terminal)
