"""The description of an attention layer that each library's adapter gives to `swap`, and helpers to make one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mixmatrix.adapters.grids import Grid, GridReader
from mixmatrix.adapters.pretrained_heads import PretrainedHeads
from mixmatrix.adapters.stand_in import StandIn
from mixmatrix.errors import UsageError
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.site import Site

LINEAR = "torch.nn.modules.linear.Linear"


@dataclass(frozen=True, kw_only=True)
class ImageModel:
    """The model whose embedding turns images into a layer's tokens.

    Attributes:
        embedding: the module whose calls show each image's grid, or None if it cannot be found.
        read_grid: takes the grid from one such call.
        default_grid: the grid of the image size that the model was built for.
        reads_prefix: whether the model's output is read from the class token. None if that is up to its caller.
        readout_advice: how to make the model read something else.
        drops_patches: whether the model has patch dropout.
    """

    model: nn.Module
    embedding: nn.Module | None
    read_grid: GridReader
    default_grid: Grid | None = None
    reads_prefix: bool | None = None
    readout_advice: str = ""
    drops_patches: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """All that `swap` needs to know about one attention layer.

    Attributes:
        make_stand_in: wraps a mixer in a module that is called like the layer.
        weights: returns the layer's weights, under the names that `torch.nn.MultiheadAttention` has for them.
        heads: what the layer does to its heads beyond projecting them, if anything.
        window: the tokens that a causal layer reads, its own included, if it has a sliding window.
        unusual_feature: what else the layer has, such as "a gate". Empty if there is nothing.
        positions: whether the model adds positions to the queries and keys.
        takes_hints: whether only the user can know how the layer is called. See `CallHints`.
        prefix: the number of tokens before the grid.
        grid: the shape of the tokens, if the user has given a fixed one.
        prepare_model: changes the rest of the model. It is called once nothing can be refused any more.
    """

    site: Site
    make_stand_in: Callable[[Mixer], StandIn]
    weights: Callable[[], Mapping[str, Tensor]]
    heads: PretrainedHeads | None = None
    window: int | None = None
    unusual_feature: str = ""
    positions: Literal["always", "maybe", "never"] = "never"
    takes_hints: bool = False
    prefix: int = 0
    grid: Grid | None = None
    image_model: ImageModel | None = None
    prepare_model: Callable[[], None] = lambda: None


@dataclass(frozen=True, kw_only=True)
class CallHints:
    """What the user has told `swap` about how the layers are called. None stands for an argument that was left out."""

    causal: bool | None
    cross: bool | None
    grid: Grid | None
    prefix: int | None

    def __post_init__(self) -> None:
        for name in ("causal", "cross"):
            if not isinstance(getattr(self, name), bool | None):
                raise UsageError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.prefix is not None and not _is_int(self.prefix, minimum=0):
            raise UsageError(f"prefix must be a number of tokens, not {self.prefix!r}")
        if self.grid is not None and not _is_grid(self.grid):
            raise UsageError(f"grid must be one to three sizes, as in grid=(14, 14), not {self.grid!r}")

    def apply_to(self, spec: LayerSpec) -> LayerSpec:
        """Return the description with the hints filled in. Refuse a hint that contradicts what the model says."""
        if not spec.takes_hints:
            known = {"causal": spec.site.causal, "cross": spec.site.cross, "prefix": spec.prefix, "grid": None}
            for name, value in known.items():
                if getattr(self, name) not in (None, value):
                    raise UsageError(f"{name} is read from this model, so leave it out")
            return spec
        cross = spec.site.cross or bool(self.cross)
        causal = bool(self.causal) and not cross
        grid = None if self.grid is None else tuple(self.grid)
        site = replace(spec.site, cross=cross, causal=causal, grid_dims=1 if grid is None else len(grid))
        return replace(spec, site=site, grid=grid, prefix=self.prefix or 0)


def _is_int(value: object, minimum: int) -> bool:
    return type(value) is int and value >= minimum


def _is_grid(value: object) -> bool:
    return isinstance(value, Sequence) and 1 <= len(value) <= 3 and all(_is_int(size, minimum=1) for size in value)


def class_named(module: nn.Module, *names: str) -> Any:
    """Return the first of the module's classes that has one of these full names, or None.

    Unlike `isinstance`, this needs no import of a model that is not in use.
    """
    return next((cls for cls in type(module).__mro__ if f"{cls.__module__}.{cls.__name__}" in names), None)


def nearest_ancestor(ancestors: Sequence[nn.Module], *class_names: str) -> Any:
    """Return the innermost ancestor of one of these classes, or None."""
    return next((module for module in reversed(ancestors) if class_named(module, *class_names)), None)


def multihead_state_dict(qkv: Sequence[Any], out: Any) -> dict[str, Tensor]:
    """Return the state dict of a `torch.nn.MultiheadAttention` that has the weights of these linear layers.

    Args:
        qkv: the layers whose outputs, one after the other, are the queries, the keys and the values.
        out: the output projection.
    """
    weights = {"in_proj_weight": torch.cat([layer.weight for layer in qkv]), "out_proj.weight": out.weight}
    if qkv[0].bias is not None:
        weights["in_proj_bias"] = torch.cat([layer.bias for layer in qkv])
    if out.bias is not None:
        weights["out_proj.bias"] = out.bias
    return weights


def altered_projection(layer: nn.Module, class_name: str, *names: str) -> str:
    """Describe the first named projection that does more than its weights say, as after LoRA or quantisation.

    Return an empty string if all are plain modules of the class `class_name`.
    """
    for name in names:
        projection = layer.get_submodule(name)
        cls = type(projection)
        if f"{cls.__module__}.{cls.__name__}" != class_name or "forward" in vars(projection):
            return f"a {name} that was wrapped or replaced ({cls.__name__})"
        if projection._forward_pre_hooks or projection._forward_hooks:
            return f"a hook on {name}"
    return ""
