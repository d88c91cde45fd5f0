"""A convolution whose filter is as long as the sequence, through the FFT."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.mixers.fast.tuned import tuned_for

# A CPU transforms one slab of channels at a time, so that it stays in the cache.
SLAB_VALUES = 2**18
MIN_SLAB_CHANNELS = 16


def long_convolution(u: Tensor, back: Tensor, ahead: Tensor | None = None) -> Tensor:
    """y_t = sum_{j <= t} back[t - j] u_j + sum_{j >= t} ahead[j - t] u_j, for u [B, N, D] and filters [<= N, D].

    All must be float32 or wider. Causality holds up to rounding.
    """
    N = u.shape[1]
    if u.shape[0] == 0:  # which the FFT libraries refuse
        return u
    slab = max(SLAB_VALUES // (len(u) * N), MIN_SLAB_CHANNELS) if tuned_for(u) else u.shape[2]
    if slab < u.shape[2]:
        slabs = [part.split(slab, dim=-1) for part in (u, back, ahead) if part is not None]
        return torch.cat([long_convolution(*arguments) for arguments in zip(*slabs, strict=True)], dim=-1)
    size = 2 * N  # at N the convolution would wrap around, and read the future
    # ONNX Runtime cannot invert a one-sided transform whose length varies.
    fft, ifft = (torch.fft.fft, torch.fft.ifft) if torch.compiler.is_exporting() else (torch.fft.rfft, torch.fft.irfft)
    response = fft(back.T, size)
    if ahead is not None:
        response = response + fft(ahead.T, size).conj()
    return ifft(fft(u.mT, size) * response, size).real[..., :N].mT


def convolve_next(
    past: Tensor, new: Tensor, echoes: list[Tensor], back: Callable[[int], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Return y_t for u_t = `new` [B, 1, D], in time that on average grows as log^2 t. `back(lags)` gives the filter.

    The binary digits of t cut the past [B, t, D] into blocks. A block's echo is what it adds to as many outputs after
    it, and is computed once. `echoes` are those of the token before, the longest first, or none.
    """
    t = past.shape[1]
    sizes = [2**digit for digit in reversed(range(t.bit_length())) if t >> digit & 1]
    echoes = echoes[: len(sizes) - 1]
    for size in sizes[len(echoes) :]:
        end = t - t % size
        h = back(2 * size)
        echoes.append(long_convolution(F.pad(past[:, end - size : end], (0, 0, 0, size)), h)[:, size:].contiguous())
    return sum((echo[:, t % echo.shape[1], None] for echo in echoes), h[0] * new), echoes
