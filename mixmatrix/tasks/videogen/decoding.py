"""The frames of a video file, through FFmpeg."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
import numpy as np

from mixmatrix.tasks.denoising.pixels import fitted
from mixmatrix.tasks.videogen.settings import MOST_FRAMES

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".gif"}
# A playlist under a video's name would have FFmpeg open whatever it lists.
_ONLY_VIDEO_FILES = {"protocol_whitelist": "file", "format_whitelist": "mov,avi,matroska,mpeg,mpegts,asf,flv,ogg,gif"}
LEAST_SHARE = 0.9  # of the frames that the header promises, which may count some that were dropped


class Unreadable(Exception):
    """With the cause."""


def read_frames(path: Path, shape: tuple[int, int], fps: float | None) -> list[np.ndarray]:
    """Each is uint8 [3, H, W], upright."""
    try:
        with av.open(str(path.absolute()), options=_ONLY_VIDEO_FILES, metadata_errors="ignore") as container:
            return list(islice(_frames(container, shape, fps), MOST_FRAMES))
    except av.FFmpegError as error:
        raise Unreadable(error.strerror) from error


def _frames(container: av.container.InputContainer, shape: tuple[int, int], fps: float | None) -> Iterator[np.ndarray]:
    if not container.streams.video:
        raise Unreadable("it has no picture")
    stream = container.streams.video[0]
    if fps and not (rate := stream.average_rate or stream.guessed_rate):
        raise Unreadable("it has no frame rate to take data.fps from")
    gap = float(rate or 0) / fps if fps else 1  # frames of the file from one of ours to the next
    packets = decoded = given = 0
    for packet in container.demux(stream):
        packets += packet.size > 0
        for frame in packet.decode():
            decoded += 1
            while given * gap < decoded - 1e-6:
                given += 1
                yield fitted(frame.to_image().rotate(frame.rotation, expand=True), shape)
    if packets < LEAST_SHARE * stream.frames:
        raise Unreadable(f"it is cut off, after {packets} of its {stream.frames} frames")
