"""The diffusion transformer (Peebles and Xie, arXiv 2212.09748), over one frame or block-causally over many.

A clip is [B, T, C, H, W], and an image is a clip of one frame.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixmatrix.mixers.base import State
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Site
from mixmatrix.registry.slots import Slot
from mixmatrix.tasks.common.denoising.settings import DiTSettings
from mixmatrix.tasks.common.layers import in_float32
from mixmatrix.tasks.common.local_mixing import LocalMixing
from mixmatrix.tasks.common.transfers import sent


class Condition(NamedTuple):
    """The embedding of a class or of a caption."""

    vector: Tensor | None = None  # [B, D], which is added to the embedding of the time
    text: Tensor | None = None  # [B, M, D], which the cross mixers read
    text_keep: Tensor | None = None  # [B, M], False for padding


class DiTBlock(nn.Module):
    """A block with adaLN-Zero. Each sublayer f computes x += gate * f(LN(x) * (1 + scale) + shift).

    The sublayers are a cross mixer if the model reads text, the mixer, and an MLP. Their gates, scales and shifts are
    computed from c [B, 1, D], the embedding of the time and the class.
    """

    def __init__(self, site: Site, settings: DiTSettings, reads_text: bool) -> None:
        super().__init__()
        dim = site.dim
        hidden = round(settings.mlp_ratio * dim)
        in_a_frame = replace(site, causal=False, grid_dims=2)
        self.local_mixing = LocalMixing(in_a_frame) if settings.local_mixing else None
        self.cross = Slot(replace(in_a_frame, cross=True, rotary_positions=False), ["keep"]) if reads_text else None
        self.slot = Slot(site, ["step"] if site.causal else [])
        self.mlp = nn.Sequential(xavier_linear(dim, hidden), nn.GELU("tanh"), xavier_linear(hidden, dim))
        self.modulation = _zero_linear(dim, (11 if reads_text else 6) * dim)

    def forward(self, x: Tensor, c: Tensor, condition: Condition, layout: Layout) -> Tensor:
        return self._forward_with(lambda h: (self.slot(h, layout), None), x, c, condition, layout)[0]

    def step(self, x: Tensor, c: Tensor, condition: Condition, layout: Layout, state: State) -> tuple[Tensor, State]:
        return self._forward_with(lambda h: self.slot.step(h, state, layout), x, c, condition, layout)

    def _forward_with(
        self, mix: Callable[[Tensor], tuple[Tensor, State]], x: Tensor, c: Tensor, condition: Condition, layout: Layout
    ) -> tuple[Tensor, State]:
        """Run the block with `mix` as its mixer, which returns its output and its state."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate, *for_text = self.modulation(c).split(x.shape[2], dim=2)
        if self.local_mixing is not None:  # within each frame, so that decoding has no further state to keep
            assert layout.grid is not None
            frame = layout.grid[-2:]
            x = self.local_mixing(x.reshape(-1, math.prod(frame), x.shape[2]), Layout(grid=frame)).reshape(x.shape)
        if for_text:
            x = x + self._read_text(x, condition, layout, *for_text)
        mixed, state = mix(_modulated(x, shift, scale))
        x = x + gate * mixed
        return x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale)), state

    def _read_text(self, x: Tensor, condition: Condition, layout: Layout, *modulation: Tensor) -> Tensor:
        """Let each frame read the text alone. A cross mixer may mix its queries too, and would leak later frames."""
        assert self.cross and layout.grid and condition.text is not None and condition.text_keep is not None
        frames, *grid = layout.grid
        shift, scale, gate, text_shift, text_scale = modulation
        text = _modulated(condition.text, text_shift, text_scale).repeat_interleave(frames, dim=0)
        by_frame = Layout(grid=tuple(grid), context=text, context_keep=condition.text_keep.repeat_interleave(frames, 0))
        queries = _modulated(x, shift, scale).view(len(text), -1, x.shape[2])  # [B T, rows columns, D]
        return gate * self.cross(queries, by_frame).reshape(x.shape)


class DiT(nn.Module):
    """The denoising network.

    Args:
        channels: the channels of a clip.
        outputs: the channels of the network's prediction.
        grid: T, H, W of a clip in training. Frames after the first T take the last position that was learned.
        video: whether the model is block-causal over frames, and embeds their numbers.
        reads_text: whether each block has a cross mixer that reads a caption.
    """

    def __init__(
        self,
        settings: DiTSettings,
        channels: int,
        outputs: int,
        grid: tuple[int, int, int],
        *,
        video: bool = False,
        reads_text: bool = False,
    ) -> None:
        super().__init__()
        dim = settings.dim
        self.patch = settings.patch
        self.video = video
        self.last_frame = grid[0] - 1
        self.patches = xavier_linear(channels * self.patch**2, dim)
        # A video model embeds the time as DiPoM does (arXiv 2411.12663).
        self.time_features = dim if video else 256
        time_width = 4 * dim if video else dim
        self.time = nn.Sequential(nn.Linear(self.time_features, time_width), nn.SiLU(), nn.Linear(time_width, dim))
        for name, weight in self.time.named_parameters():
            nn.init.normal_(weight, std=0.02 if name.endswith("weight") else 0)
        site = Site(
            dim=dim,
            heads=settings.heads,
            depth=settings.depth,
            causal="block" if video else False,
            grid_dims=3 if video else 2,
            max_len=math.prod(grid) // self.patch**2,
            init_std=(2 * dim) ** -0.5,  # Xavier's, for queries, keys and values as one matrix
            out_init_std=dim**-0.5,
            **settings.site_fields,
        )
        self.blocks = nn.ModuleList(
            DiTBlock(replace(site, layer=layer), settings, reads_text) for layer in range(settings.depth)
        )
        self.modulation = _zero_linear(dim, 2 * dim)
        self.head = _zero_linear(dim, outputs * self.patch**2)

    def forward(self, clip: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """Map a clip [B, T, channels, H, W] at the noise levels t [B] to a prediction [B, T, outputs, H, W]."""
        x, c, layout = self._embed(clip, t, condition, 0)
        for block in self.blocks:
            x = block(x, c, condition, layout)
        return self._unpatch(x, c, clip)

    def step(
        self, clip: Tensor, t: Tensor, condition: Condition, first: int, states: Sequence[State] | None
    ) -> tuple[Tensor, list[State]]:
        """Predict for the frames from number `first` on, which follow those that the mixers' `states` have seen."""
        x, c, layout = self._embed(clip, t, condition, first)
        new_states = []
        for block, state in zip(self.blocks, states or [None] * len(self.blocks), strict=True):
            assert isinstance(block, DiTBlock)
            x, state = block.step(x, c, condition, layout, state)
            new_states.append(state)
        return self._unpatch(x, c, clip), new_states

    def _embed(self, clip: Tensor, t: Tensor, condition: Condition, first: int) -> tuple[Tensor, Tensor, Layout]:
        """Return the tokens x [B, T rows columns, D], the conditioning c [B, 1, D], and the tokens' layout."""
        patches = F.pixel_unshuffle(clip, self.patch).movedim(2, -1)  # [B, T, rows, columns, C p p]
        frames, rows, columns = patches.shape[1:4]
        x = self.patches(patches.flatten(1, 3))
        numbers = [min(number, self.last_frame) for number in range(first, first + frames)] if self.video else None
        x = x + position_table(numbers, rows, columns, x.shape[2], x.device)
        c = self.time(sinusoids(t, self.time_features).roll(self.time_features // 2, dims=1))  # cosines first
        c = F.silu(c if condition.vector is None else c + condition.vector)[:, None]
        if self.video:
            return x, c, Layout(grid=(frames, rows, columns), block=rows * columns)
        return x, c, Layout(grid=(rows, columns))

    def _unpatch(self, x: Tensor, c: Tensor, clip: Tensor) -> Tensor:
        patches = in_float32(self.head, _modulated(x, *self.modulation(c).chunk(2, dim=2)))
        grid = (clip.shape[1], clip.shape[3] // self.patch, clip.shape[4] // self.patch)
        return F.pixel_shuffle(patches.unflatten(1, grid).movedim(-1, 2), self.patch)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return features [N, width] of positions [N]: sines and then cosines, at frequencies from 1 to 1 / 10,000."""
    half = width // 2
    angles = positions.float()[:, None] * 10_000 ** -(torch.arange(half, device=positions.device) / half)
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 2))


def position_table(frames: list[int] | None, rows: int, columns: int, dim: int, device: torch.device) -> Tensor:
    """Return the fixed position embedding [tokens, dim]. A video gives half of the channels to the frame's number."""
    frame_dim = dim // 2 if frames else 0
    column_dim = (dim - frame_dim) // 2
    row_dim = dim - frame_dim - column_dim
    parts = [
        sinusoids(sent(torch.tensor(frames or [0]), device), frame_dim)[:, None, None],
        sinusoids(torch.arange(columns, device=device), column_dim)[None, None],
        sinusoids(torch.arange(rows, device=device), row_dim)[None, :, None],
    ]
    return torch.cat([part.expand(len(parts[0]), rows, columns, -1) for part in parts], dim=3).flatten(0, 2)


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a layer of zeros, so that every block starts as the identity, and the model's output as zero."""
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)
