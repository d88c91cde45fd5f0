"""The label files that come with a flat folder of validation images."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from mixmatrix.errors import UsageError
from mixmatrix.tasks.reading.images import SUFFIXES
from mixmatrix.tasks.reading.sources import read_text

DEVKIT_TRUTH = "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt"


def find_label_file(root: Path, folder: Path, split: str) -> Path | None:
    stems = (f"{split}_annotations", f"LOC_{split}_solution", f"{folder.name}_labels", folder.name)
    names = [f"{stem}{suffix}" for stem in stems for suffix in (".txt", ".csv", ".tsv")]
    places = [place / name for place in (folder, folder.parent, root) for name in names]
    places += [folder / f"labels{suffix}" for suffix in (".txt", ".csv", ".tsv")]
    places += [folder.parent / DEVKIT_TRUTH] if split == "val" else []
    return next((place for place in places if place.is_file()), None)


def read_labels(file: Path, images: Sequence[Path], classes: Sequence[str], encoding: str) -> list[str]:
    """The class of each image, from lines of an image and its class, or of a class alone in the images' order."""
    if not file.is_file():
        raise UsageError(f"the label file {file} does not exist")
    lines = enumerate(read_text(file, encoding).split("\n"), start=1)
    rows = {number: fields for number, line in lines if (fields := _fields(line))}
    if all(len(fields) == 1 for fields in rows.values()):
        labels = _in_order(file, [fields[0] for fields in rows.values()], images, classes)
    else:
        labels = _by_name(file, rows, images)
    return _class_names(file, labels, classes)


def _fields(line: str) -> list[str]:
    line = line.strip()
    delimiter = next((mark for mark in "\t,;" if mark in line), " ")
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if field]


def _by_name(file: Path, rows: dict[int, list[str]], images: Sequence[Path]) -> list[str]:
    stems = {image.stem: image for image in images}
    if len(stems) < len(images):
        twin = next(image for image in images if stems[image.stem] != image)
        raise UsageError(f"{twin} and {stems[twin.stem]} share a name, so {file.name} cannot tell them apart")
    labels: dict[str, str] = {}
    for place, (number, (name, *rest)) in enumerate(rows.items()):
        name = PureWindowsPath(name).name  # takes either kind of slash
        stem, suffix = os.path.splitext(name)
        stem = stem if suffix.lower() in SUFFIXES else name
        if stem not in stems and place == 0 and suffix.lower() not in SUFFIXES:
            continue  # a header
        if stem not in stems:
            raise UsageError(f"{file}, line {number}: there is no image {name!r} in {images[0].parent}")
        if not rest:
            raise UsageError(f"{file}, line {number}: {name} has no class; each line needs an image and its class")
        if labels.setdefault(stem, rest[0]) != rest[0]:
            raise UsageError(f"{file}, line {number}: {name} has two classes, {labels[stem]} and {rest[0]}")
    if missing := [image for image in images if image.stem not in labels]:
        raise UsageError(f"{file} has no line for {len(missing)} of the images, such as {missing[0].name}")
    return [labels[image.stem] for image in images]


def _in_order(file: Path, labels: list[str], images: Sequence[Path], classes: Sequence[str]) -> list[str]:
    if len(labels) != len(images):
        raise UsageError(f"{file} has {len(labels)} labels for {len(images)} images; write lines of 'IMAGE CLASS'")
    if len({len(image.stem) for image in images}) > 1:  # 10 sorts before 2 as text, and after it as a number
        raise UsageError(f"{file} names no images, and theirs sort in more than one way; write lines of 'IMAGE CLASS'")
    if set(labels) <= set(classes) or not all(label.isdecimal() for label in labels):
        return labels
    meta = file.with_name("meta.mat")
    if not meta.is_file():
        raise UsageError(
            f"{file} holds bare numbers, which in ImageNet's devkit are not in the order of the class folders; put "
            "the devkit's meta.mat beside it, or write lines of 'IMAGE CLASS'"
        )
    from scipy.io import loadmat

    wnids = {str(synset["ILSVRC2012_ID"]): synset["WNID"] for synset in loadmat(meta, simplify_cells=True)["synsets"]}
    return [wnids.get(label, f"devkit id {label}") for label in labels]


def _class_names(file: Path, labels: list[str], classes: Sequence[str]) -> list[str]:
    known = set(classes)
    labels = [label if label in known else (label.split() or [""])[0] for label in labels]  # Kaggle's has boxes after
    if set(labels) <= known:
        return labels
    if all(label.isdecimal() for label in labels) and not any(name.isdecimal() for name in classes):
        numbers = [int(label) for label in labels]
        if min(numbers) == 0 and max(numbers) < len(classes):
            return [classes[number] for number in numbers]
        raise UsageError(
            f"{file} numbers its classes {min(numbers)} to {max(numbers)}; use the folders' names, or their places "
            f"in sorted order, from 0 to {len(classes) - 1}"
        )
    stranger = next(label for label in labels if label not in known)
    raise UsageError(f"{file} has the class {stranger!r}, which is no training folder; those are like {classes[0]!r}")
