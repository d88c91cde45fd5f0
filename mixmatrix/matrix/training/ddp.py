"""Train one cell on several devices through Lightning's DDP, with a process for each device."""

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

TIMEOUT = timedelta(hours=2)  # for the slowest process, which may be scoring a large split


class Ranks:
    """This process's place among the processes of a cell. With one device, no method does any communication.

    Args:
        train: the cell's training settings.
        rank: this process's number, over all nodes.
        rendezvous: a file at which the processes find each other, so that no port is opened for that.
    """

    def __init__(self, train: TrainSettings, rank: int = 0, rendezvous: Path | None = None) -> None:
        self.train, self.rank, self.rendezvous = train, rank, rendezvous
        self.count = train.devices * train.nodes
        self.cpu_group: Any = None  # small values are shared on the CPU, so that no GPU has to be waited for

    def connect(self, device_type: str) -> torch.device:
        """Join the cell's other processes, and return this process's device."""
        if self.count == 1:
            return torch.device(device_type)
        node, local_rank = divmod(self.rank, self.train.devices)
        os.environ.update(
            RANK=str(self.rank),
            GROUP_RANK=str(node),
            LOCAL_RANK=str(local_rank),
            LOCAL_WORLD_SIZE=str(self.train.devices),
            WORLD_SIZE=str(self.count),
        )
        if self.train.nodes == 1:  # listen on loopback only
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
        if device_type == "cuda":
            torch.cuda.set_device(local_rank)
        backend = "nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{self.rendezvous}", TIMEOUT, self.count, self.rank)
        self.cpu_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
        return torch.device(f"cuda:{local_rank}" if device_type == "cuda" else device_type)

    def trainer_arguments(self, checkpoint_io: Any) -> dict[str, Any]:
        if self.count == 1:
            # The plain environment keeps Lightning from acting on the variables of a Slurm job.
            return {"devices": 1, "plugins": [LightningEnvironment(), checkpoint_io]}
        return {
            "devices": self.train.devices,
            "num_nodes": self.train.nodes,
            "plugins": [TorchElasticEnvironment(), checkpoint_io],  # tells Lightning that the processes already run
            "strategy": DDPStrategy(find_unused_parameters=True),
            "use_distributed_sampler": False,  # that sampler would repeat samples to fill the last rank
        }

    def mean(self, values: list[float]) -> list[float]:
        """Average each value over the processes."""
        if self.count == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.cpu_group)
        return (totals / self.count).tolist()

    def first_of(self, text: str) -> str:
        """Return the first text that is not empty, of those that the processes give."""
        if self.count == 1:
            return text
        texts = [""] * self.count
        dist.all_gather_object(texts, text, group=self.cpu_group)
        return next(filter(None, texts), "")

    def gather_metrics(self, task: nn.Module) -> None:
        """Give every metric the states of all processes, so that a preview that lists the predictions has them all."""
        if self.count == 1:
            return
        for module in task.modules():
            if isinstance(module, Metric):
                module.sync()

    def release_metrics(self, task: nn.Module) -> None:
        """Undo `gather_metrics`. A metric takes no further batch while it holds the gathered states."""
        for module in task.modules():
            if isinstance(module, Metric) and module._is_synced:
                module.unsync()
