"""Images in one folder a class: ImageNet, Tiny ImageNet, EuroSAT and the like."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mixmatrix.errors import UsageError
from mixmatrix.tasks.reading.images import SUFFIXES, EncodedImages, ImageFiles
from mixmatrix.tasks.reading.label_files import find_label_file, read_labels
from mixmatrix.tasks.reading.sources import SPLIT_WORDS, entries, files_under, same_name

LAYOUT = "expected train/CLASS/IMAGE with val/CLASS/IMAGE, or CLASS/IMAGE alone, or parquet files"
KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"


class Found(NamedTuple):
    classes: list[str]
    splits: dict[str, tuple[EncodedImages, np.ndarray]]  # the images, and the index of each one's class
    notes: list[str]


def read_class_folders(root: Path, label_file: str | None, encoding: str) -> Found:
    if not root.is_dir():
        raise UsageError(f"{root} is a file, not a folder (unpack it if it is an archive); {LAYOUT}")
    folders = split_folders(root, LAYOUT)
    notes: list[str] = []
    images = {split: _images_in(folder, notes) for split, folder in folders.items()}

    class_of = {split: [top_folder(path, folders[split]) for path in paths] for split, paths in images.items()}
    if None in class_of["train"]:
        loose = images["train"][class_of["train"].index(None)]
        raise UsageError(f"{loose} is in no class folder; {LAYOUT}")
    classes = sorted({name for name in class_of["train"] if name})
    if len(classes) < 2:
        raise UsageError(f"{folders['train']} has images in only one folder, {classes[0]}; {LAYOUT}")

    index = {name: number for number, name in enumerate(classes)}
    splits: dict[str, tuple[EncodedImages, np.ndarray]] = {}
    for split, paths in images.items():
        spelling = {name: name and same_name(name, index) for name in set(class_of[split])}
        names = [spelling[name] for name in class_of[split]]
        if len(set(names)) == 1 and names[0] not in index:  # flat, or all in one folder such as images/
            given = Path(label_file).expanduser() if label_file and split == "val" else None
            file = given or find_label_file(root, folders[split], split)
            if file is None and split == "test":
                notes.append("the test images have no labels, and are not scored")
                continue
            if file is None:
                raise UsageError(
                    f"the images in {folders[split]} have no class folders and no label file; sort them into "
                    f"{folders[split].name}/CLASS/, or give a file of 'IMAGE CLASS' lines with --set data.labels=FILE"
                )
            names = list(read_labels(file, paths, classes, encoding))
        elif label_file and split == "val":
            raise UsageError(f"data.labels is for a flat folder, and {folders[split]} has class folders; drop it")
        for path, name in zip(paths, names, strict=True):
            if name not in index:
                raise UsageError(f"{path} is not in the folder of a class that {folders['train']} has; move it")
        splits[split] = ImageFiles(folders[split], paths), np.array([index[str(name)] for name in names])
    if label_file and "val" not in splits:
        raise UsageError(f"data.labels is for a flat validation folder, and {root} has no val/; {LAYOUT}")
    return Found(classes, splits, notes)


def split_folders(root: Path, layout: str) -> dict[str, Path]:
    if (root / KAGGLE_IMAGENET).is_dir():
        root = root / KAGGLE_IMAGENET
    inside = [path for path in entries(root) if path.is_dir()]
    splits = {SPLIT_WORDS[path.name.lower()]: path for path in inside if path.name.lower() in SPLIT_WORDS}
    if len(splits) < sum(path.name.lower() in SPLIT_WORDS for path in inside):
        raise UsageError(f"{root} has two folders for one split, among {', '.join(p.name for p in inside)}; keep one")
    if "train" in splits and (len(splits) > 1 or _has_folders(splits["train"])):  # else a class of vehicles
        return splits
    if splits.keys() - {"train"}:
        raise UsageError(f"{root} has {' and '.join(path.name for path in splits.values())} but no train/; {layout}")
    if len(inside) == 1 and _has_folders(inside[0]):  # the folder that an archive unpacks into
        return split_folders(inside[0], layout)
    if len(inside) > 1 and all(_has_folders(path, at_least=2) for path in inside):
        first, second = (_folder_names(path) for path in inside[:2])
        if first == second:
            raise UsageError(
                f"{inside[0]} and {inside[1]} hold the same folders, so they look like splits and not classes; "
                "name them train, val and test"
            )
    return {"train": root}


def _folder_names(folder: Path) -> list[str]:
    return [path.name for path in entries(folder) if path.is_dir()]


def _has_folders(folder: Path, at_least: int = 1) -> bool:
    return len(_folder_names(folder)) >= at_least


def _images_in(folder: Path, notes: list[str]) -> list[Path]:
    files = files_under(folder)
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not images:
        packed = " (unpack its archives)" if any(path.suffix in (".tar", ".zip", ".gz") for path in files) else ""
        raise UsageError(f"{folder} holds no images{packed}; {LAYOUT}")
    others = [path for path in files if path.suffix.lower() not in {*SUFFIXES, ".txt"} and path.parent != folder]
    if others:
        notes.append(f"files passed over as not being images: {len(others)}, such as {others[0].relative_to(folder)}")
    return images


def top_folder(path: Path, folder: Path) -> str | None:
    below = path.parts[len(folder.parts) :]
    return below[0] if len(below) > 1 else None
