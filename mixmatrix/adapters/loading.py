"""Load a swapped model from the folder that its `save_pretrained` wrote: build it, swap it again, and fill it."""

import importlib
import inspect
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from mixmatrix.adapters.saving import CONFIG_FILE, FORMAT, KEY, LIBRARIES
from mixmatrix.adapters.swap import GivenMixer, plugin_for, swap
from mixmatrix.errors import UsageError, one_line
from mixmatrix.extras import require
from mixmatrix.registry.catalog import MIXERS, Plugin
from mixmatrix.registry.plugins.loader import load_plugins
from mixmatrix.registry.seeding import fork_generators


def from_pretrained(
    folder: str | os.PathLike[str], *, plugins: Sequence[GivenMixer] = (), model_class: type | None = None
) -> Any:
    """Load a swapped model of transformers or diffusers from the folder that its `save_pretrained` wrote.

    Args:
        folder: that folder. No code is stored in it, and none is run from it.
        plugins: the classes, files or modules of the model's mixers, unless those are built in or registered.
        model_class: the model's class, if it is your own subclass of the library's.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        UsageError: if the folder holds no swapped model, a plugin is missing, or any weight is missing or left over.
    """
    folder = Path(folder).expanduser()
    config = _read_json(folder / CONFIG_FILE)
    if KEY not in config:
        raise UsageError(f"{folder} holds no swapped model; load it with its own library")
    record = config.pop(KEY)
    if record["format"] > FORMAT or record["library"] not in LIBRARIES:
        raise UsageError(f"{folder} was written by a later mixmatrix; upgrade this one")
    entry, value = record["replaced_entry"]
    del config[entry]
    if value is not None:
        config[entry] = value

    classes = _load(plugins)
    weights = _read_weights(folder / LIBRARIES[record["library"]].weights_file, record["is_sharded"])
    with fork_generators(gpus=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*starts untrained")
        model = _build(folder, config, record, model_class)
        _swap_again(model, record["swaps"], classes, folder)
    _fill(model, weights, folder)
    return model.eval()


def _fill(model: nn.Module, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Load the weights in their own types. Of weights that are tied, only one is stored."""
    own = model.state_dict(keep_vars=True)
    stored = {id(own[name]) for name in weights if name in own}
    missing = [name for name in own if id(own[name]) not in stored]
    misfits = [name for name in weights if name not in own or own[name].shape != weights[name].shape]
    if missing or misfits:
        problem = f"lacks {missing[0]}" if missing else f"has a {misfits[0]} that does not fit the model"
        raise UsageError(f"{folder} {problem}; has a mixer's code changed since it was saved?")
    for name, weight in weights.items():
        own[name].data = own[name].data.to(weight.dtype)
    model.load_state_dict(weights, strict=False)


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be read ({one_line(error)})") from None


def _read_weights(file: Path, is_sharded: bool) -> dict[str, Tensor]:
    """Read the file, or the shards that its index lists. Saving shards leaves an earlier single file in place."""
    index = file.with_name(f"{file.name}.index.json")
    names = set(_read_json(index)["weight_map"].values()) if is_sharded else [file.name]
    try:
        return {key: weight for name in names for key, weight in load_file(file.with_name(name)).items()}
    except (OSError, SafetensorError) as error:
        raise UsageError(f"the weights in {file.parent} cannot be read ({one_line(error)})") from None


def _load(plugins: Sequence[GivenMixer]) -> dict[str, Plugin]:
    """Import the plugins that are files or modules, and return those that are classes by their names."""
    plugins = [plugins] if isinstance(plugins, str | os.PathLike | type) else plugins
    problems = load_plugins([os.fspath(plugin) for plugin in plugins if not isinstance(plugin, type)]).problems
    if problems:
        raise UsageError(problems[0])
    return {plugin.name: plugin for plugin in (plugin_for(each) for each in plugins if isinstance(each, type))}


def _build(folder: Path, config: dict[str, Any], record: Mapping[str, Any], cls: Any) -> Any:
    """Build the model as it was before its swaps, with weights that mean nothing."""
    library, name = record["library"], record["class"]
    require(library, f"loading {folder}")
    cls = cls or getattr(importlib.import_module(library), name, None)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UsageError(f"{folder} holds a {name}, which is no model of {library}; pass it as model_class")
    if library == "diffusers":
        return cls.from_config(config)  # type: ignore[attr-defined]
    return _build_in_transformers(folder, config, record["has_pooler"], cls)


def _build_in_transformers(folder: Path, config: dict[str, Any], has_pooler: bool, cls: Any) -> Any:
    from transformers import GenerationConfig
    from transformers.initialization import no_init_weights

    arguments = {"add_pooling_layer": has_pooler} if "add_pooling_layer" in inspect.signature(cls).parameters else {}
    with no_init_weights(), torch.device("cpu"):
        model = cls._from_config(cls.config_class.from_dict(config), **arguments)
    model.tie_weights()
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _swap_again(model: nn.Module, swaps: Mapping[str, Any], classes: Mapping[str, Plugin], folder: Path) -> None:
    paths_by_swap = defaultdict(list)
    for path, arguments in swaps.items():
        paths_by_swap[json.dumps(arguments)].append(path)
    for paths in paths_by_swap.values():
        arguments = dict(swaps[paths[0]])
        name, is_built_in = arguments.pop("mixer"), arguments.pop("built_in")
        plugin = classes.get(name) or (MIXERS.get(name) if name in MIXERS else None)
        if is_built_in and not (plugin and plugin.built_in):
            raise UsageError(f"{folder} needs the built-in mixer {name!r}, and a plugin has taken that name")
        if plugin is None or plugin.built_in != is_built_in:
            raise UsageError(f"{folder} needs the mixer plugin {name!r}; pass its class or its file in plugins=[...]")
        swap(model, plugin.cls if name in classes else name, layers=paths, **arguments)
