"""Transcribed lines, from any supported layout, as checked splits."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from mixmatrix.errors import UsageError
from mixmatrix.tasks.data import HOLD_OUT_EVERY, DataInfo, scored_whole
from mixmatrix.tasks.handwriting.layouts import find_lines
from mixmatrix.tasks.handwriting.lines import Lines, Place
from mixmatrix.tasks.handwriting.settings import FRAME, HandwritingSettings
from mixmatrix.tasks.handwriting.transcripts import frames_needed
from mixmatrix.tasks.reading.cache import cached, digest, with_progress
from mixmatrix.tasks.reading.faults import count
from mixmatrix.tasks.reading.images import UNREADABLE, EncodedImages, decode
from mixmatrix.tasks.reading.sources import Source


class Line(NamedTuple):
    """Lines sort by content, so that neither file names nor the order of rows change the batches."""

    image_hash: int
    text: str
    place: Place
    size: tuple[int, int]
    row: int  # among the images


@dataclass(frozen=True)
class LineSamples:
    images: EncodedImages
    samples: list[tuple[Line, ...]]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[list[Image.Image], str]:
        return [decode(self.images.read(line.row), "L") for line in self.samples[index]], self.text(index)

    def text(self, index: int) -> str:
        return " ".join(line.text for line in self.samples[index])

    def name(self, index: int) -> str:
        return self.images.name(self.samples[index][0].row)


def describe_lines(source: Source, settings: HandwritingSettings) -> DataInfo:
    notes: list[str] = []
    found = find_lines(source, settings.data, notes)
    lines = {split: _usable(part, split, settings.data.skip_corrupt, notes) for split, part in found.items()}
    if "test" in found and found["test"].texts and not any(found["test"].texts):
        del lines["test"]
        notes.append("the test lines have no transcripts, and are not scored")
    for split in ("train", *lines):
        if not lines.get(split):
            raise UsageError(f"{source.name} has no {split} line with both an image and a transcript")
    if source.is_scored_whole:
        lines, found["test"] = scored_whole(lines, notes), found["train"]
    elif len(lines) == 1:
        lines["train"], lines["val"] = _hold_out(lines["train"], notes)
        found["val"] = found["train"]

    splits: dict[str, LineSamples] = {
        split: LineSamples(found[split].images, _joined(lines[split], settings.data.lines))
        for split in ("train", "val", "test")
        if split in lines
    }
    alphabet = sorted({character for index in range(len(splits["train"])) for character in splits["train"].text(index)})
    for split, samples in splits.items():
        if split != "train" or not source.is_scored_whole:
            _count_too_long(samples, split, settings, notes)
        if lines[split] is not lines["train"]:
            _compare_with_training(samples, split, lines["train"], set(alphabet), notes)
    if settings.data.lines > 1:
        _note_joining(source, splits["train"], settings.data.lines, notes)
    if settings.train.keep_best and len(splits) < 3:
        notes.append("the last weights are scored: keeping the best needs both a validation and a test split")

    contents = {split: [[line[:2] for line in sample] for sample in part.samples] for split, part in splits.items()}
    return DataInfo(
        name=source.name,
        fingerprint=digest(contents),
        splits=splits,
        facts={"alphabet": alphabet},
        notes=notes,
        sample=source.sample,
    )


def _usable(found: Lines, split: str, skip_corrupt: bool, notes: list[str]) -> list[Line]:
    images, texts, places = found
    hashes = images.verify(skip_corrupt).tolist()
    sizes = _sizes(images, hashes)
    rows = range(len(images))
    count(notes, f"corrupt {split} images left out", [images.name(row) for row in rows if hashes[row] == UNREADABLE])
    empty = [images.name(row) for row in rows if not texts[row]]
    count(notes, f"{split} lines left out because the transcript is empty", empty)
    lines = (Line(hashes[row], texts[row], places[row], tuple(sizes[row]), row) for row in rows)
    return sorted(line for line in lines if line.text and line.image_hash != UNREADABLE)


def _sizes(images: EncodedImages, hashes: list[int]) -> list:
    """Width and height as shown, which for a photograph may not be those in its header."""

    def measure() -> list[tuple[int, int]]:
        rows = with_progress(range(len(hashes)), f"measuring {len(hashes):,} lines")
        return [(0, 0) if hashes[row] == UNREADABLE else decode(images.read(row), "L").size for row in rows]

    folder = cached("line-sizes", (1, hashes), lambda out: np.save(out / "sizes", measure()))
    return np.load(folder / "sizes.npy").tolist()


def _by_page(lines: list[Line]) -> list[list[Line]]:
    pages = defaultdict(list)
    for line in lines:
        pages[line.place.page].append(line)
    return list(pages.values())


def _hold_out(lines: list[Line], notes: list[str]) -> tuple[list[Line], list[Line]]:
    """About a fifth, in whole pages if there are several: a page has one writer, whom training should not meet."""
    pages = _by_page(lines)
    by_page = 1 < len(pages) < len(lines)
    groups = pages if by_page else [[line] for line in lines]
    held: list[list[Line]] = []
    wanted = len(lines) / HOLD_OUT_EVERY
    for group in groups:
        if len(group) < 2 * wanted:  # taking it comes nearer to a fifth than leaving it
            held.append(group)
            wanted -= len(group)
    held = held or [min(groups, key=len)]
    val = set(itertools.chain(*held))
    how = f"as {len(held)} of {len(groups)} pages" if by_page else "singly, so training may have met their writers"
    notes.append(f"no validation split was given, so {len(val)} of {len(lines)} lines are held out, {how}")
    return [line for line in lines if line not in val], sorted(val)


def _joined(lines: list[Line], most: int) -> list[tuple[Line, ...]]:
    """Each line is in one sample, so the last of a page may be short."""
    pages = [sorted(page, key=lambda line: line.place) for page in _by_page(lines)]
    return sorted(tuple(page[start : start + most]) for page in pages for start in range(0, len(page), most))


def _note_joining(source: Source, train: LineSamples, most: int, notes: list[str]) -> None:
    lines = sum(map(len, train.samples))
    if lines == len(train):
        raise UsageError(
            f"data.lines={most} joins the lines of a page, and no two in {source.name} share one; name the images "
            "PAGE-NUMBER, or give a column of pages with --set data.page_column=NAME"
        )
    notes.append(f"lines are joined side by side, {lines / len(train):.1f} to a sample, which is no paper's protocol")


def _count_too_long(samples: LineSamples, split: str, settings: HandwritingSettings, notes: list[str]) -> None:
    model, too_long = settings.model, []
    for index, sample in enumerate(samples.samples):
        frames = model.sample_width([model.scaled_width(*line.size) for line in sample], settings.data.lines) // FRAME
        if (needed := frames_needed(samples.text(index))) > frames:
            too_long.append(f"{samples.name(index)} (needs {needed}, has {frames})")
    if split == "train" and too_long and len(too_long) == len(samples):
        raise UsageError(
            f"every training transcript is too long for its line's frames, such as {too_long[0]}; raise model.height "
            "and model.width, and check that each image is one line"
        )
    fate = "add nothing to the loss" if split == "train" else "are scored with their errors"
    count(notes, f"{split} transcripts that are too long for their frames, and {fate}", too_long)


def _compare_with_training(
    samples: LineSamples, split: str, train: list[Line], alphabet: set[str], notes: list[str]
) -> None:
    unseen = {index: new for index in range(len(samples)) if (new := set(samples.text(index)) - alphabet)}
    examples = [f"{min(new)!r} in {samples.name(index)}" for index, new in unseen.items()]
    count(notes, f"{split} transcripts with characters unseen in training, which count as errors", examples)
    known = {line.image_hash for line in train}
    copies = [samples.images.name(line.row) for line in itertools.chain(*samples.samples) if line.image_hash in known]
    count(notes, f"{split} images that are exact copies of training images", copies)
