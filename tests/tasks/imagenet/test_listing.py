"""A folder of images is listed once for a command, and anew by the next."""

import os

from PIL import Image

from mixmatrix.matrix.cell.model import build_model
from mixmatrix.matrix.plan.matrix_file import read_matrix
from mixmatrix.matrix.plan.planner import plan


def test_neither_a_sweep_nor_a_cell_lists_again_and_the_next_command_sees_a_change(tmp_path, monkeypatch):
    root = tmp_path / "images"
    for number in range(12):
        folder = root / ("train" if number < 8 else "val") / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(folder / f"{number}.png")
    walked, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda top, **options: walked.append(top) or walk(top, **options))

    def command(name):
        flags = {"preset": "smoke", "tasks": "imagenet", "mixers": "identity", "data": {"imagenet": str(root)}}
        (tmp_path / name).mkdir()
        return plan(read_matrix(None, flags | {"sweep": {"model.dim": [16, 32]}}), tmp_path / name, in_processes=False)

    cells = command("first")
    for cell in cells:
        build_model(cell, debug=True)
    assert len(cells) == 2 and walked.count(root / "train") == 1

    Image.new("L", (2, 2), 99).save(root / "train" / "a" / "0.png")  # no folder's own time changes
    assert command("second")[0].task.fingerprint != cells[0].task.fingerprint
