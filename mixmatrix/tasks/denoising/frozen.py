"""What the pretrained networks around a generator have in common."""

import hashlib

import torch
from torch import nn

from mixmatrix.tasks.settings import TrainSettings


def weights_digest(network: nn.Module) -> str:
    """So that a cache and a score follow the weights, and not their name."""
    found = hashlib.sha256()
    for weight in network.state_dict().values():
        found.update(weight.detach().cpu().contiguous().numpy())
    return found.hexdigest()


def device_for_caches(train: TrainSettings) -> torch.device:
    """A login node builds the caches of cells that will run on GPUs, and may have none itself."""
    return torch.device("cuda" if train.device in ("auto", "cuda") and torch.cuda.is_available() else "cpu")
