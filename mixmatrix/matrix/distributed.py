"""One cell on several devices, a process each, through Lightning's DDP."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torchmetrics import Metric

from mixmatrix.tasks.settings import TrainSettings

PATIENCE = timedelta(hours=2)  # for the slowest process: scoring a large split is not quick


class Ranks:
    """The processes of a cell. They agree through a group on the CPU, so that no GPU has to be waited for."""

    def __init__(self, train: TrainSettings, rank: int = 0) -> None:
        self.train, self.rank, self.count = train, rank, train.devices * train.nodes
        self.group: Any = None

    def meet(self, place: Path, device: str) -> torch.device:
        """At a file, so that no port is opened for it. Returns this process's device."""
        if self.count == 1:
            return torch.device(device)
        node, local = divmod(self.rank, self.train.devices)
        numbers = {"RANK": self.rank, "GROUP_RANK": node, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": self.train.devices}
        os.environ.update({name: str(value) for name, value in (numbers | {"WORLD_SIZE": self.count}).items()})
        if self.train.nodes == 1:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
        if device == "cuda":
            torch.cuda.set_device(local)
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{place}", PATIENCE, self.count, self.rank)
        self.group = dist.new_group(backend="gloo", timeout=PATIENCE)
        return torch.device(f"cuda:{local}" if device == "cuda" else device)

    def trainer_arguments(self, checkpoint_io: Any) -> dict[str, Any]:
        if self.count == 1:
            return {"devices": 1, "plugins": [LightningEnvironment(), checkpoint_io]}  # even inside a Slurm job
        return {
            "devices": self.train.devices,
            "num_nodes": self.train.nodes,
            "plugins": [TorchElasticEnvironment(), checkpoint_io],  # which only means that they are started already
            "strategy": DDPStrategy(find_unused_parameters=True),
            "use_distributed_sampler": False,  # which would repeat samples to fill the last rank
        }

    def mean(self, values: list[float]) -> list[float]:
        if self.count == 1:
            return values
        dist.all_reduce(total := torch.tensor(values, dtype=torch.float64), group=self.group)
        return (total / self.count).tolist()

    def gather_metrics(self, task: nn.Module) -> None:
        """So that a preview that lists the predictions has all of them."""
        for metric in task.modules() if self.count > 1 else ():
            if isinstance(metric, Metric):
                metric.sync()
