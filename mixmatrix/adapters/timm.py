"""A mixer in the place of timm's `Attention`, in its `VisionTransformer` or in a model built from its blocks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mixmatrix.adapters.grids import Grid
from mixmatrix.adapters.layer_spec import (
    LINEAR,
    ImageModel,
    LayerSpec,
    altered_projection,
    class_named,
    multihead_state_dict,
    nearest_ancestor,
)
from mixmatrix.adapters.masks import from_sdpa, split_padding
from mixmatrix.adapters.pretrained_heads import PretrainedHeads
from mixmatrix.adapters.stand_in import StandIn
from mixmatrix.errors import Unsupported
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Site

ATTENTION_CLASSES = ("timm.layers.attention.Attention",)


def describe(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    """Describe one of timm's attention layers, given the modules around it."""
    dim = layer.qkv.in_features
    if layer.proj.out_features != dim:
        raise Unsupported(f"a mixer keeps the width, and this layer maps {dim} to {layer.proj.out_features}")
    bias = layer.qkv.bias is not None
    has_qk_norm = not (isinstance(layer.q_norm, nn.Identity) and isinstance(layer.k_norm, nn.Identity))
    spec = LayerSpec(
        site=Site(dim=dim, heads=layer.num_heads, bias=bias, dropout=layer.attn_drop.p, init_std=0.02),
        make_stand_in=lambda mixer: TimmMixing(mixer, layer.proj_drop.p),
        weights=lambda: multihead_state_dict([layer.qkv], layer.proj),
        heads=PretrainedHeads(layer.head_dim, layer.num_heads, (layer.q_norm, layer.k_norm)) if has_qk_norm else None,
        unusual_feature=_unusual_feature(layer),
    )
    vit = nearest_ancestor(ancestors, "timm.models.vision_transformer.VisionTransformer")
    if vit is None:
        return replace(spec, takes_hints=True)

    embedding = vit.patch_embed
    prefix = vit.num_prefix_tokens
    distilled = class_named(vit, "timm.models.deit.VisionTransformerDistilled") is not None
    reads_prefix = None  # with no pooling, the model returns all its tokens
    if vit.global_pool:
        reads_prefix = distilled or vit.global_pool == "token"
    image_model = ImageModel(
        model=vit,
        embedding=embedding if hasattr(embedding, "dynamic_feat_size") else None,
        read_grid=_of_patches,
        default_grid=getattr(embedding, "grid_size", None),
        reads_prefix=reads_prefix,
        readout_advice="" if distilled else 'build it with global_pool="avg"',
        drops_patches=getattr(vit.patch_drop, "prob", 0) > 0,
    )
    site = replace(spec.site, grid_dims=2, max_len=prefix + embedding.num_patches)
    return replace(spec, site=site, prefix=prefix, image_model=image_model)


def _unusual_feature(layer: Any) -> str:
    """Name the first way in which the layer departs from plain attention, or return an empty string."""
    features = {
        "a norm before its output projection": not isinstance(layer.norm, nn.Identity),
        "a gate": layer.gate is not None,
        "heads that do not add up to its width": layer.attn_dim != layer.qkv.in_features,
        "a scale of its own": layer.scale != layer.head_dim**-0.5,
    }
    for feature, is_present in features.items():
        if is_present:
            return feature
    return altered_projection(layer, LINEAR, "qkv", "proj")


def _of_patches(embedding: Any, inputs: tuple[Any, ...], output: Tensor) -> Grid:
    """Return the grid that timm's `PatchEmbed` cuts its input into."""
    return tuple(embedding.dynamic_feat_size(inputs[0].shape[-2:]))


class TimmMixing(StandIn):
    """Stands in for timm's `Attention`."""

    def __init__(self, mixer: Mixer, dropout: float) -> None:
        super().__init__(mixer)
        self.proj_drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        keep, mask = split_padding(from_sdpa(attn_mask, x.shape[1]), len(x))
        return self.proj_drop(self.mix(x, Layout(keep=keep, mask=mask), is_causal))
