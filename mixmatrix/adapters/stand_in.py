"""The base class of the modules that stand in for a library's attention layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mixmatrix.adapters.grids import Grid, GridWatch
from mixmatrix.adapters.masks import causal_mask, intersect
from mixmatrix.adapters.saving import wrap_save_pretrained
from mixmatrix.errors import Unsupported
from mixmatrix.mixers.attention import Attention
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.tokens import source_keep


def is_plain_attention(mixer: Mixer) -> bool:
    """Return whether the mixer computes what the replaced layer did, and so must give that layer's outputs."""
    return type(mixer) is Attention and not mixer.rotary


class StandIn(nn.Module):
    """Holds a mixer. A subclass is called like the layer that it replaces, and translates the call for `mix`."""

    causal_advice = ""  # is added to the error about a mask that the mixer cannot take
    keeps_outputs_at_padding = True  # with plain attention
    swap_arguments: dict[str, Any]  # that would make this stand-in again, which `save_pretrained` records

    def __init__(self, mixer: Mixer) -> None:
        super().__init__()
        self.mixer = mixer
        self.grid: Grid | GridWatch | None = None
        self.prefix = 0
        self.writes_to_prefix = True
        wrap_save_pretrained()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        wrap_save_pretrained()  # a model may be unpickled in a process that has swapped nothing

    def mix(self, x: Tensor, layout: Layout, causal: bool = False) -> Tensor:
        """Call the mixer, adding the grid and the prefix. With `causal`, the call is causal whatever its mask."""
        mask = self._mask_for_the_mixer(x, layout, causal)
        if mask is not None and not self.mixer.capabilities.mask:
            raise Unsupported(f"this mixer takes no mask but padding{self.causal_advice}")

        # The libraries' attention hides padding from the keys only, and models do read its outputs at the padding.
        keep = source_keep(layout)
        is_exact = self.keeps_outputs_at_padding and is_plain_attention(self.mixer)
        if keep is not None and not self.mixer.site.cross and is_exact:
            layout = replace(layout, keep=None)
            mask = intersect(mask, keep[:, None].expand(-1, x.shape[1], -1))

        grid = self.grid
        if isinstance(grid, GridWatch):
            grid = grid.grid(x.shape[1] - self.prefix, needed=self.mixer.capabilities.grid)
        return self.mixer(x.contiguous(), replace(layout, mask=mask, grid=grid, prefix=self.prefix))

    def _mask_for_the_mixer(self, x: Tensor, layout: Layout, causal: bool) -> Tensor | None:
        """Return the call's mask, or None if it hides nothing that the mixer does not hide by itself."""
        mask = layout.mask
        N = x.shape[1]
        M = N if layout.context is None else layout.context.shape[1]
        if mask is not None and mask.shape[1:] != (N, M):
            raise ValueError(f"expected a mask of {N} queries by {M} keys, not {list(mask.shape[1:])}")
        if not self.mixer.site.causal:
            if causal:
                mask = intersect(mask, causal_mask(N, M, x.device))
            return None if mask is None or mask.all() else mask

        if not causal and N > 1 and (mask is None or mask.triu(1).any()):
            raise Unsupported("this mixer was swapped in as causal, and the call lets tokens read ahead")
        return None if mask is None or (mask | ~causal_mask(N, M, x.device)).all() else mask
