"""Clips with a class or a caption, as checked splits."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mixmatrix.errors import UsageError
from mixmatrix.extras import require
from mixmatrix.tasks.common.batches import Samples
from mixmatrix.tasks.common.denoising.autoencoder import Autoencoder, load_autoencoder, sample_latent
from mixmatrix.tasks.common.denoising.conditions import caption_length, load_text_encoder
from mixmatrix.tasks.common.denoising.pretrained import device_for_caches, weights_digest
from mixmatrix.tasks.common.denoising.rows import Rows
from mixmatrix.tasks.common.denoising.samples import SeededSamples, from_bytes, seeded_for_tuning
from mixmatrix.tasks.common.denoising.task import Batch
from mixmatrix.tasks.common.readers.cache import digest
from mixmatrix.tasks.common.readers.faults import note_count
from mixmatrix.tasks.common.readers.holdout import content_key, division_of, final_splits
from mixmatrix.tasks.common.readers.sources import locate
from mixmatrix.tasks.data import DataInfo, TaskData
from mixmatrix.tasks.videogen.clips import Clips, Cut, cut_videos
from mixmatrix.tasks.videogen.layouts import LAYOUT, Video, find_videos
from mixmatrix.tasks.videogen.sample import sliding_digits
from mixmatrix.tasks.videogen.settings import VideoDataSettings, VideoGenSettings

MIN_SCORED_CLIPS = 256  # a smaller split is scored again on other noise, since one draw of a noise level says little
_UCF_GROUP = re.compile(r"(v_.+_g\d+)_c\d+")


class VideoGenData(TaskData):
    settings: VideoGenSettings
    describes_on_gpu = True

    @classmethod
    def describe(cls, settings: VideoGenSettings) -> DataInfo:
        require("av", "reading videos")
        require("diffusers", "generating videos")
        source = locate(settings.data, "sliding digits", sliding_digits)
        model = settings.model
        notes: list[str] = []
        if source.path is None:
            raise UsageError(f"{source.name} does not exist, and videos are not read from the Hub; {LAYOUT}")
        videos, captioned = find_videos(source.path, settings.data, notes)

        # Load the pretrained networks, whose weights are part of the fingerprint.
        autoencoder = None
        if model.autoencoder:
            autoencoder = load_autoencoder(model.autoencoder, device_for_caches(settings.train))
        facts: dict[str, Any] = {"clip": _clip_shape(settings, autoencoder)}
        pretrained: list[object] = [autoencoder.fingerprint if autoencoder else None]
        if captioned and model.text_encoder != "bytes":
            encoder = load_text_encoder(model.text_encoder, torch.device("cpu"))[1]
            facts["text_width"] = encoder.config.hidden_size
            pretrained.append(weights_digest(encoder))
        if captioned:
            cut = [v.path for v in videos if caption_length(v.text, model.text_encoder) > model.text_length]
            note_count(notes, f"captions cut to model.text_length={model.text_length}", cut)

        rows, cuts = cut_videos(sorted({video.path for video in videos}), settings, autoencoder)
        # Sort the videos by content, so that their names do not change the batches.
        videos = sorted(_usable(videos, cuts, settings.data, notes), key=lambda v: (v.text, cuts[v.path].digest))
        if not captioned:
            facts["classes"] = _classes(videos)

        # Divide the clips into splits.
        given = _splits(videos, rows, cuts, facts.get("classes"))
        numbers = _numbered_groups(videos, cuts)
        parts = final_splits(
            given, settings.data, notes, "clips", released=lambda clips: _released_hold_out(clips, numbers)
        )
        if not captioned:
            learned = set(parts["train"].conditions)
            unlearned = [name for label, name in enumerate(facts["classes"]) if label not in learned]
            note_count(notes, "classes with no training video", unlearned)
        contents = sorted((video.split, video.text, cuts[video.path].digest) for video in videos)
        held_out = {name: _scored(name, part, notes) for name, part in parts.items() if name != "train"}
        return DataInfo(
            name=source.name,
            fingerprint=digest(contents, captioned, pretrained, [numbers[path] for path in parts["train"].paths]),
            splits={"train": parts["train"], **held_out},
            facts=facts,
            notes=notes,
            sample=source.sample,
            division=division_of(given, settings.data),
            training_keys=parts["train"].keys,
        )

    @classmethod
    def hold_out(cls, train: Samples) -> tuple[Samples, Samples]:
        kept, held_out = super().hold_out(train)
        return kept, seeded_for_tuning(held_out)

    def transform(self, sample: tuple[Any, ...], training: bool) -> Batch:
        stored, *rest = sample
        clip = sample_latent(stored, drawn=training) if self.settings.model.autoencoder else from_bytes(stored)
        return Batch(clip.reshape(self.info.facts["clip"]), *rest)


def _clip_shape(settings: VideoGenSettings, autoencoder: Autoencoder | None) -> list[int]:
    """Return a clip's shape as the model sees it, where the frames of a block lie side by side in the channels."""
    model = settings.model
    frames = settings.data.frames
    channels = 3
    stride = autoencoder.stride if autoencoder else 1
    model.check_patches(stride)
    if autoencoder:
        frames, channels = autoencoder.posterior(np.zeros((1, frames, 3, 2 * stride, 2 * stride), np.uint8)).shape[2:4]
    if frames % model.patch_frames:
        latent = f", which make {frames} latent ones" if autoencoder else ""
        raise UsageError(
            f"model.patch_frames={model.patch_frames} must divide data.frames={settings.data.frames}{latent}"
        )
    return [frames // model.patch_frames, model.patch_frames * channels, *(side // stride for side in model.shape)]


def _usable(videos: list[Video], cuts: Mapping[Path, Cut], data: VideoDataSettings, notes: list[str]) -> list[Video]:
    broken = [f"{path} ({cut.fault})" for path, cut in cuts.items() if cut.fault]
    if broken and not data.skip_corrupt:
        others = f", nor can {len(broken) - 1} more" if len(broken) > 1 else ""
        raise UsageError(
            f"{broken[0]} cannot be read as a video{others}; repair it, or leave such videos out with "
            "--set data.skip_corrupt=true"
        )
    short = [f"{path} ({cut.frames} frames)" for path, cut in cuts.items() if not (cut.clips or cut.fault)]
    note_count(notes, "unreadable videos left out", broken)
    note_count(notes, f"videos left out for being shorter than data.frames={data.frames}", short)
    slow = [path for path, cut in cuts.items() if cut.clips and cut.repeated]
    note_count(notes, f"videos whose frames are repeated to reach data.fps={data.fps}", slow)
    usable = [video for video in videos if cuts[video.path].clips]
    emptied = {"train", *(video.split for video in videos)} - {video.split for video in usable}
    if emptied:
        raise UsageError("; ".join([f"no video is left in {' or '.join(sorted(emptied))}", *notes]))
    return usable


def _classes(videos: Sequence[Video]) -> list[str]:
    classes = sorted({video.text for video in videos if video.split == "train"})
    for video in videos:
        if video.text not in classes:
            raise UsageError(f"{video.path} is of the class {video.text!r}, which has no training video")
    return classes


def _splits(
    videos: Sequence[Video], rows: Rows, cuts: Mapping[Path, Cut], classes: Sequence[str] | None
) -> dict[str, Clips]:
    labels = {name: label for label, name in enumerate(classes or ())}
    listed = []
    for video in videos:
        cut, recording = cuts[video.path], _recording(video.path)
        keys = (content_key(recording) if recording else cut.pixel_key, cut.pixel_key, cut.file_key)
        condition = labels.get(video.text, video.text)
        listed += [(cut.first_row + clip, condition, keys, video.path, video.split) for clip in range(cut.clips)]
    chosen, conditions, all_keys, paths, names = zip(*listed, strict=True)
    everything = Clips(
        rows, np.array(chosen), np.array(conditions, object), np.array(all_keys), np.array(paths, object)
    )
    return {name: everything.subset(np.array(names) == name) for name in sorted(set(names))}


def _recording(path: Path) -> str | None:
    """Return the UCF-101 recording that a video is a piece of. Pieces are nearly alike, and only names link them."""
    match = _UCF_GROUP.fullmatch(path.stem)
    return match[1] if match else None


def _numbered_groups(videos: Sequence[Video], cuts: Mapping[Path, Cut]) -> dict[Path, int]:
    """Number the videos in order, with one number for all the copies and pieces of a recording."""
    numbers: dict[str, int] = {}
    return {v.path: numbers.setdefault(_recording(v.path) or cuts[v.path].digest, len(numbers)) for v in videos}


def _released_hold_out(clips: Clips, numbers: Mapping[Path, int]) -> np.ndarray:
    """Hold out every fifth group from the last, but no whole class, as the first release did."""
    groups = np.array([numbers[path] for path in clips.paths])
    chosen = np.isin(groups, np.unique(groups)[::-5])
    if isinstance(clips.conditions[0], int):
        labels = clips.conditions.astype(int)
        chosen &= ~np.isin(groups, groups[~np.isin(labels, labels[~chosen])])
    return chosen


def _scored(split: str, clips: Clips, notes: list[str]) -> SeededSamples:
    times = math.ceil(MIN_SCORED_CLIPS / len(clips))
    if times > 1:
        notes.append(f"{split} clips: {len(clips)}, each scored {times} times on other noise")
    return SeededSamples(clips, len(clips) * times)
