"""ScanNet v2 (Dai et al., arXiv 1702.04405), as Pointcept prepares it: a folder of arrays for each scan of a room."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mixmatrix.errors import UsageError
from mixmatrix.tasks.points.clouds import VOID, Cloud, Found
from mixmatrix.tasks.reading.arrays import open_array
from mixmatrix.tasks.reading.sources import entries

CLASSES = (
    *("wall", "floor", "cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf", "picture"),
    *("counter", "desk", "curtain", "refrigerator", "shower-curtain", "toilet", "sink", "bathtub", "other-furniture"),
)
ARRAYS = ("coord", "color", "normal", "segment20")
SCENES = {"train": 1201, "val": 312}


@dataclass(frozen=True)
class Room:
    folder: Path

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.folder / f"{name}.npy" for name in ARRAYS)

    @property
    def place(self) -> str:
        """scene0000_00 and scene0000_01 are two scans of one room."""
        return re.sub(r"(?<=^scene\d{4})_\d+$", "", self.folder.name)

    def read(self, labelled: bool = True) -> Cloud:
        xyz, colours, normals = map(_vectors, self.files[:3])
        labels = _labels(self.files[3]) if labelled else np.full(len(xyz), VOID)
        for path, array in zip(self.files[1:], (colours, normals, labels), strict=True):
            if len(array) != len(xyz):
                raise UsageError(f"{path} has {len(array):,} rows for the {len(xyz):,} points of {self.files[0]}")

        low, high = _extremes(colours)
        if low < 0 or high > 255 or 0 < high <= 1:
            raise UsageError(f"{self.files[1]} has colours from {low:g} to {high:g}; their scale should be 0 to 255")
        if (longest := np.abs(_extremes(normals)).max()) > 1.01:
            raise UsageError(f"{self.files[2]} has a component of {longest:g}; normals should have the length 1")
        return Cloud(xyz, colours / 255, normals, labels)


def is_scannet(root: Path) -> bool:
    return any(any(root.glob(f"{split}/*/{name}.npy")) for split in SCENES for name in ARRAYS)


def read_scannet(root: Path) -> Found:
    splits, notes = {}, []
    for split, official in SCENES.items():
        listed = entries(root / split) if (root / split).is_dir() else []
        splits[split] = [Room(folder) for folder in listed if folder.is_dir()]
        if not splits[split]:
            raise UsageError(f"{root / split} has no scene; each is a folder with {', '.join(ARRAYS)} as .npy files")
        if len(splits[split]) != official:
            notes.append(f"the {split} split has {len(splits[split]):,} scenes, and ScanNet's has {official:,}")
    if (root / "test").is_dir():
        notes.append("test/ is not read, since ScanNet's test scenes have no public labels")
    if shared := sorted({room.place for room in splits["train"]} & {room.place for room in splits["val"]}):
        notes.append(f"rooms that are in both train and val: {len(shared):,}, such as {shared[0]}")
    return Found(splits, CLASSES, 6, notes)


def _vectors(path: Path) -> np.ndarray:
    """In float64, which a room that keeps its place on a map needs."""
    array = open_array(path)
    if array.shape[1:] != (3,):
        raise UsageError(f"{path} has the shape {list(array.shape)}; it should be [points, 3]")
    return np.array(array, np.float64, order="C")


def _labels(path: Path) -> np.ndarray:
    array = open_array(path)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise UsageError(f"{path} has the shape {list(array.shape)}; it should be [points]")
    if (strange := array[~np.isin(array, np.arange(VOID, len(CLASSES)))]).size:
        raise UsageError(f"{path} has the label {strange[0]}; the classes are 0 to 19, and {VOID} means none")
    return array.astype(np.int64).ravel()


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = np.isfinite(values)
    return values.min(initial=0, where=finite), values.max(initial=0, where=finite)
