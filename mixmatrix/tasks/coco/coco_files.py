"""COCO's JSON, in the folder layouts of COCO itself and of the common labelling tools."""

import json
import os
import re
from collections import Counter
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from mixmatrix.errors import UsageError
from mixmatrix.tasks.coco.annotated import Listed
from mixmatrix.tasks.reading.cache import cached, file_stamp
from mixmatrix.tasks.reading.images import ImageFiles
from mixmatrix.tasks.reading.sources import SPLIT_WORDS, files_by_split, find_file, is_hidden, read_text

LAYOUT = "expected annotations/instances_train2017.json with train2017/, and the same for val, or one COCO file"
Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" and 7 are one image
Side = Annotated[int, Field(ge=0, lt=2**31)]


class _Image(BaseModel):
    id: Id
    file_name: str
    width: Side | None = None
    height: Side | None = None


class _Annotation(BaseModel):
    image_id: Id
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    area: FiniteFloat | None = None
    iscrowd: bool | None = False


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: Annotated[int, Field(ge=0, lt=2**53)]
    name: str


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_coco(root: Path, encoding: str, notes: list[str]) -> dict[str, Listed]:
    listings = {}
    for split, file in _annotation_files(root).items():
        folder = cached("coco-index", (1, file_stamp([file]), encoding), partial(_index, file, encoding))
        index, objects = json.loads((folder / "index.json").read_bytes()), np.load(folder / "objects.npy")
        if split == "test" and not len(objects):
            notes.append("the test images have no annotations, and are not scored")
            continue
        images = _image_files(root if root.is_dir() else root.parent, file, split, index["files"])
        sizes = np.array(index["sizes"], int).reshape(-1, 2)
        listings[split] = Listed(file.name, images, index["ids"], sizes, objects, dict(index["categories"]))
    return listings


def _annotation_files(root: Path) -> dict[str, Path]:
    if root.is_file():
        return {"train": root}
    found = [
        path for pattern in ("*.json", "annotations/*.json", "*/*annotations*.json") for path in root.glob(pattern)
    ]
    files = sorted({path for path in found if not any(map(is_hidden, path.relative_to(root).parts))})
    files = [
        path for path in files if path.name.startswith("instances")
    ] or files  # COCO also has captions and keypoints
    if not files:
        raise UsageError(f"{root} holds no annotations; {LAYOUT}")
    groups = files_by_split(root, files)
    for split, (first, *others) in groups.items():
        if others:
            raise UsageError(f"{first} and {others[0]} could both be the annotations of {split}; keep one there")
    return {split: paths[0] for split, paths in groups.items()}


def _index(file: Path, encoding: str, folder: Path) -> None:
    """The parts of the file that detection needs. COCO's own takes many seconds and gigabytes to parse."""
    try:
        coco = _File.model_validate_json(read_text(file, encoding))
    except ValidationError as error:
        raise UsageError(f"{file} is not a COCO detection file: {_problem(error.errors()[0])}") from None
    for kind, ids in (("image", [image.id for image in coco.images]), ("category", [c.id for c in coco.categories])):
        if repeated := [each for each, count in Counter(ids).items() if count > 1]:
            raise UsageError(f"{file} gives the {kind} id {repeated[0]!r} twice; ids must be unique")

    images = sorted(coco.images, key=lambda image: (isinstance(image.id, str), image.id))  # the evaluator's order
    rows, categories = {image.id: row for row, image in enumerate(images)}, {c.id: c.name for c in coco.categories}
    objects = np.empty((len(coco.annotations), 8))
    for place, found in enumerate(coco.annotations):
        if found.image_id not in rows or found.category_id not in categories:
            stranger = f"image {found.image_id!r}" if found.image_id not in rows else f"category {found.category_id}"
            raise UsageError(f"{file}: annotations[{place}] is for {stranger}, which the file does not list")
        area = found.bbox[2] * found.bbox[3] if found.area is None else found.area
        objects[place] = rows[found.image_id], found.category_id, *found.bbox, area, bool(found.iscrowd)
    np.save(folder / "objects", objects)
    index = {
        "ids": [image.id for image in images],
        "files": [PureWindowsPath(image.file_name).as_posix() for image in images],
        "sizes": [(image.width or 0, image.height or 0) for image in images],
        "categories": list(categories.items()),
    }
    (folder / "index.json").write_text(json.dumps(index))


def _problem(found: Any) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in found["loc"][:4]).lstrip(".")
    if found["type"] == "missing":
        return f"{place} is missing"
    if found["type"] == "model_type" and not place:
        return "it must be one object, with images, categories and annotations"
    return f"{place} {found['msg'].removeprefix('Input ')}".strip()


def _image_files(root: Path, file: Path, split: str, names: list[str]) -> ImageFiles:
    """From the first of the usual folders that holds them all."""
    words = [re.sub("^instances_", "", file.stem), *(word for word, meant in SPLIT_WORDS.items() if meant == split)]
    homes = dict.fromkeys([file.parent, root, *([file.parent.parent] if file.parent.name == "annotations" else [])])
    places = [
        find_file(home / inner, word) for word in (*words, "") for home in homes for inner in ("", "images", "data")
    ]
    missing = {}
    for place in filter(Path.is_dir, places):
        paths = [find_file(place, name) for name in names]
        missing[place] = [name for name, path in zip(names, paths, strict=True) if not os.path.isfile(path)]
        if not missing[place]:
            return ImageFiles(place, paths)
    nearest = min(missing, key=lambda place: len(missing[place]))
    if PureWindowsPath(example := missing[nearest][0]).anchor:
        raise UsageError(f"{file} names {example}, which does not exist; give each file_name from the images' folder")
    if len(missing[nearest]) == len(names):
        raise UsageError(f"none of the images of {file}, such as {names[0]}, is near it; put them in {root / words[0]}")
    raise UsageError(
        f"{file} names {len(missing[nearest])} images that are not in {nearest}, such as {example}; "
        "add them, or remove their entries"
    )
