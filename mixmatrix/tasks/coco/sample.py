"""Sample data in COCO's layout: one to three real digits scattered over each picture."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mixmatrix.tasks.digits import digits_by_split
from mixmatrix.tasks.reading.cache import cached

VERSION = 1
SIDE = 32
SMALLEST, LARGEST = 9, 14
PICTURES = {"train": 8000, "val": 400}


def digit_scenes() -> Path:
    return cached("sample-coco", VERSION, _write)


def _write(root: Path) -> None:
    rng = np.random.default_rng(0)
    (root / "annotations").mkdir()
    for split, (digits, values) in digits_by_split().items():
        (root / f"{split}2017").mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, PICTURES[split] + 1):
            picture = Image.new("L", (SIDE, SIDE))
            for left, top, side in _places(rng):
                digit = rng.integers(len(digits))
                picture.paste(Image.fromarray(digits[digit]).resize((side, side)), (left, top))
                box = {"bbox": [left, top, side, side], "area": side * side, "iscrowd": 0}
                owners = {"id": len(annotations) + 1, "image_id": number, "category_id": int(values[digit]) + 1}
                annotations.append(owners | box)
            images.append({"id": number, "file_name": f"{number:012}.jpg", "width": SIDE, "height": SIDE})
            picture.save(root / f"{split}2017" / images[-1]["file_name"], quality=95)
        categories = [{"id": value + 1, "name": str(value), "supercategory": "digit"} for value in range(10)]
        coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}2017.json").write_text(json.dumps(coco))


def _places(rng: np.random.Generator) -> list[tuple[int, int, int]]:
    """Left, top and side of squares that do not overlap."""
    wanted = rng.integers(1, 4)
    squares: list[tuple[int, int, int]] = []
    for _ in range(50):
        side = int(rng.integers(SMALLEST, LARGEST + 1))
        left, top = rng.integers(0, SIDE - side + 1, size=2).tolist()
        if all(left + side <= x or x + other <= left or top + side <= y or y + other <= top for x, y, other in squares):
            squares.append((left, top, side))
        if len(squares) == wanted:
            break
    return squares
