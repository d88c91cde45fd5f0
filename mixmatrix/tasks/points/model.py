"""Point Transformer V3 (Wu et al., arXiv 2312.10035): a U-Net over voxels, mixed in patches along space-filling curves.

Unlike the authors' code, it does not shuffle its curves in evaluation, so a scene always gets the same answer.
"""

import itertools
from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Site
from mixmatrix.registry.slots import Slot
from mixmatrix.tasks.common.layers import RowNorm, in_float32
from mixmatrix.tasks.points.levels import Level, pyramid
from mixmatrix.tasks.points.patches import Patches
from mixmatrix.tasks.points.settings import PTv3Settings
from mixmatrix.tasks.points.sparse import SparseConvolution


class PTv3(nn.Module):
    def __init__(self, settings: PTv3Settings, features: int, classes: int, largest_scene: int) -> None:
        super().__init__()
        self.settings = settings
        coarsest = len(settings.depths) - 1
        down = [settings.dim * 2**level for level in range(coarsest + 1)]
        up = [max(width, 2 * settings.dim) for width in reversed(down[:-1])]
        widths = down + up  # one for each stage, in the order in which they run

        self.stem = SparseConvolution(features, settings.dim, settings.stem_kernel, bias=False)
        self.after_stem = _activation(settings.dim, settings)
        self.pools = nn.ModuleList(Pool(fine, coarse, settings) for fine, coarse in itertools.pairwise(down))
        self.unpools = nn.ModuleList(
            Unpool(coarse, skip, width, settings)
            for coarse, skip, width in zip(widths[coarsest:-1], reversed(down[:-1]), up, strict=True)
        )
        self.stages = nn.ModuleList(_stages(settings, widths, largest_scene))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, scenes: Tensor, cells: Tensor, features: Tensor) -> Tensor:
        """Return logits [V, classes] for voxels that are sorted by scene, x, y and z."""
        levels = pyramid(scenes, cells, len(self.settings.depths), self.training)
        stages = iter(self.stages)

        # To find neighbours, the host waits for a GPU. That is all done first, so that no layer is held up.
        pairs = levels[0].pairs(self.settings.stem_kernel)
        if self.settings.local_mixing:
            for level in levels:
                level.pairs(3)

        # The stem runs in float32, because a scan's features hold its coordinates.
        x = self.after_stem(in_float32(lambda x: self.stem(x, pairs), features))

        # The encoder goes from fine to coarse, and the decoder comes back.
        x = next(stages)(x, levels[0])
        skips = []
        for pool, level in zip(self.pools, levels[1:], strict=True):
            skips.append(x)
            x = next(stages)(pool(x, level), level)
        for unpool, (coarse, fine) in zip(self.unpools, itertools.pairwise(reversed(levels)), strict=True):
            x = next(stages)(unpool(x, skips.pop(), coarse), fine)
        return self.head(x)


class Stage(nn.Module):
    """The blocks at one resolution. Each adds a convolution, its only position encoding, and then runs a layer."""

    def __init__(self, dim: int, layers: list["PatchLayer"], patch: int | None, local_mixing: bool) -> None:
        super().__init__()
        self.patch = patch
        filtered = layers if local_mixing else []
        self.convolutions = nn.ModuleList(SparseConvolution(dim, dim, 3) for _ in filtered)
        self.positions = nn.ModuleList(nn.Sequential(nn.Linear(dim, dim), nn.LayerNorm(dim)) for _ in filtered)
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        for block, layer in enumerate(self.layers):
            if self.convolutions:
                x = x + self.positions[block](self.convolutions[block](x, level.pairs(3)))
            x = layer(x, level.patches(block, self.patch))
        return x


class PatchLayer(nn.Module):
    """x += mix(LN(x)) within each patch, then x += MLP(LN(x)). Stochastic depth drops single voxels, as published."""

    def __init__(self, mix: nn.Module, dim: int, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        hidden = max(round(mlp_ratio * dim), 1)
        self.norm = nn.LayerNorm(dim)
        self.mix = mix
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim))
        self.drop_path = StochasticDepth(drop_path, "row")

    def forward(self, x: Tensor, patches: Patches) -> Tensor:
        mixed = self.mix(patches.gather(self.norm(x)), Layout(keep=patches.keep))
        x = x + self.drop_path(patches.scatter(mixed))
        return x + self.drop_path(self.mlp(x))


class StockAttention(nn.Module):
    """PyTorch's fused attention, called like a mixer, for the stages that are not under test."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None if layout.keep is None else layout.keep[:, None, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Pool(nn.Module):
    """Takes the maximum over each cell of 2 x 2 x 2 voxels."""

    def __init__(self, fine: int, coarse: int, settings: PTv3Settings) -> None:
        super().__init__()
        self.linear = nn.Linear(fine, coarse)
        self.activation = _activation(coarse, settings)

    def forward(self, x: Tensor, coarse: Level) -> Tensor:
        assert coarse.parents is not None
        x = self.linear(x)
        lowest = x.new_full((len(coarse.cells), x.shape[1]), -np.inf)
        return self.activation(lowest.scatter_reduce(0, coarse.parents[:, None].expand_as(x), x, "amax"))


class Unpool(nn.Module):
    """Adds the vector of each voxel's parent to the voxel's skip connection from the encoder."""

    def __init__(self, coarse: int, skip: int, width: int, settings: PTv3Settings) -> None:
        super().__init__()
        self.coarse = nn.Sequential(nn.Linear(coarse, width), _activation(width, settings))
        self.skip = nn.Sequential(nn.Linear(skip, width), _activation(width, settings))

    def forward(self, x: Tensor, skip: Tensor, coarse: Level) -> Tensor:
        return self.skip(skip) + self.coarse(x).index_select(0, coarse.parents)


def _activation(width: int, settings: PTv3Settings) -> nn.Sequential:
    return nn.Sequential(RowNorm(width, eps=1e-3, momentum=settings.norm_momentum), nn.GELU())


def _stages(settings: PTv3Settings, widths: list[int], largest_scene: int) -> list[Stage]:
    """Build the stages of the encoder and the decoder, in the order in which they run."""
    depths = settings.stage_depths

    # Stochastic depth rises towards the coarsest stage from either end.
    encoder_layers = sum(settings.depths)
    encoder_rates = np.linspace(0, settings.drop_path, encoder_layers).tolist()
    decoder_rates = np.linspace(0, settings.drop_path, sum(depths) - encoder_layers).tolist()
    rates = iter(encoder_rates + decoder_rates[::-1])

    # Only the layers that hold the mixer are numbered.
    slots = sum(depth for stage, depth in enumerate(depths) if settings.holds_mixer(stage))
    layer_numbers = itertools.count()

    stages = []
    for stage, (dim, depth) in enumerate(zip(widths, depths, strict=True)):
        heads = settings.heads * dim // settings.dim
        mixers: list[nn.Module]
        if settings.holds_mixer(stage):
            patch = None if settings.whole_scene else settings.patch
            mlp_ratio = settings.mixer_mlp_ratio or settings.mlp_ratio
            site = Site(dim=dim, heads=heads, max_len=patch or largest_scene, depth=slots, **settings.site_fields)
            mixers = [Slot(replace(site, layer=next(layer_numbers)), ["keep"]) for _ in range(depth)]
        else:
            patch = settings.patch
            mlp_ratio = settings.mlp_ratio
            mixers = [StockAttention(dim, heads) for _ in range(depth)]
        layers = [PatchLayer(mix, dim, mlp_ratio, next(rates)) for mix in mixers]
        stages.append(Stage(dim, layers, patch, settings.local_mixing))
    return stages
