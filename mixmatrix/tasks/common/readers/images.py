"""Decode the images in files or in a table, and check all of them once."""

import io
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from mixmatrix.errors import UsageError, one_line
from mixmatrix.tasks.common.readers.cache import file_stamp, inspect_once
from mixmatrix.tasks.common.readers.faults import note_count
from mixmatrix.tasks.common.readers.holdout import content_key
from mixmatrix.tasks.common.readers.tables import Table, choose_column, table_stamp

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"}
# What turns the stored pixels into the displayed image, for each of EXIF's orientations but the upright 1.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Opening a tiny image takes longer than training on it, so the first few thousand stay decoded: 200 MB at most.
_TINY_PIXELS = 64 * 80
_MAX_DECODED = 10_000
_decoded: dict[tuple[int, str], Image.Image] = {}

warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # it warns of damaged EXIF data
TiffImagePlugin.READ_LIBTIFF = True  # Pillow's own reader garbles 16-bit colour that is stored one band after another


def decode_image(data: bytes, mode: str = "RGB") -> Image.Image:
    """Return the image as a viewer shows it: on white where it is transparent, with 8 bits a channel, and upright."""
    key = (hash(data), mode)
    if key in _decoded:
        return _decoded[key].copy()
    image = _as_displayed(_open(data), mode)
    if image.width * image.height <= _TINY_PIXELS and len(_decoded) < _MAX_DECODED:
        _decoded[key] = image.copy()
    return image


def open_image(given: str | os.PathLike[str] | bytes | Image.Image, mode: str = "RGB") -> Image.Image:
    """Do what `decode_image` does for an image that a user gives, as a path, a file's contents or a PIL image."""
    if isinstance(given, Image.Image):
        return _as_displayed(given, mode).copy()
    try:
        return decode_image(given if isinstance(given, bytes) else Path(given).expanduser().read_bytes(), mode)
    except Exception as error:
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else f"this {type(given).__name__}"
        raise UsageError(f"{name} cannot be read as an image ({_describe_fault(error)})") from error


def _describe_fault(error: Exception) -> str:
    """Return the cause of a failed decoding. Pillow's decoders raise many kinds of exception."""
    return "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else one_line(error)


def _open(data: bytes) -> Image.Image:
    """Open an encoded image. Pillow gives up on a file with damaged EXIF data, so that data is then hidden from it."""
    try:
        return Image.open(io.BytesIO(data))
    except Exception:
        png_start = data.find(b"eXIf") if data.startswith(b"\x89PNG") else -1
        jpeg_start = data.find(b"Exif")
        if png_start > 0:  # cut the chunk out: its length, name, contents and checksum
            png_stop = png_start + int.from_bytes(data[png_start - 4 : png_start]) + 8
            hidden = data[: png_start - 4] + data[png_stop:]
            exif = data[png_start + 4 : png_stop - 4]
        elif jpeg_start > 0:  # rename the segment
            hidden = data.replace(b"Exif", b"none", 1)
            exif = data[jpeg_start : jpeg_start + 2**16]
        else:
            raise
    image = Image.open(io.BytesIO(hidden))
    image.info.setdefault("exif", exif)  # its orientation may still be legible
    return image


def _as_displayed(opened: Image.Image, mode: str) -> Image.Image:
    opened.load()
    image = _with_eight_bits(opened)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "LAB" and mode != "LAB":  # Pillow converts it only to RGB
        image = image.convert("RGB")
    if image.mode != mode:
        image = image.convert(mode)
    orientation = _orientation(opened)
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
        image.info = {}  # or it would be turned again
    return image


def _orientation(loaded: Image.Image) -> int:
    """Return the EXIF orientation. That of a TIFF is 1, since Pillow has turned it as it loaded."""
    if loaded.format == "PNG" and not loaded.info:  # it has no metadata to look in
        return 1
    try:
        orientation = loaded.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows the pixels as they are stored if the EXIF data is damaged
        return 1
    return int(orientation) if orientation in tuple(_EXIF_TRANSPOSES) else 1


def _with_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of more than 8 bits down to 8. Pillow does that itself for colour, but it clips grey."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})  # only a TIFF has them
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    if bits == 16 and tags.get(ExifTags.Base.SampleFormat) == (2,):  # it is signed
        pixels = pixels + 2**15
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(f"its 32-bit pixels are not within 0 to {white:,}, so they have no known range")
    grey = (pixels * 255).round() if image.mode == "F" else pixels >> (white.bit_length() - 8)
    if image.mode != "F" and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white
        grey = 255 - grey
    transparent = image.info.get("transparency")
    if transparent is not None:
        grey = np.where(pixels == transparent, 255, grey)
    return Image.fromarray(grey.astype(np.uint8))


class ImageChecks(NamedTuple):
    """What decoding has shown of each image. A corrupt one has zeros."""

    hashes: np.ndarray  # of the files
    keys: np.ndarray  # of the displayed pixels, so that a copy is recognised under other metadata or in another format
    sizes: np.ndarray  # [n, 2]: the displayed width and height
    orientations: np.ndarray  # EXIF's, from 1 to 8

    @property
    def readable(self) -> np.ndarray:
        return self.hashes != 0


class EncodedImages(ABC):
    """A numbered list of images that stay on disk."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> bytes:
        """Return an image's encoded bytes."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Return what messages call an image."""

    @abstractmethod
    def stamp(self) -> str:
        """Return a cache key that changes when any of the images does."""

    def verify(self, split: str, skip_corrupt: bool, notes: list[str]) -> ImageChecks:
        """Decode every image, once for all runs. A corrupt one is refused, or with `skip_corrupt` it is noted."""
        results = inspect_once("images", (2, self.stamp()), range(len(self)), self._check, "images")
        # A fault is never taken from the cache, since its cause may have passed.
        results = [self._check(index) if isinstance(result, str) else result for index, result in enumerate(results)]
        corrupt = [index for index, result in enumerate(results) if isinstance(result, str)]
        if corrupt and not skip_corrupt:
            others = f", nor can {len(corrupt) - 1} more" if len(corrupt) > 1 else ""
            raise UsageError(
                f"{self.name(corrupt[0])} cannot be read as an image ({results[corrupt[0]]}){others}; repair it, or "
                "leave such images out with --set data.skip_corrupt=true"
            )
        note_count(notes, f"corrupt {split} images left out", [self.name(index) for index in corrupt])
        rows = [[0] * 5 if isinstance(result, str) else result for result in results]
        table = np.array(rows, np.int64).reshape(-1, 5)
        return ImageChecks(table[:, 0], table[:, 1], table[:, 2:4], table[:, 4])

    def _check(self, index: int) -> list[int] | str:
        """Return a row of `ImageChecks`, or what is wrong with the image. A failure of disk or memory is raised."""
        try:
            data = self.read(index)
        except OSError as error:
            raise OSError(f"{self.name(index)} cannot be read ({error}); try again") from error
        try:
            opened = _open(data)
            shown = _as_displayed(opened, "RGB")
        except MemoryError:
            raise
        except Exception as error:
            return _describe_fault(error)
        return [content_key(data), content_key(shown), *shown.size, _orientation(opened)]


class ImageFiles(EncodedImages):
    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.root = root
        # The paths are one array, since each loader process would copy a million objects on touching them.
        self.relative = np.array([os.fsencode(name) for name in _relative_names(root, paths)], dtype=np.bytes_)

    def __len__(self) -> int:
        return len(self.relative)

    def read(self, index: int) -> bytes:
        with open(self.name(index), "rb") as file:
            return file.read()

    def name(self, index: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.relative[index]))

    def stamp(self) -> str:
        return file_stamp(map(self.name, range(len(self))))


def _relative_names(root: Path, paths: Sequence[Path]) -> Iterator[str]:
    """Yield what `os.path.relpath` gives. That is slow, so it is left the paths that are not plainly below `root`."""
    prefix = os.path.join(root, "")
    for name in map(str, paths):
        yield name.removeprefix(prefix) if name.startswith(prefix) and ".." not in name else os.path.relpath(name, root)


class ImageColumn(EncodedImages):
    """A column of Hugging Face images, of structs with `bytes`, or of bytes."""

    def __init__(self, table: Table, column: str | None, title: str) -> None:
        import pyarrow

        holds_images = [
            field.name
            for field in table.data.schema
            if field.type in (pyarrow.binary(), pyarrow.large_binary())
            or (pyarrow.types.is_struct(field.type) and "bytes" in field.type.names)
        ]
        self.column = choose_column(table, holds_images, column, "image_column")
        if self.column not in holds_images:
            raise UsageError(f"the column {self.column!r} of {title} holds no encoded images")
        self.table = table.select_columns(self.column).with_format("arrow")
        self.title = title

    def __len__(self) -> int:
        return len(self.table)

    def read(self, index: int) -> bytes:
        cell = self.table[index][self.column][0].as_py()
        if not isinstance(cell, dict):
            return cell or b""
        if not cell["bytes"] and cell.get("path"):
            return Path(cell["path"]).read_bytes()
        return cell["bytes"] or b""

    def name(self, index: int) -> str:
        return f"row {index} of {self.title}"

    def stamp(self) -> str:
        return table_stamp(self.table) + self.column + file_stamp(filter(Path.exists, self._linked_files()))

    def _linked_files(self) -> list[Path]:
        """Return the files that rows name in place of holding an image."""
        if "path" not in getattr(self.table.data.schema.field(self.column).type, "names", ()):
            return []
        paths = []
        for chunk in self.table[:][self.column].chunks:
            paths += chunk.field("path").filter(chunk.field("bytes").is_null()).to_pylist()
        return [Path(path) for path in paths if path]
