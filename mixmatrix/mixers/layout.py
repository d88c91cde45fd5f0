"""What varies from one batch of tokens to the next."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """How the tokens x [B, N, D] are arranged and what each may read. Masks are True where a token may be used."""

    keep: Tensor | None = None  # bool [B, N]: the real tokens
    grid: tuple[int, ...] | None = None  # the shape, row by row, of the tokens after the prefix
    prefix: int = 0  # leading tokens that are off the grid, such as a class token
    block: int | None = None  # real tokens in a block, prefix tokens included, at a block-causal site
    pos: Tensor | None = None  # [B or 1, N, D]: added to queries and keys, not to values
    context: Tensor | None = None  # [B, M, D]: what the tokens read at a cross site
    context_keep: Tensor | None = None  # bool [B, M]
    context_pos: Tensor | None = None  # [B or 1, M, D]
    mask: Tensor | None = None  # bool [B or 1, N, M]: query n may read token m

    def check_shapes(self, x: Tensor) -> None:
        """Raise ValueError if a field does not describe `x`."""
        B, N, D = x.shape
        M = N
        if self.context is not None:
            if self.context.ndim != 3 or self.context.shape[::2] != (B, D):
                raise ValueError(f"Layout.context must have shape [{B}, M, {D}], not {list(self.context.shape)}")
            M = self.context.shape[1]
            if M == 0:
                raise ValueError("Layout.context needs at least one token; Layout.context_keep can hide them all")
        elif self.context_keep is not None or self.context_pos is not None:
            raise ValueError("Layout.context_keep and Layout.context_pos need Layout.context")

        for name, mask in (("keep", self.keep), ("context_keep", self.context_keep), ("mask", self.mask)):
            if mask is not None and mask.dtype != torch.bool:
                raise ValueError(f"Layout.{name} must be bool, True where a token may be used, not {mask.dtype}")
        _check_shape("keep", self.keep, (B, N))
        _check_shape("context_keep", self.context_keep, (B, M))
        _check_shape("pos", self.pos, (B, N, D), (1, N, D))
        _check_shape("context_pos", self.context_pos, (B, M, D), (1, M, D))
        _check_shape("mask", self.mask, (B, N, M), (1, N, M))

        if not 0 <= self.prefix <= N:
            raise ValueError(f"Layout.prefix={self.prefix} does not fit {N} tokens")
        if self.grid is not None and (self.prefix + math.prod(self.grid) != N or any(size < 0 for size in self.grid)):
            raise ValueError(f"Layout.grid={self.grid} with prefix={self.prefix} does not describe {N} tokens")
        if self.block is not None and self.block < 1:
            raise ValueError(f"Layout.block must be at least 1, not {self.block}")


def _check_shape(name: str, value: Tensor | None, *allowed: tuple[int, ...]) -> None:
    if value is not None and not any(value.shape == shape for shape in allowed):
        raise ValueError(f"Layout.{name} must have shape {list(allowed[0])}, not {list(value.shape)}")


torch.export.register_dataclass(Layout, serialized_type_name="mixmatrix.Layout")

PLAIN = Layout()
