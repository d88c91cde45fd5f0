"""A mixer in the place of the attention of diffusers' DiT."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mixmatrix.adapters.grids import of_feature_map
from mixmatrix.adapters.layer_spec import (
    LINEAR,
    ImageModel,
    LayerSpec,
    altered_projection,
    class_named,
    multihead_state_dict,
    nearest_ancestor,
)
from mixmatrix.adapters.stand_in import StandIn
from mixmatrix.errors import Unsupported
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import PLAIN
from mixmatrix.mixers.site import Site

ATTENTION_CLASSES = ("diffusers.models.attention_processor.Attention",)
DIT = "diffusers.models.transformers.dit_transformer_2d.DiTTransformer2DModel"
_PLAIN_PROCESSORS = [f"diffusers.models.attention_processor.AttnProcessor{suffix}" for suffix in ("", "2_0")]


def is_outside_a_dit(layer: nn.Module, ancestors: Sequence[nn.Module]) -> bool:
    """Every model of diffusers has the same class of attention, and most use it in ways that a mixer cannot follow."""
    return bool(class_named(layer, *ATTENTION_CLASSES)) and nearest_ancestor(ancestors, DIT) is None


def describe(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    """Describe an attention layer of a DiT, given the modules around it."""
    processor = type(layer.processor)
    if f"{processor.__module__}.{processor.__name__}" not in _PLAIN_PROCESSORS:
        raise Unsupported(f"this layer has the processor {processor.__name__}, which a mixer would drop")
    dit = nearest_ancestor(ancestors, DIT)
    grid = (dit.pos_embed.height, dit.pos_embed.width)
    projection, dropout = layer.to_out
    bias = layer.to_q.bias is not None
    return LayerSpec(
        site=Site(dim=layer.query_dim, heads=layer.heads, grid_dims=2, max_len=grid[0] * grid[1], bias=bias),
        make_stand_in=lambda mixer: DiTMixing(mixer, dropout.p),
        weights=lambda: multihead_state_dict([layer.to_q, layer.to_k, layer.to_v], projection),
        unusual_feature=altered_projection(layer, LINEAR, "to_q", "to_k", "to_v", "to_out.0"),
        image_model=ImageModel(model=dit, embedding=dit.pos_embed.proj, read_grid=of_feature_map, default_grid=grid),
    )


class DiTMixing(StandIn):
    """Stands in for the attention of a DiT, which has neither a context nor a mask."""

    def __init__(self, mixer: Mixer, dropout: float) -> None:
        super().__init__(mixer)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, encoder_hidden_states: None = None, attention_mask: None = None) -> Tensor:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise Unsupported("a swapped DiT takes no context and no mask")
        return self.dropout(self.mix(x, PLAIN))
