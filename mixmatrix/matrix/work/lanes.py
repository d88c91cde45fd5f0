"""How many cells a machine takes at once, so that no core or GPU has two."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mixmatrix.errors import UsageError
from mixmatrix.tasks.settings import TrainSettings

MOST_DEFAULT_JOBS = 8


class Lanes(NamedTuple):
    gpus: list[str]  # for each lane, as CUDA_VISIBLE_DEVICES has them; empty strings on a CPU
    cores: int  # of each
    remark: str = ""  # why they are fewer than was asked


def visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def share_out(cells: Sequence[tuple[str, TrainSettings]], jobs: int | None, cores: int, gpus: Sequence[str]) -> Lanes:
    """`cells` are kinds of device with settings. A CPU cell's threads never follow from `jobs`: they move its score."""
    if any(train.nodes > 1 for _, train in cells):
        raise UsageError("train.nodes above 1 needs --executor slurm")
    on_cpu = [train for kind, train in cells if kind == "cpu"]
    threads = max((train.threads * train.devices if train.threads else cores for train in on_cpu), default=1)
    each = max((train.devices for kind, train in cells if kind == "cuda"), default=0)
    if each > len(gpus):
        raise UsageError(f"train.devices is {each}, and there are {len(gpus)} GPUs here")

    room, why = max(cores // threads, 1), f"a cell has {threads} of the {cores} cores, which train.threads sets"
    if each and len(gpus) // each < room:
        room, why = len(gpus) // each, f"a cell has {each} of the {len(gpus)} GPUs"
    if any(kind == "mps" for kind, _ in cells):
        room, why = 1, "there is one GPU"
    count = min(room, jobs or (room if each else MOST_DEFAULT_JOBS))
    remark = f"{count} at a time and not {jobs}, since {why}" if jobs and jobs > room else ""
    return Lanes([",".join(gpus[lane * each : (lane + 1) * each]) for lane in range(count)], cores // count, remark)
