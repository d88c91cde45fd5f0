"""The files that are shipped in the package. Each task has a YAML file, with its presets and its model sizes."""

from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML


def task_config(name: str) -> dict[str, Any]:
    """YAML 1.2, in which 1e-4 is a number."""
    return YAML(typ="safe", pure=True).load(files(__name__).joinpath(f"{name}.yaml").read_bytes())
