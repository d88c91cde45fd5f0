"""Compare replacements for attention across domains, on equal terms.

Only the names in `__all__` and in `mixmatrix.ops` are promised. Each is imported on first use, so that a mixer needs
torch and nothing heavier.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mixmatrix.adapters.loading import from_pretrained
    from mixmatrix.adapters.swap import swap
    from mixmatrix.api import run
    from mixmatrix.errors import CheckFailed, Unsupported, UsageError
    from mixmatrix.mixers.base import Capabilities, Mixer
    from mixmatrix.mixers.collector import log_statistic
    from mixmatrix.mixers.layout import Layout
    from mixmatrix.mixers.needs import TrainingNeeds
    from mixmatrix.mixers.site import Site
    from mixmatrix.registry.catalog import list_mixers, register_mixer, register_task
    from mixmatrix.registry.checks.suite import check_mixer, mixer_checks
    from mixmatrix.registry.factory import create_mixer
    from mixmatrix.registry.slots import Slot
    from mixmatrix.tasks.base import Task
    from mixmatrix.tasks.common.passes import batch_randomness, drawn_for_batch, joined, of_each_pass, pass_weight
    from mixmatrix.tasks.common.readers.cache import cached, file_stamp
    from mixmatrix.tasks.common.readers.labelled_images import LabelledImageSettings, describe_labelled_images
    from mixmatrix.tasks.common.readers.text_files import read_text
    from mixmatrix.tasks.common.transformer import Transformer
    from mixmatrix.tasks.data import DataInfo, TaskData
    from mixmatrix.tasks.predictor import Predictor
    from mixmatrix.tasks.settings import Section, TaskSettings
    from mixmatrix.trained.saved_model import load

__version__ = "0.1.0"
__all__ = [
    "Capabilities",
    "CheckFailed",
    "DataInfo",
    "LabelledImageSettings",
    "Layout",
    "Mixer",
    "Predictor",
    "Section",
    "Site",
    "Slot",
    "Task",
    "TaskData",
    "TaskSettings",
    "TrainingNeeds",
    "Transformer",
    "Unsupported",
    "UsageError",
    "batch_randomness",
    "cached",
    "check_mixer",
    "create_mixer",
    "describe_labelled_images",
    "drawn_for_batch",
    "file_stamp",
    "from_pretrained",
    "joined",
    "list_mixers",
    "load",
    "log_statistic",
    "mixer_checks",
    "of_each_pass",
    "pass_weight",
    "read_text",
    "register_mixer",
    "register_task",
    "run",
    "swap",
]

# The public names of each module.
_EXPORTS = {
    "adapters.loading": ["from_pretrained"],
    "adapters.swap": ["swap"],
    "api": ["run"],
    "errors": ["CheckFailed", "Unsupported", "UsageError"],
    "mixers.base": ["Capabilities", "Mixer"],
    "mixers.collector": ["log_statistic"],
    "mixers.layout": ["Layout"],
    "mixers.needs": ["TrainingNeeds"],
    "mixers.site": ["Site"],
    "registry.catalog": ["list_mixers", "register_mixer", "register_task"],
    "registry.checks.suite": ["check_mixer", "mixer_checks"],
    "registry.factory": ["create_mixer"],
    "registry.slots": ["Slot"],
    "tasks.base": ["Task"],
    "tasks.common.passes": ["batch_randomness", "drawn_for_batch", "joined", "of_each_pass", "pass_weight"],
    "tasks.common.readers.cache": ["cached", "file_stamp"],
    "tasks.common.readers.labelled_images": ["LabelledImageSettings", "describe_labelled_images"],
    "tasks.common.readers.text_files": ["read_text"],
    "tasks.common.transformer": ["Transformer"],
    "tasks.data": ["DataInfo", "TaskData"],
    "tasks.predictor": ["Predictor"],
    "tasks.settings": ["Section", "TaskSettings"],
    "trained.saved_model": ["load"],
}

# MLflow, onnxruntime and the Hugging Face libraries call home unless told otherwise before they are imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
