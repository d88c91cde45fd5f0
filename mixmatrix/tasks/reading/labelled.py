"""Images with a class each, from any supported layout, as checked splits."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from mixmatrix.tasks.data import HOLD_OUT_EVERY, DataInfo, scored_whole
from mixmatrix.tasks.reading.cache import digest
from mixmatrix.tasks.reading.class_folders import Found, read_class_folders
from mixmatrix.tasks.reading.class_tables import read_class_tables
from mixmatrix.tasks.reading.images import UNREADABLE, EncodedImages, decode
from mixmatrix.tasks.reading.sources import Source
from mixmatrix.tasks.reading.tables import open_tables
from mixmatrix.tasks.settings import DataSettings


class LabelledImageSettings(DataSettings):
    labels: str | None = None  # the label file of a flat validation folder, if it is not in a usual place
    image_column: str | None = None
    label_column: str | None = None
    skip_corrupt: bool = False


@dataclass(frozen=True)
class LabelledImages:
    images: EncodedImages
    rows: np.ndarray  # which of the images belong to the split
    labels: np.ndarray  # one for each row
    hashes: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return decode(self.images.read(int(self.rows[index]))), int(self.labels[index])

    def subset(self, chosen: np.ndarray) -> "LabelledImages":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen], hashes=self.hashes[chosen])


def describe_labelled_images(source: Source, data: LabelledImageSettings) -> DataInfo:
    found = _find(source, data)
    notes, splits = list(found.notes), {}
    for split, (images, labels) in found.splits.items():
        hashes = images.verify(data.skip_corrupt)
        # Sorted by content, so that file names and row order change neither the batches nor the hold-out.
        order = np.lexsort((hashes, labels))
        splits[split] = LabelledImages(images, order, labels[order], hashes[order]).subset(hashes[order] != UNREADABLE)
        if len(corrupt := np.flatnonzero(hashes == UNREADABLE)):
            notes.append(f"corrupt {split} images left out: {len(corrupt)}, such as {images.name(int(corrupt[0]))}")

    if source.is_scored_whole:
        splits = scored_whole(splits, notes)
    elif len(splits) == 1:
        everything = splits["train"]
        held_out = np.arange(1, len(everything) + 1) % HOLD_OUT_EVERY == 0
        splits = {"train": everything.subset(~held_out), "val": everything.subset(held_out)}
        notes.append("no validation split was given, so a fifth of each class is held out")
    for split, part in sorted(splits.items()):
        if part is not splits["train"] and (copies := np.isin(part.hashes, splits["train"].hashes).sum()):
            notes.append(f"{split} images that are exact copies of training images: {copies}")

    contents = {split: (part.hashes.tobytes(), part.labels.tobytes()) for split, part in sorted(splits.items())}
    return DataInfo(
        name=source.name,
        fingerprint=digest(len(found.classes), contents),
        splits=splits,
        facts={"classes": found.classes},
        notes=notes,
        sample=source.sample,
    )


def _find(source: Source, data: LabelledImageSettings) -> Found:
    if (tables := open_tables(source)) is not None:
        return read_class_tables(tables, source, data.image_column, data.label_column, data.encoding)
    assert source.path is not None
    return read_class_folders(source.path, data.labels, data.encoding)
