"""What the tuned PoM is measured against: its plain form, and its three matrix products alone."""

from torch import Tensor

from mixmatrix import Layout, register_mixer
from mixmatrix.mixers.fast.tuned import plain_forms
from mixmatrix.mixers.layout import PLAIN
from mixmatrix.mixers.pom import PoM


@register_mixer("plain_pom")
class PlainPoM(PoM):
    def forward(self, x: Tensor, layout: Layout = PLAIN) -> Tensor:
        with plain_forms():
            return super().forward(x, layout)


def matmuls(pom: PoM, x: Tensor, tile: int) -> None:
    """Call the three projections of a PoM and nothing else, on `tile` tokens at a time."""
    for tokens in x.split(tile, dim=1):
        pom.feature(tokens)
        pom.out(pom.select(tokens))
