"""A mixer's state as one layer of transformers' cache, so that `generate` carries, reorders and returns it."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from mixmatrix.errors import Unsupported
from mixmatrix.mixers.base import Mixer, State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.ops.tokens import real_tokens


def mixer_layer_of(cache: Any, index: int) -> "MixerCacheLayer":
    """Return the mixer's layer of a cache. On first use it replaces the empty layer of keys and values at `index`."""
    cache = getattr(cache, "self_attention_cache", cache)
    layers = getattr(cache, "layers", [])
    while getattr(cache, "layer_class_to_replicate", None) and len(layers) <= index:
        layers.append(cache.layer_class_to_replicate())
    layer = layers[index] if index < len(layers) else None
    if isinstance(layer, MixerCacheLayer):
        return layer
    if layer is None or type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or cache.offloading:
        raise Unsupported(
            "a mixer keeps its state in the default DynamicCache; it cannot be static, quantised or offloaded"
        )
    if layer.get_seq_length():
        raise Unsupported("this cache holds the keys and values of a model that was not swapped; start a new one")
    layers[index] = MixerCacheLayer(getattr(layer, "sliding_window", None))
    return layers[index]


class MixerCacheLayer(CacheLayerMixin):
    """Holds a mixer's decoding state, and answers the calls that transformers makes on a layer of its cache.

    Args:
        window: the sliding window of the layer that it replaces. The other layers' masks may be sized by this one.
    """

    supports_early_init = False

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window, self.is_sliding = window, window is not None
        self.reset()

    def reset(self) -> None:
        self.state: State = None
        self.deferred: tuple[Tensor, Tensor | None, Tensor | None] | None = None  # the arguments of `defer`
        self.length = 0  # tokens so far, padding included
        self.real: Tensor | None = None  # [B], real tokens so far

    def step(self, mixer: Mixer, x: Tensor, layout: Layout) -> Tensor:
        if self.deferred is not None:
            earlier, keep, mask = self.deferred
            _, self.state = mixer.step(earlier, None, Layout(keep=keep, mask=mask))
            self.deferred = None
        y, self.state = mixer.step(x, self.state, layout)
        self._count(x, layout.keep)
        return y

    def defer(self, x: Tensor, keep: Tensor | None, mask: Tensor | None) -> None:
        """Begin with tokens that were mixed in parallel. Their state is computed only if more tokens follow."""
        self.deferred = (x, keep, None if mask is None else mask.expand(len(x), -1, -1))
        self._count(x, keep)

    def check_past(self, allowed: Tensor | None) -> None:
        """Refuse a change to the mask of earlier tokens, because a state cannot forget a token or recall one.

        Only the numbers of tokens are compared, so that the cache's size stays constant.
        """
        assert self.real is not None
        readable = self.length if allowed is None else allowed.sum(2)
        if (self.real[:, None] != readable).any():
            raise Unsupported(
                "the attention mask of earlier tokens has changed, and a mixer's state cannot follow that"
            )

    def _count(self, x: Tensor, keep: Tensor | None) -> None:
        self.length += x.shape[1]
        self.real = real_tokens(x, keep).sum(1) + (0 if self.real is None else self.real)

    def _map_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        self.state, self.deferred, self.real = tree_map_only(Tensor, change, (self.state, self.deferred, self.real))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_rows(lambda rows: rows[beam_idx.to(rows.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_rows(lambda rows: rows[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_rows(lambda rows: rows.repeat_interleave(repeats, dim=0))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise Unsupported("a mixer's state cannot be rolled back, which assisted generation needs")

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        shown = min(self.length, self.window - 1) if self.window else self.length
        return shown + query_length, self.length - shown

    def get_max_length(self) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported("this cache holds a mixer's state where this model has attention; start a new one")

    lazy_initialization = update
