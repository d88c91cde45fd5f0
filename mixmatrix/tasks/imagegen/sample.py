"""Sample data in ImageNet's layout: a real digit a picture, whose patches must agree on its slant and stroke."""

from pathlib import Path

from PIL import Image

from mixmatrix.tasks.digits import digits_by_split
from mixmatrix.tasks.reading.cache import cached

VERSION = 1


def small_digits() -> Path:
    return cached("sample-imagegen", VERSION, _write)


def _write(root: Path) -> None:
    for split, (images, values) in digits_by_split().items():
        for number, (image, value) in enumerate(zip(images, values, strict=True)):
            (folder := root / split / str(value)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number:04}.png")
