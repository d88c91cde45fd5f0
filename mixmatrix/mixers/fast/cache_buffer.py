"""Extend a decoding cache without copying it, changing any earlier state, or waiting for a GPU."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mixmatrix.mixers.fast.tuned import runs_eagerly

# For the newest cache of each sequence, the longer buffer that it is the start of. The first call that extends the
# cache takes the buffer, so a second continuation of the same state gets a buffer of its own.
_buffers = WeakTensorKeyDictionary()
_unpadded = WeakTensorKeyDictionary()  # the masks and counts of the caches that have never been given padding


def appended(cache: Tensor, new: Tensor, axis: int) -> Tensor:
    """Return `torch.cat([cache, new], axis)`, at a cost that on average is that of `new` alone."""
    if not runs_eagerly() or torch.is_grad_enabled() or cache.dtype != new.dtype:
        return torch.cat([cache, new], axis)
    old_length = cache.shape[axis]
    length = old_length + new.shape[axis]
    buffer = _buffers.pop(cache, None)
    if buffer is None or buffer.shape[axis] < length or buffer.is_inference() != torch.is_inference_mode_enabled():
        buffer = cache.new_zeros(*cache.shape[:axis], length + length // 4 + 64, *cache.shape[axis + 1 :])
        buffer.narrow(axis, 0, old_length).copy_(cache)
    buffer.narrow(axis, old_length, length - old_length).copy_(new)
    longer = buffer.narrow(axis, 0, length)
    _buffers[longer] = buffer
    return longer


def note_no_padding(record: Tensor, keep: Tensor | None, earlier: Tensor | None) -> None:
    """Note a cache's `record` of its real tokens as whole, if its step has no `keep` and the `earlier` one is whole."""
    if runs_eagerly() and keep is None and (earlier is None or earlier in _unpadded):
        _unpadded[record] = True


def has_no_padding(record: Tensor, whole: int) -> bool:
    """Return True if every entry of `record` is known to be `whole`. A GPU is not asked, since the host would wait."""
    return runs_eagerly() and (record in _unpadded or (record.is_cpu and bool((record == whole).all())))
