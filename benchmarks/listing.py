"""What listing a folder of images costs a command and a cell: python benchmarks/listing.py FOLDER [FILES].

The folder is filled with a made-up tree in ImageNet's layout, unless it exists.
"""

import io
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from mixmatrix.matrix.plan.matrix_file import read_matrix
from mixmatrix.matrix.plan.planner import plan

CLASSES = 100


def write_tree(root: Path, files: int) -> None:
    for number in range(files):
        folder = root / ("val" if number < files // 25 else "train") / f"n{number % CLASSES:08}"
        folder.mkdir(parents=True, exist_ok=True)
        encoded = io.BytesIO()
        Image.new("RGB", (1, 1), tuple(number.to_bytes(3))).save(encoded, "PNG")
        (folder / f"{folder.name}_{number}.png").write_bytes(encoded.getvalue())


def seconds(root: Path, **flags: object) -> tuple[float, float]:
    """Return the CPU time of planning a matrix, and that of one of its cells loading the data."""
    matrix = read_matrix(None, {"preset": "smoke", "tasks": "imagenet", "data": {"imagenet": str(root)}, **flags})
    with tempfile.TemporaryDirectory() as scratch:
        started = time.process_time()
        cells = plan(matrix, Path(scratch), in_processes=False)
        planned = time.process_time()
        cells[0].task.load_data()
        return planned - started, time.process_time() - planned


if __name__ == "__main__":
    root = Path(sys.argv[1])
    if not root.exists():
        write_tree(root, int(sys.argv[2]) if sys.argv[2:] else 100_000)
    seconds(root)  # the first command decodes every image
    command, cell = seconds(root)
    swept, _ = seconds(root, sweep={"model.dim": [16, 32, 48, 64]})
    print(f"a command {command:.2f} s, with a sweep of four {swept:.2f} s; a cell {cell:.3f} s")
