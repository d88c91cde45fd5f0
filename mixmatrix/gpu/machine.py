"""Find out whether the device works, and what the report's figures are measured on."""

import importlib.metadata

import torch

from mixmatrix.devices import describe_hardware, open_device
from mixmatrix.gpu.checks import Finding, Settings


def check_machine(name: str) -> Finding:
    device = open_device(Settings())
    figures = {"hardware": describe_hardware(Settings(), threads=1), "torch": torch.__version__}
    if device.type == "cuda":
        figures["memory"] = f"{torch.cuda.get_device_properties().total_memory / 2**30:.0f} GiB"
    for library in ("triton", "fla-core"):
        versions = [found.version for found in importlib.metadata.distributions(name=library)]
        figures[library] = versions[0] if versions else "not installed"
    return Finding(name, "ok", figures)
