"""Read images that have one class each, in any supported layout, as checked splits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from mixmatrix.tasks.common.readers.cache import digest
from mixmatrix.tasks.common.readers.class_folders import ClassSplits, read_class_folders
from mixmatrix.tasks.common.readers.class_tables import read_class_tables
from mixmatrix.tasks.common.readers.faults import note_count
from mixmatrix.tasks.common.readers.holdout import division_of, final_splits
from mixmatrix.tasks.common.readers.images import EncodedImages, decode_image
from mixmatrix.tasks.common.readers.sources import Source, locate
from mixmatrix.tasks.common.readers.tables import open_tables
from mixmatrix.tasks.data import DataInfo
from mixmatrix.tasks.settings import DataSettings

_described: list[dict[tuple[Source, str], DataInfo]] = []  # has an entry for each `listing_once` that is open


class LabelledImageSettings(DataSettings):
    """The `data` section of a task that calls `describe_labelled_images`. It adds these to every task's settings.

    Attributes:
        labels: the label file of a flat validation folder, if that file is not in a usual place.
        image_column: a table's column of images, if it has several.
        label_column: a table's column of classes, if it has several.
        skip_corrupt: whether an image that cannot be decoded is left out and counted. By default it is refused.
    """

    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    skip_corrupt: bool = False


@dataclass(frozen=True)
class LabelledImages:
    """A split whose samples are an RGB image and the index of its class."""

    images: EncodedImages
    rows: np.ndarray  # which of the images belong to the split
    labels: np.ndarray  # one for each row
    hashes: np.ndarray  # of each row's file
    keys: np.ndarray  # of each row's pixels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return decode_image(self.images.read(int(self.rows[index]))), int(self.labels[index])

    @property
    def groups(self) -> np.ndarray:
        return self.keys

    def subset(self, chosen: np.ndarray) -> "LabelledImages":
        return LabelledImages(
            self.images, self.rows[chosen], self.labels[chosen], self.hashes[chosen], self.keys[chosen]
        )

    def name(self, index: int) -> str:
        return self.images.name(int(self.rows[index]))


def describe_labelled_images(
    data: LabelledImageSettings, sample_name: str = "sample images", build_sample: Callable[[], Path] | None = None
) -> DataInfo:
    """Find, check and split a data set of images with one class each, as the task `imagenet` does.

    A task's `TaskData.describe` can return the result as it is. The data may be class folders, with or without splits,
    or Parquet files, or a data set on the Hugging Face Hub. Every image is decoded once to check it. If the data has
    no splits, a part is held out. An image that is in two splits is not trained on.

    Args:
        data: the task's `settings.data`, whose `path` says where the images are.
        sample_name: the name of the task's sample data in reports.
        build_sample: returns a folder of sample data, usually from `cached`. It is called only if there is no
            `data.path` and the preset sets `data.sample`.

    Returns:
        The data. A sample is a PIL image in RGB with the index of its class, and `facts["classes"]` has their names.

    Raises:
        UsageError: if the data is missing, is in no known layout, or has an image that cannot be decoded.
    """
    source = locate(data, sample_name, build_sample)
    if not _described:
        return _describe(source, data)
    key = source, repr(data)
    if key not in _described[-1]:
        _described[-1][key] = _describe(source, data)
    info = _described[-1][key]
    return replace(info, splits=dict(info.splits), facts=dict(info.facts), notes=list(info.notes))


@contextmanager
def listing_once() -> Iterator[None]:
    """Inside, each folder of images is listed once, however many columns use it. Afterwards a change is noticed."""
    _described.append({})
    try:
        yield
    finally:
        _described.pop()


def _describe(source: Source, data: LabelledImageSettings) -> DataInfo:
    notes: list[str] = []
    classes, unchecked = _read_source(source, data, notes)

    # Check the images, and sort them by content, so that file names and row order do not change the batches.
    given = {}
    for split, (images, labels) in unchecked.items():
        checks = images.verify(split, data.skip_corrupt, notes)
        samples = LabelledImages(images, np.arange(len(images)), labels, checks.hashes, checks.keys)
        order = np.lexsort((checks.hashes, labels))
        given[split] = samples.subset(order[checks.readable[order]])

    splits = final_splits(given, data, notes, "images", released=lambda part: np.arange(len(part)) % 5 == 4)
    untrained = np.setdiff1d(np.concatenate([part.labels for part in splits.values()]), splits["train"].labels)
    note_count(notes, "classes with no training image", [classes[label] for label in untrained])

    contents = {split: (part.hashes.tobytes(), part.labels.tobytes()) for split, part in sorted(splits.items())}
    return DataInfo(
        name=source.name,
        fingerprint=digest(len(classes), contents),
        splits=splits,
        facts={"classes": classes},
        notes=notes,
        sample=source.sample,
        division=division_of(given, data),
        training_keys=splits["train"].keys,
    )


def _read_source(source: Source, data: LabelledImageSettings, notes: list[str]) -> ClassSplits:
    tables = open_tables(source, notes, data._as_released)
    if tables is not None:
        return read_class_tables(tables, source, data.image_column, data.label_column, data, notes)
    assert source.path is not None
    return read_class_folders(source.path, data.labels, data, notes)
