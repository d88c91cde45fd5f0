"""Make `save_pretrained` of transformers and diffusers record a model's swaps. `loading.py` reads such a folder.

The library's own loader would start attention afresh wherever a mixer stands, with no more than a warning. So one entry
of `config.json` is given a value that makes that loader fail, and that says what to use in its place.

The method is wrapped for every model of the library, because the model that is saved may enclose the module that was
swapped. A model with no swapped layer is saved as ever.
"""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mixmatrix.errors import Unsupported

FORMAT = 1
CONFIG_FILE, KEY = "config.json", "mixmatrix"

_ADVICE = "this model has mixers in the place of attention, so load it with mixmatrix.from_pretrained"


class Library(NamedTuple):
    module: str
    base_class: str  # of its models, in that module
    stopper: str  # the entry of the configuration that stops its loader
    weights_file: str


LIBRARIES = {
    "transformers": Library(
        "transformers.modeling_utils", "PreTrainedModel", "transformers_weights", "model.safetensors"
    ),
    "diffusers": Library(
        "diffusers.models.modeling_utils", "ModelMixin", "norm_type", "diffusion_pytorch_model.safetensors"
    ),
}


def wrap_save_pretrained() -> None:
    """Wrap the method in each library that has been imported, once."""
    for library, (module, name, *_) in LIBRARIES.items():
        base = getattr(sys.modules.get(module), name, None)
        if base is not None and not hasattr(base.save_pretrained, "records_swaps"):
            base.save_pretrained = _recording_swaps(base.save_pretrained, library)


def _recording_swaps(save: Callable[..., Any], library: str) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        modules = model.named_modules(remove_duplicate=False)
        swaps = {path: module.swap_arguments for path, module in modules if hasattr(module, "swap_arguments")}
        if not swaps:
            return save(model, save_directory, *args, **kwargs)

        # Refuse before anything is written.
        given = inspect.signature(save).bind(model, save_directory, *args, **kwargs).arguments
        if given.get("push_to_hub"):
            raise Unsupported("a swapped model cannot be saved and uploaded at once; call its push_to_hub instead")
        try:
            json.dumps(swaps)
        except TypeError as error:
            raise Unsupported(f"a mixer's options must fit into {CONFIG_FILE}: {error}") from None

        if library == "transformers":
            kwargs["save_original_format"] = False  # or the weights get the names that they had in older releases
        result = save(model, save_directory, *args, **kwargs)
        if given.get("is_main_process", True) and getattr(model, "should_save_on_this_rank", bool)(True):
            _mark_config(Path(save_directory, CONFIG_FILE), model, library, swaps)
        return result

    vars(save_pretrained)["records_swaps"] = True
    return save_pretrained


def _mark_config(file: Path, model: Any, library: str, swaps: dict[str, Any]) -> None:
    config = json.loads(file.read_bytes())
    *_, stopper, weights_file = LIBRARIES[library]
    whole, index = (file.with_name(weights_file + suffix) for suffix in ("", ".index.json"))
    is_sharded = index.exists() and (not whole.exists() or index.stat().st_mtime_ns > whole.stat().st_mtime_ns)
    config[KEY] = {
        "format": FORMAT,
        "library": library,
        "class": type(model).__name__,
        "has_pooler": getattr(model, "pooler", None) is not None,
        "is_sharded": is_sharded,
        "swaps": swaps,
        "replaced_entry": [stopper, config.get(stopper)],
    }
    config[stopper] = _ADVICE
    file.write_text(json.dumps(config, indent=2))
