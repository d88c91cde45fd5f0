"""Arrays of one shape in one file of a cache, which may be far larger than the memory."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def write_rows(folder: Path, batches: Iterable[np.ndarray]) -> None:
    about: dict[str, object] = {"count": 0, "shape": [], "dtype": "uint8"}
    count = 0
    with (folder / "rows.bin").open("wb") as file:
        for batch in batches:
            file.write(batch.tobytes())
            count += len(batch)
            about = {"count": count, "shape": batch.shape[1:], "dtype": batch.dtype.name}
    (folder / "rows.json").write_text(json.dumps(about))


class Rows:
    def __init__(self, folder: Path) -> None:
        about = json.loads((folder / "rows.json").read_text())
        self.path, self.count, self.shape, self.dtype = (
            folder / "rows.bin",
            about["count"],
            about["shape"],
            about["dtype"],
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        size = math.prod(self.shape)
        offset = int(index) * size * np.dtype(self.dtype).itemsize
        return np.fromfile(self.path, self.dtype, size, offset=offset).reshape(self.shape)
