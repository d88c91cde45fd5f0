"""Encoded images in files or in a table: decoding them, and checking them all once."""

import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mixmatrix.errors import UsageError, one_line
from mixmatrix.tasks.cores import usable_cores
from mixmatrix.tasks.reading.cache import cached, file_stamp, with_progress
from mixmatrix.tasks.reading.tables import Table, choose_column, table_stamp

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"}
UNREADABLE = 0  # stands for the hash of an image that cannot be decoded
_CHUNK = 4096  # images handed to the threads at once
# Opening a tiny picture takes longer than training on it, so the first few thousand stay decoded: 200 MB at most.
_TINY_PIXELS, _MOST_KEPT = 64 * 80, 10_000
_kept: dict[tuple[int, str, bool], Image.Image] = {}


def decode(data: bytes, mode: str = "RGB", upright: bool = True) -> Image.Image:
    """The image as a viewer shows it: on white where it is transparent, with 8 bits a channel, and upright."""
    key = (hash(data), mode, upright)
    if key in _kept:
        return _kept[key].copy()
    image = _as_shown(Image.open(io.BytesIO(data)), mode, upright)
    if image.width * image.height <= _TINY_PIXELS and len(_kept) < _MOST_KEPT:
        _kept[key] = image.copy()
    return image


def open_image(given: str | os.PathLike[str] | bytes | Image.Image, mode: str = "RGB") -> Image.Image:
    """One that a user hands over: a file, its contents, or a picture."""
    if isinstance(given, Image.Image):
        return _as_shown(given.copy(), mode)
    try:
        return decode(given if isinstance(given, bytes) else Path(given).expanduser().read_bytes(), mode)
    except Exception as error:
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else f"this {type(given).__name__}"
        raise UsageError(f"{name} cannot be read as an image ({_fault(error)})") from error


def _fault(error: Exception) -> str:
    """Pillow's decoders raise many kinds."""
    return "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else one_line(error)


def _as_shown(image: Image.Image, mode: str, upright: bool = True) -> Image.Image:
    image.load()
    if upright and (image.format != "PNG" or image.info):  # a PNG without notes has no orientation to look for
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


class EncodedImages(ABC):
    """A numbered list of images that stay on disk."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> bytes: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def stamp(self) -> str: ...

    def verify(self, skip_corrupt: bool) -> np.ndarray:
        """Decode every image, once for all runs, and return a hash of each. A corrupt one is refused or marked."""
        folder = cached("image-hashes", (1, self.stamp()), lambda out: np.save(out / "hashes", list(self._hashes())))
        hashes = np.load(folder / "hashes.npy")
        corrupt = np.flatnonzero(hashes == UNREADABLE)
        if len(corrupt) and not skip_corrupt:
            first = int(corrupt[0])
            others = f", nor can {len(corrupt) - 1} more" if len(corrupt) > 1 else ""
            raise UsageError(
                f"{self.name(first)} cannot be read as an image ({self._check(first)}){others}; repair it, or "
                "leave such images out with --set data.skip_corrupt=true"
            )
        return hashes

    def _hashes(self) -> Iterator[int]:
        with ThreadPoolExecutor(usable_cores()) as threads:
            for start in with_progress(range(0, len(self), _CHUNK), f"checking {len(self):,} images"):
                for result in threads.map(self._check, range(start, min(start + _CHUNK, len(self)))):
                    yield UNREADABLE if isinstance(result, str) else result

    def _check(self, index: int) -> int | str:
        """The image's hash, or what is wrong with it."""
        try:
            data = self.read(index)
            image = Image.open(io.BytesIO(data))
            image.draft(None, (32, 32))  # a JPEG is then read to its end, at an eighth of the size
            _as_shown(image, "RGB")
        except Exception as error:
            return _fault(error)
        return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest()) + 1


class ImageFiles(EncodedImages):
    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.root = root
        # One array, and not a million objects that each loader process would copy on touching them.
        self.relative = np.array([os.fsencode(os.path.relpath(path, root)) for path in paths], dtype=np.bytes_)

    def __len__(self) -> int:
        return len(self.relative)

    def read(self, index: int) -> bytes:
        with open(self.name(index), "rb") as file:
            return file.read()

    def name(self, index: int) -> str:
        return os.path.join(self.root, os.fsdecode(self.relative[index]))

    def stamp(self) -> str:
        return file_stamp(Path(self.name(index)) for index in range(len(self)))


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
        self.table, self.title = table.select_columns(self.column).with_format("arrow"), title

    def __len__(self) -> int:
        return len(self.table)

    def read(self, index: int) -> bytes:
        cell = self.table[index][self.column][0].as_py()
        return cell["bytes"] or Path(cell["path"]).read_bytes() if isinstance(cell, dict) else cell

    def name(self, index: int) -> str:
        return f"row {index} of {self.title}"

    def stamp(self) -> str:
        return table_stamp(self.table) + self.column
