"""PADRe (Letourneau et al., arXiv 2407.11306), reconstructed: its authors have released no code.

    Y_i     = T_i(L_i(X))                     i = 1 .. degree
    Z_1     = Y_1
    Z_{i+1} = T'_i(L'_i(Z_i)) * Y_{i+1}
    Y       = sum_{i >= 2} w_i * Z_i          the block's residual supplies degree 1

The recursion and the kernel of 11 are the paper's. Ours are: depthwise T after dense L, a w for each channel, the
handling of padding and class tokens, and the causal and block-causal forms.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.errors import Unsupported, UsageError
from mixmatrix.mixers.base import Capabilities, Mixer, State
from mixmatrix.mixers.convolution import TokenConvolution, real_first
from mixmatrix.mixers.layout import PLAIN, Layout
from mixmatrix.mixers.site import Site
from mixmatrix.mixers.tokens import drop_padding, take, wide


class PADRe(Mixer):
    """Products of local convolutions, a polynomial in the input. Linear in length; our reconstruction.

    It is local, and prefix tokens skip its convolutions, so a class token learns nothing from the others.

    Args:
        degree: of the polynomial; the paper evaluates 2, 3 and 4.
        kernel: taps along each axis.
        frames: taps along time in a video.
        out_proj: add an output projection.
        norm: RMS-normalise each Z_i before it is mixed again; the result is no longer a polynomial.
    """

    version = 1
    capabilities = Capabilities(causal=True, padding=True)

    def __init__(
        self, site: Site, degree: int = 2, kernel: int = 11, frames: int = 3, out_proj: bool = False, norm: bool = False
    ) -> None:
        super().__init__(site)
        if degree < 2:
            raise UsageError(f"degree must be at least 2, not {degree}")
        if min(kernel, frames) < 1 or kernel % 2 == 0 or frames % 2 == 0:
            raise UsageError(f"kernel and frames must be odd and positive, not {kernel} and {frames}")
        self.degree, self.norm = degree, norm

        self.axes = 1 if site.causal is True else site.grid_dims  # a causal grid is read row by row
        taps = (frames, kernel, kernel) if self.axes == 3 else (kernel,) * self.axes
        self.capabilities = replace(self.capabilities, grid=site.causal is not True, block_causal=self.axes > 1)

        # In order of use: (L_1, T_1), then (L'_i, T'_i) and (L_{i+1}, T_{i+1}) for each further degree.
        self.linears = nn.ModuleList(nn.Linear(site.dim, site.dim) for _ in range(2 * degree - 1))
        self.convolutions = nn.ModuleList(TokenConvolution(site.dim, taps, bool(site.causal)) for _ in self.linears)
        self.w = nn.Parameter(torch.ones(degree - 1, site.dim))
        self.out = nn.Linear(site.dim, site.dim) if out_proj else nn.Identity()

    def forward(self, x: Tensor, layout: Layout = PLAIN) -> Tensor:
        return self._mix(x, layout, None)[0]

    def step(self, x: Tensor, state: State = None, layout: Layout = PLAIN) -> tuple[Tensor, State]:
        return self._mix(x, layout, state)

    def polynomial(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        pasts = list(state or [None] * len(self.linears))

        def TL(i: int, tokens: Tensor) -> Tensor:
            mixed, pasts[i] = self.convolutions[i](self.linears[i](tokens.to(x.dtype)), layout, pasts[i])
            return wide(mixed)

        z, terms = TL(0, x), []
        for i in range(1, self.degree):
            if self.norm and i > 1:
                z = F.rms_norm(z, z.shape[-1:], eps=1e-6)
            z = TL(2 * i - 1, z) * TL(2 * i, x)
            terms.append(self.w[i - 1] * z)
        return self.out(sum(terms[1:], terms[0]).to(x.dtype)), tuple(pasts)

    def _mix(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State]:
        if self.site.causal == "block":
            _check_block_is_frame(layout)
        x = drop_padding(x, layout.keep)
        if layout.keep is None or self.axes > 1:
            return self.polynomial(x, layout, state)
        order = real_first(layout.keep, layout.prefix)
        y, state = self.polynomial(take(x, order), replace(layout, keep=layout.keep.gather(1, order)), state)
        return take(y, order.argsort(dim=1)), state

    def no_weight_decay(self) -> set[str]:
        return {"w"}  # per-channel gains


def _check_block_is_frame(layout: Layout) -> None:
    grid = layout.grid or ()
    if not grid or layout.prefix or (layout.block or math.prod(grid)) != math.prod(grid[1:]):
        raise Unsupported("block-causal PADRe needs a grid with no prefix, and blocks of exactly one frame")
