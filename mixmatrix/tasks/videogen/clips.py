"""Videos cut into clips once, which the cache keeps as pixels or as latents."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mixmatrix.errors import UsageError
from mixmatrix.tasks.cores import usable_cores
from mixmatrix.tasks.denoising.autoencoder import Autoencoder
from mixmatrix.tasks.denoising.rows import Rows, write_rows
from mixmatrix.tasks.reading.cache import cached, file_stamp, with_progress
from mixmatrix.tasks.videogen.decoding import Unreadable, read_frames
from mixmatrix.tasks.videogen.settings import VideoGenSettings


class Cut(NamedTuple):
    """What came of one video."""

    first_row: int
    clips: int
    frames: int
    repeated: int  # of those, for a rate above the video's own
    digest: str  # of the clips' pixels
    fault: str


@dataclass(frozen=True)
class Clips:
    """Each with its label or caption."""

    rows: Rows
    chosen: np.ndarray
    conditions: np.ndarray
    groups: np.ndarray  # clips of one group are too alike to stand on both sides of a split

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int | str]:
        return self.rows[self.chosen[index]], self.conditions[index]

    def where(self, wanted: np.ndarray) -> "Clips":
        return replace(self, chosen=self.chosen[wanted], conditions=self.conditions[wanted], groups=self.groups[wanted])

    def parted(self, every: int) -> tuple["Clips", "Clips"]:
        """The rest, and one group in `every`, or the last of fewer. Every class stays in the rest."""
        in_order = self.groups[np.sort(np.unique(self.groups, return_index=True)[1])]
        held_out = np.isin(self.groups, in_order[::-every])
        if isinstance(self.conditions[0], int):
            labels = self.conditions.astype(int)
            held_out &= ~np.isin(self.groups, self.groups[~np.isin(labels, labels[~held_out])])
        if not held_out.any() or held_out.all():
            raise UsageError("there are too few videos to hold one out and still train on every class; add some")
        return self.where(~held_out), self.where(held_out)


def cut_videos(
    paths: Sequence[Path], settings: VideoGenSettings, coder: Autoencoder | None
) -> tuple[Rows, dict[Path, Cut]]:
    data, cuts = settings.data, []

    def clips_of(path: Path) -> tuple[list[np.ndarray], int, int, str]:
        try:
            frames = read_frames(path, settings.model.shape, data.fps)
        except Unreadable as fault:
            return [], 0, 0, str(fault)
        room = len(frames) - data.frames
        starts = np.linspace(0, room, min(data.clips, max(room + 1, 0))).round().astype(int)
        repeated = sum(frame is following for frame, following in pairwise(frames))
        return [np.stack(frames[start : start + data.frames]) for start in starts], len(frames), repeated, ""

    def rows() -> Iterator[np.ndarray]:
        written, at_once = 0, 4 * usable_cores()
        with ThreadPoolExecutor(usable_cores()) as threads:
            for start in with_progress(range(0, len(paths), at_once), f"reading {len(paths):,} videos"):
                for clips, frames, repeated, fault in threads.map(clips_of, paths[start : start + at_once]):
                    digest = hashlib.sha256(b"".join(clip.tobytes() for clip in clips)).hexdigest()[:16]
                    cuts.append(Cut(written, len(clips), frames, repeated, digest, fault))
                    written += len(clips)
                    yield from (coder.posterior(clip[None]) if coder else clip[None] for clip in clips)

    def build(folder: Path) -> None:
        write_rows(folder, rows())
        (folder / "cuts.json").write_text(json.dumps(cuts))

    how = (settings.model.shape, data.frames, data.fps, data.clips, coder and coder.fingerprint)
    folder = cached("video-clips", (2, file_stamp(paths), how), build)
    stored = json.loads((folder / "cuts.json").read_text())
    return Rows(folder), {path: Cut(*cut) for path, cut in zip(paths, stored, strict=True)}
