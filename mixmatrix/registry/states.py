"""Measure the state that a mixer keeps as it decodes, and find the option that sets its size."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mixmatrix.errors import Unsupported, UsageError
from mixmatrix.mixers.site import Site
from mixmatrix.registry.bridges import unbridged
from mixmatrix.registry.catalog import Plugin
from mixmatrix.registry.factory import build_mixer
from mixmatrix.registry.options import default_values
from mixmatrix.registry.seeding import fork_generators


@torch.no_grad()
def state_size(plugin: Plugin, options: Mapping[str, Any], site: Site, tokens: int) -> int:
    """Count the floating-point numbers that the mixer's causal form holds for one sample after this many tokens.

    Raises:
        Unsupported: if the mixer has no causal form, or no `step` that would show its state.
    """
    causal_site = replace(site, causal=True, cross=False, grid_dims=1, max_len=max(tokens, site.max_len or 0))
    with fork_generators(gpus=[]):
        try:
            mixer = unbridged(build_mixer(plugin, options, causal_site, adapt=False, uses={"step"})).eval()
        except Unsupported as error:
            raise Unsupported(f"{plugin.name} has no causal form, and so no state") from error
        if not mixer.streams:
            raise Unsupported(f"{plugin.name} defines no step, so the size of its state is unknown")
        _, state = mixer.step(torch.randn(1, tokens, site.dim))
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
    return sum(2 * leaf.numel() if leaf.is_complex() else leaf.numel() * leaf.is_floating_point() for leaf in tensors)


def state_option(plugin: Plugin) -> str | None:
    """Return the option that the mixer names in its class attribute `state_option`, or None if it names none."""
    name = getattr(plugin.cls, "state_option", None)
    if name is not None and type(default_values(plugin).get(name)) not in (int, float):
        raise UsageError(f"{plugin.name}: state_option must name an option whose default is a number, not {name!r}")
    return name
