"""Describe the attention layers of transformers' models, so that a mixer can take their place."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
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
from mixmatrix.adapters.pretrained_heads import PretrainedHeads
from mixmatrix.adapters.stand_in import StandIn
from mixmatrix.adapters.transformers_stand_ins import (
    BertMixing,
    CrossMixing,
    GPT2Mixing,
    LlamaMixing,
    SelfMixing,
    check_implementation,
)
from mixmatrix.errors import Unsupported
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.site import Site

VIT, DINOV2, DETR, GPT2, BERT, ROBERTA, DISTILBERT, LLAMA, QWEN2, QWEN3, MISTRAL = (
    f"transformers.models.{name}.modeling_{name}"
    for name in ("vit", "dinov2", "detr", "gpt2", "bert", "roberta", "distilbert", "llama", "qwen2", "qwen3", "mistral")
)
# With these kinds of rotary positions, the frequencies change with the input's length.
_CHANGING_ROTATIONS = ("dynamic", "longrope")


def describe(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    """Describe one of transformers' attention layers, given the modules around it."""
    check_implementation(getattr(layer, "self", layer).config)
    cls = class_named(layer, *ATTENTION_CLASSES)
    spec = _DESCRIBERS[f"{cls.__module__}.{cls.__name__}"](layer, ancestors)
    model = nearest_ancestor(ancestors, "transformers.modeling_utils.PreTrainedModel")
    return replace(spec, prepare_model=partial(_add_output_attentions_guard, model))


# Models of images


def _describe_in_vit(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    vit = nearest_ancestor(ancestors, f"{VIT}.ViTModel")
    if vit is None:
        raise Unsupported("its grid is known to the ViTModel around it; pass that, and choose with layers=")
    classifies = nearest_ancestor(ancestors, f"{VIT}.ViTForImageClassification") is not None
    reads_prefix = None
    if classifies or vit.pooler is not None:
        reads_prefix = True
    elif nearest_ancestor(ancestors, f"{VIT}.ViTForMaskedImageModeling") is not None:
        reads_prefix = False
    advice = "" if classifies else "build it with add_pooling_layer=False"
    return _describe_among_patches(layer, vit, reads_prefix, advice)


def _describe_in_dinov2(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    """DINOv2's classifier reads the mean of the patches too, so it does not depend on the class token."""
    dino = nearest_ancestor(ancestors, f"{DINOV2}.Dinov2Model", f"{DINOV2}.Dinov2Backbone")
    if dino is None:
        raise Unsupported("its grid is known to the Dinov2Model around it; pass that, and choose with layers=")
    return _describe_among_patches(layer, dino, None, "")


def _describe_among_patches(layer: Any, model: Any, reads_prefix: bool | None, readout_advice: str) -> LayerSpec:
    """Describe a layer whose tokens are a class token and the patches of an image."""
    patches = model.embeddings.patch_embeddings
    image_model = ImageModel(
        model=model,
        embedding=patches.projection,
        read_grid=of_feature_map,
        default_grid=tuple(side // patch for side, patch in zip(patches.image_size, patches.patch_size, strict=True)),
        reads_prefix=reads_prefix,
        readout_advice=readout_advice,
    )
    spec = _describe_projections(layer, layer.config.initializer_range)
    site = replace(spec.site, grid_dims=2, max_len=1 + patches.num_patches)
    return replace(spec, site=site, prefix=1, image_model=image_model)


def _describe_in_detr(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    spec = replace(_describe_projections(layer, layer.config.init_std), positions="always")
    if class_named(layer, f"{DETR}.DetrCrossAttention"):
        return replace(spec, site=replace(spec.site, cross=True))
    if class_named(ancestors[-1], f"{DETR}.DetrDecoderLayer"):
        return replace(spec, site=replace(spec.site, max_len=layer.config.num_queries))

    # What remains is the encoder, whose tokens are the cells of a feature map.
    detr = nearest_ancestor(ancestors, f"{DETR}.DetrModel")
    embedding = None if detr is None else detr.position_embedding
    image_model = ImageModel(model=ancestors[-1], embedding=embedding, read_grid=of_feature_map)
    return replace(spec, site=replace(spec.site, grid_dims=2), image_model=image_model)


def _describe_projections(layer: Any, init_std: float) -> LayerSpec:
    """Describe a layer that has `q_proj`, `k_proj`, `v_proj` and `o_proj`, as those of ViT and DETR do."""
    dim, inner_dim = layer.q_proj.in_features, layer.q_proj.out_features
    heads = inner_dim // layer.head_dim
    bias = layer.q_proj.bias is not None
    unusual_feature = altered_projection(layer, LINEAR, "q_proj", "k_proj", "v_proj", "o_proj")
    if inner_dim != dim:
        unusual_feature = "heads that do not add up to its width"

    def make_stand_in(mixer: Mixer) -> StandIn:
        return CrossMixing(mixer, layer.config) if mixer.site.cross else SelfMixing(mixer, layer.config)

    def weights() -> dict[str, Tensor]:
        state_dict = multihead_state_dict([layer.q_proj, layer.k_proj, layer.v_proj], layer.o_proj)
        return _fold_scale_into_queries(state_dict, layer)

    return LayerSpec(
        site=Site(dim=dim, heads=heads, bias=bias, dropout=layer.attention_dropout, init_std=init_std),
        make_stand_in=make_stand_in,
        weights=weights,
        unusual_feature=unusual_feature,
    )


# Encoders of text


def _describe_in_bert(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    config = layer.self.config
    if config.is_decoder or layer.is_cross_attention:
        raise Unsupported(f"this {config.model_type} is a decoder, and swap knows it only as an encoder")
    spec = _describe_in_encoder(
        layer, config, layer.self.dropout.p, "self.query", "self.key", "self.value", "output.dense"
    )
    return replace(spec, make_stand_in=lambda mixer: BertMixing(mixer, config, layer.output))


def _describe_in_distilbert(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    return _describe_in_encoder(layer, layer.config, layer.dropout.p, "q_lin", "k_lin", "v_lin", "out_lin")


def _describe_in_encoder(layer: Any, config: Any, dropout: float, *projections: str) -> LayerSpec:
    *qkv, out = map(layer.get_submodule, projections)
    site = Site(
        dim=config.hidden_size,
        heads=config.num_attention_heads,
        max_len=config.max_position_embeddings,
        dropout=dropout,
        init_std=config.initializer_range,
    )
    return LayerSpec(
        site=site,
        make_stand_in=lambda mixer: SelfMixing(mixer, config),
        weights=lambda: multihead_state_dict(qkv, out),
        unusual_feature=altered_projection(layer, LINEAR, *projections),
    )


# Language models


def _describe_in_llama(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    """Describe a layer of Llama, or of Qwen2, Qwen3 or Mistral, which add biases, QK norm or a sliding window."""
    config = layer.config
    rotary: Any = next((model.rotary_emb for model in reversed(ancestors) if hasattr(model, "rotary_emb")), None)
    if rotary is None:
        raise Unsupported("its rotary positions are known to the model around it; pass that, and choose with layers=")
    if not getattr(config, "is_causal", True):
        raise Unsupported("a language model is swapped as causal, and this one has is_causal=False")
    # Qwen says for each layer whether it has a window, and Mistral for the whole model.
    owner = config if class_named(layer, f"{MISTRAL}.MistralAttention") else layer
    window = getattr(owner, "sliding_window", None)

    unusual_feature = altered_projection(layer, LINEAR, "q_proj", "k_proj", "v_proj", "o_proj")
    if rotary.rope_type in _CHANGING_ROTATIONS:
        unusual_feature = f"rotary positions of the type {rotary.rope_type!r}"
    norms = (layer.q_norm, layer.k_norm) if hasattr(layer, "q_norm") else (nn.Identity(), nn.Identity())
    site = Site(
        dim=config.hidden_size,
        heads=config.num_attention_heads,
        causal=True,
        max_len=config.max_position_embeddings,
        bias=layer.q_proj.bias is not None,
        dropout=layer.attention_dropout,
        init_std=config.initializer_range,
    )
    return LayerSpec(
        site=site,
        make_stand_in=lambda mixer: LlamaMixing(mixer, config, layer.layer_idx, window),
        weights=lambda: multihead_state_dict([layer.q_proj, layer.k_proj, layer.v_proj], layer.o_proj),
        heads=PretrainedHeads(
            layer.head_dim, config.num_key_value_heads, norms, rotary.inv_freq, rotary.attention_scaling
        ),
        window=window,
        unusual_feature=unusual_feature,
    )


def _describe_in_gpt2(layer: Any, ancestors: Sequence[nn.Module]) -> LayerSpec:
    config = layer.config
    cross = layer.is_cross_attention
    if not getattr(config, "is_causal", True):
        raise Unsupported("a GPT-2 is swapped as causal, and this one has is_causal=False")
    names = ("q_attn", "c_attn", "c_proj") if cross else ("c_attn", "c_proj")

    def weights() -> dict[str, Tensor]:
        # GPT-2's Conv1D is a linear layer whose weight is transposed.
        parts = [getattr(layer, name) for name in names]
        *qkv, out = (SimpleNamespace(weight=part.weight.T, bias=part.bias) for part in parts)
        return _fold_scale_into_queries(multihead_state_dict(qkv, out), layer)

    site = Site(
        dim=layer.embed_dim,
        heads=layer.num_heads,
        causal=not cross,
        cross=cross,
        max_len=config.n_positions,
        dropout=layer.attn_dropout.p,
        init_std=config.initializer_range,
        out_init_std=config.initializer_range / math.sqrt(2 * config.n_layer),
    )
    return LayerSpec(
        site=site,
        make_stand_in=lambda mixer: GPT2Mixing(mixer, config, layer.layer_idx, layer.resid_dropout.p),
        weights=weights,
        unusual_feature=altered_projection(layer, "transformers.pytorch_utils.Conv1D", *names),
    )


def _fold_scale_into_queries(weights: dict[str, Tensor], layer: Any) -> dict[str, Tensor]:
    """Scale the queries' weights if the layer's scale is not 1 / sqrt(d), as in some GPT-2s."""
    factor = layer.scaling * math.sqrt(layer.head_dim)
    if not math.isclose(factor, 1):
        for name in weights.keys() & {"in_proj_weight", "in_proj_bias"}:
            weights[name].chunk(3)[0].mul_(factor)  # multihead_state_dict made a copy
    return weights


def _add_output_attentions_guard(model: nn.Module | None) -> None:
    if model is not None and _refuse_attentions not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_refuse_attentions, with_kwargs=True)


def _refuse_attentions(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse `output_attentions`. The swapped layers would be missing from the tuple, and the others misnumbered."""
    asked = kwargs.get("output_attentions", model.config.output_attentions)
    if asked and any(isinstance(module, StandIn) for module in model.modules()):
        raise Unsupported("a swapped layer has no attention weights, so output_attentions must be off")


_DESCRIBERS = {
    f"{VIT}.ViTAttention": _describe_in_vit,
    f"{DINOV2}.Dinov2Attention": _describe_in_dinov2,
    f"{DETR}.DetrSelfAttention": _describe_in_detr,
    f"{DETR}.DetrCrossAttention": _describe_in_detr,
    f"{BERT}.BertAttention": _describe_in_bert,
    f"{ROBERTA}.RobertaAttention": _describe_in_bert,
    f"{DISTILBERT}.DistilBertSelfAttention": _describe_in_distilbert,
    f"{GPT2}.GPT2Attention": _describe_in_gpt2,
    f"{LLAMA}.LlamaAttention": _describe_in_llama,
    f"{QWEN2}.Qwen2Attention": _describe_in_llama,
    f"{QWEN3}.Qwen3Attention": _describe_in_llama,
    f"{MISTRAL}.MistralAttention": _describe_in_llama,
}
ATTENTION_CLASSES = tuple(_DESCRIBERS)
