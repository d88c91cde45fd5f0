"""Images with boxes, from COCO's files or from tables, as checked splits."""

import functools
import io
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from mixmatrix.errors import UsageError
from mixmatrix.tasks.coco.batch import Truth
from mixmatrix.tasks.data import HOLD_OUT_EVERY, DataInfo, scored_whole
from mixmatrix.tasks.reading.cache import cached, digest, with_progress
from mixmatrix.tasks.reading.images import UNREADABLE, EncodedImages, decode
from mixmatrix.tasks.reading.sources import Source


class Listed(NamedTuple):
    """A split as its annotations describe it."""

    title: str
    images: EncodedImages
    image_ids: list[int | str]
    sizes: np.ndarray  # [n, 2]: width and height, or 0 where they are not given
    objects: np.ndarray  # [m, 8]: the image's row, then the columns of `Truth.objects`
    categories: dict[int, str]


@dataclass(frozen=True)
class AnnotatedImages:
    listed: Listed  # with its objects in the order of their images
    hashes: np.ndarray
    upright: np.ndarray  # whether the boxes were drawn on the image as turned by its EXIF tag
    rows: np.ndarray  # which of the images belong to the split

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Image.Image, Truth]:
        row = int(self.rows[index])
        image = decode(self.listed.images.read(row), upright=bool(self.upright[row]))
        objects = self.listed.objects[self._starts[row] : self._starts[row + 1], 1:]
        return image, Truth(index, self.listed.image_ids[row], *image.size, objects)

    @property
    def objects(self) -> np.ndarray:
        return self.listed.objects[np.isin(self.listed.objects[:, 0], self.rows)]

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.searchsorted(self.listed.objects[:, 0], np.arange(len(self.hashes) + 1))


def describe_annotated(
    source: Source, listings: Mapping[str, Listed], skip_corrupt: bool, notes: list[str]
) -> DataInfo:
    splits = {
        split: _checked("test" if source.is_scored_whole else split, listed, skip_corrupt, notes)
        for split, listed in listings.items()
    }
    if source.is_scored_whole:
        splits = scored_whole(splits, notes)
    elif len(splits) == 1:
        whole = splits["train"]
        if len(whole) < HOLD_OUT_EVERY:
            raise UsageError(f"{source.name} has too few images to hold a fifth out; add some, or a val split")
        held_out = np.sort(whole.rows[whole.hashes[whole.rows].argsort()][HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY])
        splits = {
            "train": replace(whole, rows=np.setdiff1d(whole.rows, held_out)),
            "val": replace(whole, rows=held_out),
        }
        notes.append("no validation split was given, so a fifth of the images is held out")

    trained_on = splits["train"].hashes[splits["train"].rows]
    for split, part in splits.items():
        if not (part.objects[:, 7] == 0).any():
            raise UsageError(
                f"the {split} split of {source.name} has no objects, crowd regions aside; add annotations to "
                f"{part.listed.title}"
            )
        if part is not splits["train"] and (copies := np.isin(part.hashes[part.rows], trained_on).sum()):
            notes.append(f"{split} images that are exact copies of training images: {copies}")

    categories = _merged_categories(listings)
    contents = {
        split: (part.hashes[part.rows].tobytes(), part.objects.tobytes()) for split, part in sorted(splits.items())
    }
    return DataInfo(
        name=source.name,
        fingerprint=digest(categories, contents),
        splits=splits,
        facts={"category_ids": list(categories), "category_names": list(categories.values())},
        notes=notes,
        sample=source.sample,
    )


def stored_sizes(images: EncodedImages) -> np.ndarray:
    """[n, 3]: each image's width and height as stored, and whether its EXIF tag swaps them. Zeros if it is corrupt."""

    def size(index: int) -> tuple[int, int, bool]:
        try:
            image = Image.open(io.BytesIO(images.read(index)))
            return *image.size, image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        except Exception:  # `verify` names it and says why
            return 0, 0, False

    def measure(folder: Path) -> None:
        np.save(folder / "sizes", [size(index) for index in with_progress(range(len(images)), "measuring images")])

    return np.load(cached("image-sizes", (1, images.stamp()), measure) / "sizes.npy")


def _checked(split: str, listed: Listed, skip_corrupt: bool, notes: list[str]) -> AnnotatedImages:
    if not len(listed.images):
        raise UsageError(f"{listed.title} lists no images")
    hashes, stored = listed.images.verify(skip_corrupt), stored_sizes(listed.images)
    readable = hashes != UNREADABLE
    if not readable.any():
        raise UsageError(f"every image of {listed.title} is corrupt, such as {listed.images.name(0)}; repair them")
    if len(corrupt := np.flatnonzero(~readable)):
        notes.append(f"corrupt {split} images left out: {len(corrupt)}, such as {listed.images.name(int(corrupt[0]))}")

    # COCO's boxes are on the pixels as stored. Labelling tools that turn a photograph record the turned size.
    as_stored = (listed.sizes == stored[:, :2]).all(1) | (listed.sizes == 0).all(1)
    upright = ~as_stored & (stored[:, 2] == 1) & (listed.sizes == stored[:, 1::-1]).all(1)
    if len(wrong := np.flatnonzero(readable & ~as_stored & ~upright)):
        row = int(wrong[0])
        raise UsageError(
            f"{listed.images.name(row)} is {stored[row, 0]} x {stored[row, 1]} pixels, and {listed.title} says "
            f"{listed.sizes[row, 0]} x {listed.sizes[row, 1]}; use the images that were annotated, or scale the boxes"
        )

    objects = listed.objects[listed.objects[:, 0].argsort(kind="stable")]
    image = objects[:, 0].astype(int)
    size = np.where(upright[:, None], stored[:, 1::-1], stored[:, :2])[image]
    if len(objects) and objects[:, 2:6].max() <= 1:
        raise UsageError(f"the boxes of {listed.title} are all within 0 to 1; they must be in pixels")
    visible = np.minimum(objects[:, 2:4] + objects[:, 4:6], size) - objects[:, 2:4].clip(min=0)
    if len(negative := np.flatnonzero((objects[:, 6] < 0) & (visible > 0).all(1))):  # the evaluator would ignore it
        raise UsageError(
            f"{listed.title} gives an object of {listed.images.name(int(image[negative[0]]))} the area "
            f"{objects[negative[0], 6]:g}; give its pixels, or leave the area out"
        )
    if len(empty := np.flatnonzero((visible <= 0).any(1) & readable[image])):
        fate = "left out" if split == "train" else "scored as given"
        example = listed.images.name(int(image[empty[0]]))
        notes.append(f"{split} boxes with no area inside their image, {fate}: {len(empty)}, such as one of {example}")
    overhang = (objects[:, 2:4] + objects[:, 4:6] > 1.1 * size + 2).any(1)[readable[image]]
    if len(overhang) and overhang.mean() > 0.1:
        raise UsageError(
            f"{overhang.mean():.0%} of the boxes of {listed.title} reach well outside their image; each must be "
            "[left, top, width, height], and not two corners"
        )
    return AnnotatedImages(listed._replace(objects=objects), hashes, upright, np.flatnonzero(readable))


def _merged_categories(listings: Mapping[str, Listed]) -> dict[int, str]:
    merged: dict[int, str] = {}
    for listed in listings.values():
        for number, typed in listed.categories.items():
            name = " ".join(unicodedata.normalize("NFC", typed).split())  # a pretrained model finds its classes by name
            if merged.setdefault(number, name) != name:
                raise UsageError(
                    f"category {number} is {name!r} in {listed.title} and {merged[number]!r} in another split; "
                    "give a category the same id everywhere"
                )
    return dict(sorted(merged.items()))
