"""Sample data in IAM's layout: lines of real digits, in groups. A digit is wider than a small stem can see."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mixmatrix.tasks.digits import digits_by_split
from mixmatrix.tasks.reading.cache import cached

VERSION = 1
HEIGHT = 16
NARROWEST, WIDEST = 26, 34  # a digit, against the 7 columns that two convolutions see
FEWEST, MOST = 3, 5  # digits in a line
SPACE, SPACE_CHANCE = 16, 0.15
LINES_OF_A_FORM = 8
SPLITS = {"train": ("a01", 500, "trainset.txt"), "val": ("b01", 75, "validationset1.txt")}  # series, forms, list


def digit_lines() -> Path:
    return cached("sample-handwriting", VERSION, _write)


def _write(root: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    for split, (images, values) in digits_by_split().items():
        series, forms, listing = SPLITS[split]
        names = [f"{series}-{form:03}-{line:02}" for form in range(forms) for line in range(LINES_OF_A_FORM)]
        for name in names:
            chosen = rng.integers(len(images), size=rng.integers(FEWEST, MOST + 1))
            line, text = _compose(images[chosen], values[chosen], rng)
            folder = root / "lines" / series / name[:-3]
            folder.mkdir(parents=True, exist_ok=True)
            line.save(folder / f"{name}.png")
            rows.append(f"{name} ok 128 {len(chosen)} 0 0 {line.width} {HEIGHT} {text}")
        (root / listing).write_text("\n".join(names) + "\n")
    (root / "ascii").mkdir()
    (root / "ascii" / "lines.txt").write_text("\n".join(rows) + "\n")


def _compose(digits: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> tuple[Image.Image, str]:
    line, text, left = Image.new("L", (len(digits) * (WIDEST + SPACE + 2), HEIGHT)), "", 0
    for digit, value in zip(digits, values, strict=True):
        if text and rng.random() < SPACE_CHANCE:
            text, left = text + "|", left + SPACE
        width = int(rng.integers(NARROWEST, WIDEST + 1))
        line.paste(Image.fromarray(digit).resize((width, HEIGHT), Image.Resampling.BICUBIC), (left, 0))
        text, left = text + str(value), left + width + int(rng.integers(3))
    return ImageOps.invert(line.crop((0, 0, left, HEIGHT))), text
