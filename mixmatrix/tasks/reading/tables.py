"""Parquet files and Hugging Face data sets, opened as memory-mapped Arrow tables."""

import glob
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mixmatrix.errors import UsageError, one_line
from mixmatrix.tasks.reading.cache import cache_root, file_stamp
from mixmatrix.tasks.reading.sources import SPLIT_WORDS, Source, files_by_split, files_under

Table = Any  # datasets.Dataset, imported late because most runs never need it


def open_tables(source: Source) -> dict[str, Table] | None:
    """The source's tables by split, or None if it is not made of tables."""
    path = source.path
    saved = path is not None and any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    parquet = [] if path is None or saved else _parquet_files(path)
    if path is not None and not saved and not parquet:
        return None

    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    files = files_by_split(path, parquet) if path and parquet else {}
    try:
        if files:
            cache = str(cache_root() / "tables")
            return {
                split: datasets.Dataset.from_parquet([glob.escape(str(file)) for file in paths], cache_dir=cache)
                for split, paths in files.items()
            }
        loaded = datasets.load_from_disk(str(path)) if saved else datasets.load_dataset(*source.name.split(":"))
    except Exception as error:
        cause = one_line(error.__cause__ or error)
        if path is None:
            raise UsageError(
                f"{source.name} is not a local path, and the Hugging Face Hub did not provide it ({cause}); check "
                "the name, the connection, and `hf auth login` for a gated set"
            ) from error
        raise UsageError(f"the tables in {path} cannot be read ({cause}); repair or remove the broken file") from error

    named = loaded if isinstance(loaded, dict) else {"train": loaded}
    tables = {SPLIT_WORDS[name]: table for name, table in named.items() if name in SPLIT_WORDS}
    if "train" not in tables:
        raise UsageError(f"{source.name} has no train split, only {', '.join(named)}")
    return tables


def table_stamp(table: Table) -> str:
    """Changes when the table does, without reading it."""
    return file_stamp(Path(file["filename"]) for file in table.cache_files) + table._fingerprint


def choose_column(table: Table, candidates: Collection[str], given: str | None, setting: str) -> str:
    """The column that the user named in `data.SETTING`, or else the only candidate."""
    if given in table.column_names:
        return str(given)
    if given is None and len(candidates) == 1:
        return next(iter(candidates))
    problem = f"there is no column {given!r}" if given else f"cannot tell which is the {setting.replace('_', ' ')}"
    raise UsageError(f"{problem} among {', '.join(table.column_names)}; name it with --set data.{setting}=NAME")


def _parquet_files(path: Path) -> list[Path]:
    """Looks two folders deep before walking, since a folder of images can hold millions of files."""
    near = [path] if path.is_file() else (file for depth in ("", "*/") for file in path.glob(f"{depth}*.parquet"))
    return files_under(path, {".parquet"}) if any(file.suffix == ".parquet" for file in near) else []
