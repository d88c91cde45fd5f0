"""A convolution whose filter is as long as the sequence, through the FFT."""

import torch
from torch import Tensor


def long_convolution(u: Tensor, back: Tensor, ahead: Tensor | None = None) -> Tensor:
    """y_t = sum_{j <= t} back[t - j] u_j + sum_{j >= t} ahead[j - t] u_j, for u [B, N, D] and filters [<= N, D].

    All must be float32 or wider. Causality holds up to rounding.
    """
    N = u.shape[1]
    if not len(u):  # which the FFT libraries refuse
        return u
    size = 2 * N  # at N the convolution would wrap around, and read the future
    response = torch.fft.rfft(back.T, size)
    if ahead is not None:
        response = response + torch.fft.rfft(ahead.T, size).conj()
    return torch.fft.irfft(torch.fft.rfft(u.mT, size) * response, size)[..., :N].mT
