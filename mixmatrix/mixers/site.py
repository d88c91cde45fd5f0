"""What a model fixes about a mixer when it is built."""

from dataclasses import dataclass
from typing import Literal

from mixmatrix.errors import UsageError

Causality = bool | Literal["block"]


@dataclass(frozen=True, kw_only=True)
class Site:
    """Whatever shapes a mixer's weights. The field names are reserved: no option may use one."""

    dim: int
    heads: int = 1
    causal: Causality = False
    grid_dims: int = 1  # 1 for a sequence, 2 for an image, 3 for a video
    cross: bool = False  # the tokens read `Layout.context` instead of each other
    max_len: int | None = None
    layer: int = 0
    depth: int = 1

    # Hints: how the published model sets up the attention layer that stands here.
    bias: bool = True  # on the query, key and value projections
    dropout: float = 0.0  # on the attention weights
    init_std: float | None = None
    out_init_std: float | None = None

    # Hints: what a present-day model adds. A mixer takes them up if its authors use them.
    rotary_positions: bool = False
    normalised_qk: bool = False  # RMS norms on each head's queries and keys

    def __post_init__(self) -> None:
        for name in ("dim", "heads", "depth", *(() if self.max_len is None else ("max_len",))):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
        if self.dim % self.heads:
            raise UsageError(f"heads={self.heads} must divide dim={self.dim}")
        if not isinstance(self.causal, bool) and self.causal != "block":
            raise UsageError(f"causal must be False, True or 'block', not {self.causal!r}")
        if self.grid_dims not in (1, 2, 3):
            raise UsageError(f"grid_dims must be 1, 2 or 3, not {self.grid_dims!r}")
        if self.cross and self.causal:
            raise UsageError("a cross site cannot be causal: its tokens read only the context")
