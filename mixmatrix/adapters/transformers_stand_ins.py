"""The stand-ins for the attention layers of transformers. Each is called like the layer that it replaces."""

import copy
from typing import Any

from torch import Tensor, nn

from mixmatrix.adapters.masks import from_sdpa, split_padding, without_window
from mixmatrix.adapters.pretrained_heads import PretrainedHeads
from mixmatrix.adapters.stand_in import StandIn
from mixmatrix.errors import Unsupported
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.tokens import positions, real_tokens


def check_implementation(config: Any) -> None:
    """Refuse flash attention and the like, which pass padding and packed sequences in forms of their own."""
    if config._attn_implementation not in (None, "eager", "sdpa"):
        raise Unsupported(
            f'use attn_implementation="sdpa" or "eager" with a mixer, not {config._attn_implementation!r}'
        )


class Mixing(StandIn):
    """The base class of the stand-ins in transformers' models."""

    def __init__(self, mixer: Mixer, config: Any) -> None:
        super().__init__(mixer)
        self.config = config
        for module in self.modules():  # or a model that later wraps this one would initialise the weights again
            vars(module)["_is_hf_initialized"] = True

    def convert_mask(self, mask: Tensor | None, x: Tensor) -> Tensor | None:
        check_implementation(self.config)
        return from_sdpa(mask, x.shape[1])


class SelfMixing(Mixing):
    """Stands in for the self-attention of ViT, DINOv2, DistilBERT and DETR."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: Tensor | None = None,
        is_causal: bool | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        keep, mask = split_padding(self.convert_mask(attention_mask, hidden_states), len(hidden_states))
        causal = bool(is_causal) and attention_mask is None
        return self.mix(hidden_states, Layout(keep=keep, mask=mask, pos=position_embeddings), causal), None


class BertMixing(SelfMixing):
    """Stands in for the attention of BERT and RoBERTa, which includes the residual connection and its norm."""

    def __init__(self, mixer: Mixer, config: Any, output: Any) -> None:
        super().__init__(mixer, config)
        self.dropout, self.LayerNorm = nn.Dropout(output.dropout.p), copy.deepcopy(output.LayerNorm)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, None]:
        mixed, _ = super().forward(hidden_states, attention_mask, is_causal=kwargs.get("is_causal"))
        return self.LayerNorm(hidden_states + self.dropout(mixed)), None


class CrossMixing(Mixing):
    """Stands in for the cross-attention of DETR's decoder."""

    def forward(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: Tensor | None = None,
        encoder_position_embeddings: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        keep, mask = split_padding(self.convert_mask(attention_mask, hidden_states), len(hidden_states))
        layout = Layout(
            pos=position_embeddings,
            context=key_value_states,
            context_keep=keep,
            context_pos=encoder_position_embeddings,
            mask=mask,
        )
        return self.mix(hidden_states, layout), None


class DecoderMixing(Mixing):
    """The base class of the stand-ins in a language model. It keeps the mixer's state in the model's cache.

    Args:
        window: the tokens that the replaced layer could read, its own included, if it had a sliding window.
    """

    def __init__(self, mixer: Mixer, config: Any, layer_idx: int, window: int | None = None) -> None:
        super().__init__(mixer, config)
        self.layer_idx, self.window = layer_idx, window

    def among_the_new(self, x: Tensor, allowed: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Return the new tokens' `Layout.keep` and `Layout.mask`. How far back a mixer reads is its own affair."""
        if allowed is None:
            return None, None
        allowed = allowed[..., -x.shape[1] :]
        return split_padding(without_window(allowed, self.window) if self.window else allowed, len(x), causal=True)

    def decode(self, x: Tensor, allowed: Tensor | None, cache: Any) -> Tensor:
        """Mix the new tokens x [B, N, D], after any that the cache holds.

        Args:
            allowed: the mask [B or 1, N, M], whose last N keys are the new tokens.
        """
        from mixmatrix.adapters.transformers_cache import mixer_layer_of

        cached = None if cache is None else mixer_layer_of(cache, self.layer_idx)
        keep, mask = self.among_the_new(x, allowed)
        if cached is not None and cached.length:
            if self.window is None:  # a sliding window's mask does not show all earlier tokens
                cached.check_past(None if allowed is None else allowed[..., : -x.shape[1]])
            return cached.step(self.mixer, x, Layout(keep=keep, mask=mask))

        # The model opens a cache unless told not to. Training and scoring never read it, and want the parallel form.
        # A prompt to generate from has no mask but padding, and none of that at its end.
        may_generate = not self.training and mask is None and (keep is None or keep[:, -1].all())
        if cached is not None and may_generate:
            return cached.step(self.mixer, x, Layout(keep=keep))
        y = self.mix(x, Layout(keep=keep, mask=mask), causal=mask is None)
        if cached is not None:
            cached.defer(x, keep, mask)
        return y


class GPT2Mixing(DecoderMixing):
    """Stands in for GPT-2's attention."""

    def __init__(self, mixer: Mixer, config: Any, layer_idx: int, dropout: float) -> None:
        super().__init__(mixer, config, layer_idx)
        self.resid_dropout = nn.Dropout(dropout)

    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        is_causal: bool | None = None,
        past_key_values: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        x = hidden_states
        if self.mixer.site.cross:
            keep, mask = split_padding(self.convert_mask(encoder_attention_mask, x), len(x))
            y = self.mix(x, Layout(context=encoder_hidden_states, context_keep=keep, mask=mask))
        elif is_causal is False:
            raise Unsupported("a swapped GPT-2 is causal, so it cannot be called with is_causal=False")
        else:
            y = self.decode(x, self.convert_mask(attention_mask, x), past_key_values if cache is None else cache)
        return self.resid_dropout(y), None


class LlamaMixing(DecoderMixing):
    """Stands in for the attention of Llama, Qwen2, Qwen3 and Mistral."""

    keeps_outputs_at_padding = False  # so that padding takes no rotary position, with a cache or without

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        position_ids: Tensor | None = None,
        is_causal: bool | None = None,
        past_key_values: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        if is_causal is False:
            raise Unsupported("a swapped language model is causal, so it cannot be called with is_causal=False")
        allowed = self.convert_mask(attention_mask, hidden_states)
        if position_ids is not None and any(isinstance(part, PretrainedHeads) for part in self.mixer.modules()):
            _check_positions(position_ids, hidden_states, *self.among_the_new(hidden_states, allowed))
        return self.decode(hidden_states, allowed, past_key_values if cache is None else cache), None


def _check_positions(position_ids: Tensor, x: Tensor, keep: Tensor | None, mask: Tensor | None) -> None:
    """A mixer counts the real tokens itself. The model's count may be offset, but not between tokens that meet."""
    offsets = (position_ids - positions(x, keep)).expand(len(x), -1)
    if mask is None:
        real = real_tokens(x, keep)
        differs = (offsets != offsets.gather(1, real.int().argmax(1, keepdim=True))) & real
    else:
        differs = (offsets[:, :, None] != offsets[:, None]) & mask
    if differs.any():
        raise Unsupported(
            "a mixer's rotary positions count the real tokens one by one, and these position_ids do not; "
            "with padding between tokens, pass position_ids=attention_mask.cumsum(1) - 1"
        )
