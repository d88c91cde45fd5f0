"""One pass over every point of a data set, which is cached until a file changes."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mixmatrix.tasks.points.clouds import VOID, Stored
from mixmatrix.tasks.reading.cache import cached, file_stamp, with_progress
from mixmatrix.tasks.reading.faults import read_each

VERSION = 1


class Survey(NamedTuple):
    """Of one cloud. All but `not_finite` is of its finite points."""

    digest: str
    points: int
    by_class: list[int]
    not_finite: int
    span: float  # the diagonal, in metres, of the box around it


def survey(clouds: Sequence[Stored], classes: int) -> list[Survey]:
    def build(folder: Path) -> None:
        listed = with_progress(clouds, "Checking the point clouds", len(clouds))
        found = read_each(lambda stored: _survey(stored, classes), listed, "clouds")
        (folder / "survey.json").write_text(json.dumps(found))

    files = [path for stored in clouds for path in stored.files]
    folder = cached("points-survey", (VERSION, len(files), file_stamp(filter(Path.exists, files))), build)
    return [Survey(*fields) for fields in json.loads((folder / "survey.json").read_bytes())]


def _survey(stored: Stored, classes: int) -> Survey:
    whole = stored.read()
    cloud, contents = whole.finite(), hashlib.sha256()
    for part in cloud:
        contents.update(b"" if part is None else part.tobytes())
    points = len(cloud.labels)
    by_class = np.bincount(cloud.labels[cloud.labels != VOID], minlength=classes)
    span = math.dist(cloud.xyz.min(0), cloud.xyz.max(0)) if points else 0
    return Survey(contents.hexdigest(), points, by_class.tolist(), len(whole.labels) - points, span)
