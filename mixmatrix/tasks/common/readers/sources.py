"""Where a task's data is, and how its files are found."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from mixmatrix.errors import UsageError
from mixmatrix.tasks.settings import DataSettings

METADATA_STEMS = {"readme", "license", "licence", "dataset_info", "dataset_infos"}  # of files that describe the data
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(:[\w.-]+)?")
_DATA_SUFFIXES = {".txt", ".jsonl", ".parquet", ".csv", ".tsv", ".bin", ".npy", ".json"}
_ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz", ".7z", ".rar"}


@dataclass(frozen=True)
class Source:
    """A folder or a file of the user's, a data set on the Hugging Face Hub, or a task's sample data."""

    name: str
    path: Path | None  # None for a data set on the Hub, whose id is `name`
    sample: bool = False


def locate(data: DataSettings, sample_name: str = "", build_sample: Callable[[], Path] | None = None) -> Source:
    """Return the source that `data.path` names, or else the task's sample data if the preset asks for that."""
    if data.path is None:
        if not data.sample or build_sample is None:
            raise UsageError("this preset has no data of its own; say where yours is with --data TASK=PATH")
        return Source(sample_name, build_sample(), sample=True)
    path = Path(os.path.abspath(os.path.expanduser(data.path)))
    if path.is_file() and path.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise UsageError(f"{path} is packed; unpack it, and give what it holds")
    if path.exists():
        return Source(path.name, path)
    hub = _HUB_ID.fullmatch(data.path)
    if hub and not Path(hub["owner"]).exists() and path.suffix not in _DATA_SUFFIXES:
        return Source(data.path, None)
    raise UsageError(
        f"{path} does not exist; give a folder, a file or, if the task reads the Hugging Face Hub, OWNER/NAME"
    )


def is_hidden(name: str) -> bool:
    """Return whether this is something that an operating system, an archiver or a notebook leaves among the data."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def visible_entries(folder: Path) -> list[Path]:
    """Return a folder's files and subfolders in sorted order, without the hidden ones."""
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def files_under(root: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Return the visible files at any depth below a folder in sorted order, or `root` itself if it is a file."""
    files = []
    if root.is_file():
        files.append(root)
    else:
        for folder, subfolders, names in os.walk(root, onerror=_refuse_unreadable, followlinks=True):
            subfolders[:] = [name for name in subfolders if not is_hidden(name)]
            parent = Path(folder)
            files += [parent / name for name in names if not is_hidden(name)]
    return sorted((path for path in files if suffixes is None or path.suffix.lower() in suffixes), key=str)


def find_file(folder: Path, name: str) -> Path:
    """Return `folder / name` as the disk spells it, since macOS stores accents decomposed. It may not exist."""
    if name.isascii() or os.path.exists(folder / name):
        return folder / name
    path = folder
    for part in Path(name).parts:
        spellings = [path / part, *(path / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))]
        path = next(filter(os.path.exists, spellings), spellings[0])
    return path


def find_listed(folder: Path, name: str) -> Path:
    """Do what `find_file` does for a name from a user's list, which may have either kind of slash."""
    return Path(os.path.normpath(find_file(folder, name.replace("\\", "/"))))


def known_spelling(name: str, known: Collection[str]) -> str:
    """Return the known name that differs from `name` only in how its accents are stored, or else `name`."""
    if name in known:
        return name
    composed = unicodedata.normalize("NFC", name)
    return next((other for other in known if unicodedata.normalize("NFC", other) == composed), name)


def _refuse_unreadable(error: OSError) -> None:
    raise UsageError(f"{error.filename} cannot be read: {error.strerror}")
