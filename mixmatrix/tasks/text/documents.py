"""Text files, JSON Lines and tables as streams of text, which are never held in memory whole."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from mixmatrix.errors import UsageError
from mixmatrix.tasks.reading.cache import file_stamp
from mixmatrix.tasks.reading.faults import counted
from mixmatrix.tasks.reading.sources import Source, files_by_split, files_under, wrong_encoding
from mixmatrix.tasks.reading.tables import Table, choose_column, open_tables, table_stamp
from mixmatrix.tasks.text.settings import CorpusSettings

JSON_LINES = {".jsonl", ".ndjson", ".json"}
PLAIN_TEXT = {".txt", ".text", ".md", ".rst", ".raw", ".tokens"}
_ABOUT_THE_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
_PIECE = 1 << 20  # characters


class Piece(NamedTuple):
    text: str
    starts_document: bool


class Corpus(NamedTuple):
    splits: dict[str, Callable[[], Iterator[Piece]]]  # each call reads the split again
    stamp: object  # changes when the text does
    notes: tuple[str, ...] = ()


def open_corpus(source: Source, data: CorpusSettings) -> Corpus:
    """Each file of plain text is one document, and so is each row of a table or of JSON Lines."""
    if (tables := open_tables(source)) is not None:
        return Corpus(
            {split: functools.partial(_table_pieces, table, data.text_column) for split, table in tables.items()},
            {split: table_stamp(table) for split, table in tables.items()},
        )
    root = source.path
    assert root is not None
    found = [path for path in files_under(root) if path == root or path.stem.lower() not in _ABOUT_THE_DATA]
    files = [path for path in found if path == root or path.suffix.lower() in JSON_LINES | PLAIN_TEXT]
    others = sorted(set(found) - set(files))
    if not files:
        raise UsageError(f"{root} holds no text; expected .txt, .jsonl or .parquet files, or .bin or .npy token shards")
    groups = files_by_split(root, files)
    return Corpus(
        {split: functools.partial(_file_pieces, paths, files, data) for split, paths in groups.items()},
        {split: file_stamp(paths) for split, paths in groups.items()},
        (f"files passed over as not being text: {len(others)}, such as {others[0].name}",) if others else (),
    )


def _table_pieces(table: Table, column: str | None) -> Iterator[Piece]:
    strings = [field.name for field in table.data.schema if str(field.type).endswith("string")]
    column = choose_column(table, ["text"] if "text" in strings else strings, column, "text_column")
    if column not in strings:
        raise UsageError(f"the column {column!r} does not hold text; name another with --set data.text_column=NAME")
    for batch in table.select_columns(column).iter(1000):
        yield from (Piece(text, True) for text in batch[column] if text)


def _file_pieces(paths: list[Path], every_file: list[Path], data: CorpusSettings) -> Iterator[Piece]:
    for path in paths:
        for piece in _pieces_or_faults(path, data):
            if isinstance(piece, UsageError):
                found = (each for file in every_file for each in _pieces_or_faults(file, data))
                raise counted(piece, sum(isinstance(each, UsageError) for each in found), "documents")
            yield piece


def _pieces_or_faults(path: Path, data: CorpusSettings) -> Iterator[Piece | UsageError]:
    try:
        with path.open(encoding=data.encoding) as file:
            if path.suffix.lower() in JSON_LINES:
                for number, line in enumerate(file, 1):
                    try:
                        if text := _row_text(line, f"{path}, line {number}", data):
                            yield Piece(text, True)
                    except UsageError as fault:
                        yield fault
                return
            # Cut at line ends, where a tokenizer would cut anyway.
            for number, text in enumerate(iter(lambda: file.read(_PIECE) + file.readline(_PIECE), "")):
                if "\0" in text:  # binary, or UTF-16 with no byte-order mark
                    raise UnicodeError
                yield Piece(text, number == 0)
    except UnicodeError:
        yield wrong_encoding(path, data.encoding)


def _row_text(line: str, place: str, data: CorpusSettings) -> str:
    if not line.strip():
        return ""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{place} is not JSON; each line must be one object, such as {{"text": "..."}}') from error
    key = data.text_column or "text"
    if isinstance(row, dict) and row.get(key, "") is None:
        return ""
    if not isinstance(row, dict) or not isinstance(row.get(key), str):
        has = f", only {', '.join(row)}" if isinstance(row, dict) and row and key not in row else ""
        raise UsageError(f"{place} has no text under {key!r}{has}; name the field with --set data.text_column=NAME")
    try:
        row[key].encode()
    except UnicodeError as error:
        raise UsageError(f"{place} has half of a surrogate pair, which is no character; remove it") from error
    return row[key]
