"""Clips with a class or a caption, as checked splits."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mixmatrix.errors import UsageError
from mixmatrix.tasks.batches import Samples
from mixmatrix.tasks.data import HOLD_OUT_EVERY, DataInfo, TaskData, scored_whole
from mixmatrix.tasks.denoising.autoencoder import Autoencoder, latent_from, load_autoencoder
from mixmatrix.tasks.denoising.conditions import caption_length, text_encoder
from mixmatrix.tasks.denoising.frozen import device_for_caches, weights_digest
from mixmatrix.tasks.denoising.held_out import Numbered, for_tuning
from mixmatrix.tasks.denoising.pixels import from_bytes
from mixmatrix.tasks.denoising.rows import Rows
from mixmatrix.tasks.denoising.task import Batch
from mixmatrix.tasks.reading.cache import digest
from mixmatrix.tasks.reading.faults import count
from mixmatrix.tasks.reading.sources import locate
from mixmatrix.tasks.videogen.clips import Clips, Cut, cut_videos
from mixmatrix.tasks.videogen.layouts import LAYOUT, Video, find_videos
from mixmatrix.tasks.videogen.sample import sliding_digits
from mixmatrix.tasks.videogen.settings import VideoDataSettings, VideoGenSettings

FEWEST_SCORED = 256  # fewer clips are scored again on other noise, since one draw of a level says little
_UCF_GROUP = re.compile(r"(v_.+_g\d+)_c\d+")  # pieces of one recording


class VideoGenData(TaskData):
    settings: VideoGenSettings

    @classmethod
    def describe(cls, settings: VideoGenSettings) -> DataInfo:
        source, model, notes = locate(settings.data, "sliding digits", sliding_digits), settings.model, list[str]()
        if source.path is None:
            raise UsageError(f"{source.name} does not exist, and videos are not read from the Hub; {LAYOUT}")
        videos, captioned = find_videos(source.path, settings.data, notes)
        coder = load_autoencoder(model.autoencoder, device_for_caches(settings.train)) if model.autoencoder else None
        facts: dict[str, Any] = {"clip": _clip_shape(settings, coder)}
        pretrained: list[object] = [coder and coder.fingerprint]
        if captioned and model.text_encoder != "bytes":
            encoder = text_encoder(model.text_encoder, torch.device("cpu"))[1]
            facts["text_width"] = encoder.config.hidden_size
            pretrained.append(weights_digest(encoder))
        if captioned:
            cut = [v.path for v in videos if caption_length(v.text, model.text_encoder) > model.text_length]
            count(notes, f"captions cut to model.text_length={model.text_length}", cut)

        rows, cuts = cut_videos(sorted({video.path for video in videos}), settings, coder)
        # In the order of their contents, so that names change neither the batches nor what is held out.
        videos = sorted(_usable(videos, cuts, settings.data, notes), key=lambda v: (v.text, cuts[v.path].digest))
        if not captioned:
            facts["classes"] = _classes(videos)
        parts = _splits(videos, rows, cuts, facts.get("classes"))
        parts = scored_whole(parts, notes) if source.is_scored_whole else _with_held_out(parts, notes)
        contents = sorted((video.split, video.text, cuts[video.path].digest) for video in videos)
        held_out = {name: _scored(name, part, notes) for name, part in parts.items() if name != "train"}
        return DataInfo(
            name=source.name,
            fingerprint=digest(contents, captioned, pretrained, parts["train"].groups.tolist()),
            splits={"train": parts["train"], **held_out},
            facts=facts,
            notes=notes,
            sample=source.sample,
        )

    @classmethod
    def hold_out(cls, train: Samples) -> tuple[Samples, Samples]:
        assert isinstance(train, Clips)
        kept, held_out = train.parted(10)
        return kept, for_tuning(held_out)

    def transform(self, sample: tuple[Any, ...], training: bool) -> Batch:
        stored, *rest = sample
        clip = latent_from(stored, drawn=training) if self.settings.model.autoencoder else from_bytes(stored)
        return Batch(clip.reshape(self.info.facts["clip"]), *rest)


def _clip_shape(settings: VideoGenSettings, coder: Autoencoder | None) -> list[int]:
    """As the model sees it: the frames of a block lie side by side in the channels."""
    model, frames, channels, stride = settings.model, settings.data.frames, 3, coder.stride if coder else 1
    model.check_patches(stride)
    if coder:
        frames, channels = coder.posterior(np.zeros((1, frames, 3, 2 * stride, 2 * stride), np.uint8)).shape[2:4]
    if frames % model.patch_frames:
        latent = f", which make {frames} latent ones" if coder else ""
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
    count(notes, "unreadable videos left out", broken)
    count(notes, f"videos left out for being shorter than data.frames={data.frames}", short)
    slow = [path for path, cut in cuts.items() if cut.clips and cut.repeated]
    count(notes, f"videos whose frames are repeated to reach data.fps={data.fps}", slow)
    usable = [video for video in videos if cuts[video.path].clips]
    if emptied := {"train", *(video.split for video in videos)} - {video.split for video in usable}:
        raise UsageError("; ".join([f"no video is left in {' or '.join(sorted(emptied))}", *notes]))
    return usable


def _classes(videos: Sequence[Video]) -> list[str]:
    classes = sorted({video.text for video in videos if video.split == "train"})
    if strange := [video for video in videos if video.text not in classes]:
        raise UsageError(f"{strange[0].path} is of the class {strange[0].text!r}, which has no training video")
    return classes


def _splits(
    videos: Sequence[Video], rows: Rows, cuts: Mapping[Path, Cut], classes: Sequence[str] | None
) -> dict[str, Clips]:
    labels = {name: label for label, name in enumerate(classes or ())}
    groups: dict[str, int] = {}
    listed = []
    for video in videos:
        cut, recording = cuts[video.path], _UCF_GROUP.fullmatch(video.path.stem)
        group = groups.setdefault(recording[1] if recording else cut.digest, len(groups))
        condition = labels.get(video.text, video.text)
        listed += [(cut.first_row + clip, condition, group, video.split) for clip in range(cut.clips)]
    chosen, conditions, numbers, names = zip(*listed, strict=True)
    everything = Clips(rows, np.array(chosen), np.array(conditions, dtype=object), np.array(numbers))
    return {name: everything.where(np.array(names) == name) for name in sorted(set(names))}


def _with_held_out(parts: dict[str, Clips], notes: list[str]) -> dict[str, Clips]:
    if len(parts) == 1:
        parts["train"], parts["val"] = parts["train"].parted(HOLD_OUT_EVERY)
        notes.append("no validation split was given, so a fifth of the videos is held out")
    for name in sorted(parts.keys() - {"train"}):
        if shared := np.isin(parts[name].groups, parts["train"].groups).sum():
            notes.append(f"{name} clips that are copies or pieces of training videos: {shared}")
    return parts


def _scored(split: str, clips: Clips, notes: list[str]) -> Numbered:
    if (times := -(-FEWEST_SCORED // len(clips))) > 1:
        notes.append(f"{split} clips: {len(clips)}, each scored {times} times on other noise")
    return Numbered(clips, len(clips) * times)
