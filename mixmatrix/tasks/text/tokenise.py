"""Tokenise a corpus once, into the cache. Splits are cut in the text, so every tokenizer is scored on the same."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mixmatrix.tasks.reading.cache import cached, digest, file_digest, with_progress
from mixmatrix.tasks.text.documents import Corpus, Piece
from mixmatrix.tasks.text.settings import CorpusSettings
from mixmatrix.tasks.text.tokenizer import Tokenizer
from mixmatrix.tasks.text.tokens import Shard, Tokenised, token_type

VERSION = 1
HELD_OUT = 0.1
_BATCH = 4 << 20  # characters handed to the tokenizer at once


def tokenise(corpus: Corpus, tokenizer: Tokenizer, data: CorpusSettings) -> Tokenised:
    dtype = token_type(tokenizer.size)
    key = (VERSION, corpus.stamp, tokenizer.fingerprint, data.text_column, data.encoding, data.eval_bytes)
    folder = cached("tokens", key, lambda out: _write_corpus(corpus, tokenizer, data.eval_bytes, dtype, out))
    record = json.loads((folder / "record.json").read_bytes())
    splits = {split: [Shard(folder / f"{split}.bin", dtype, 0, count)] for split, count in record["tokens"].items()}
    return Tokenised(splits, record["bytes"], record["fingerprint"], [*corpus.notes, *record["notes"]])


def _write_corpus(corpus: Corpus, tokenizer: Tokenizer, limit: int, dtype: str, folder: Path) -> None:
    train, notes = corpus.splits["train"], []
    if len(corpus.splits) == 1:
        total = _size(train())
        cut = total - min(int(HELD_OUT * total), limit)
        streams = {"train": _between(train(), 0, cut), "val": _between(train(), cut, total)}
        notes.append(f"no validation split was given, so the last {total - cut:,} bytes are held out")
    else:
        streams = {"train": train()}
        for split in sorted(corpus.splits.keys() - {"train"}):
            streams[split] = _between(corpus.splits[split](), 0, limit)
            if _size(_between(corpus.splits[split](), limit, limit + 4)):
                notes.append(f"only the first {limit:,} bytes of {split} are scored (data.eval_bytes)")

    tokens, sizes, lossy = {}, {}, False
    for split, pieces in streams.items():
        tokens[split] = sizes[split] = 0
        with (folder / f"{split}.bin").open("wb") as file:
            for batch in with_progress(_batches(pieces), f"tokenising {split}"):
                for piece, encoded in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
                    opening = [tokenizer.end_of_text] if piece.starts_document or not tokens[split] else []
                    file.write(np.array(opening, dtype).tobytes() + encoded.astype(dtype).tobytes())
                    tokens[split] += len(opening) + len(encoded)
                    sizes[split] += len(piece.text.encode())
                    lossy = lossy or (split != "train" and tokenizer.decode(encoded.tolist()) != piece.text)
    if lossy:
        notes.append("the tokenizer does not give the text back exactly, so its bits per byte flatter the model")

    del sizes["train"]
    fingerprint = digest(tokenizer.size, sizes, {split: file_digest(folder / f"{split}.bin") for split in streams})
    record = {"tokens": tokens, "bytes": sizes, "fingerprint": fingerprint, "notes": notes}
    (folder / "record.json").write_text(json.dumps(record))


def _size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece.text.encode()) for piece in pieces)


def _between(pieces: Iterable[Piece], start: int, stop: int) -> Iterator[Piece]:
    """The characters whose last byte is in [start, stop)."""
    position = 0
    for piece in pieces:
        if position >= stop:
            return
        data = piece.text.encode()
        if position + len(data) > start:
            first, last = (len(data[: max(at - position, 0)].decode(errors="ignore")) for at in (start, stop))
            if first < last:
                yield Piece(piece.text[first:last], piece.starts_document and first == 0)
        position += len(data)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
