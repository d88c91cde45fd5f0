"""The work that a benchmark times: a pass of a layer or of a model. This file needs nothing heavier than torch."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mixmatrix.devices import DeviceSettings, autocast_type, compile_each, device_of
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import Layout
from mixmatrix.mixers.site import Site

# Each mode with its title.
MODES = {
    "forward": "forward",
    "backward": "forward and backward",
    "causal": "causal forward",
    "causal-backward": "causal forward and backward",
    "decode": "decoding one token",
}
MAX_DECODED_TOKENS = 16  # in one timing, so that the context stays near the length that is being measured

Pass = Callable[[], object]  # the work that is timed
Exporter = Callable[[Mixer, Tensor, Layout], Pass]


class Workload(NamedTuple):
    """A case that has been built, and is ready to be timed."""

    prepare: Callable[[], Pass]  # does the untimed work that comes before a timing, and returns the pass
    tokens: int
    marks: tuple[str, ...] = ()
    state_bytes: int = 0  # the size of the state that decoding keeps between passes
    max_passes: int = 1000  # after one call of `prepare`
    is_exported: bool = False  # then PyTorch's profiler sees neither its memory nor its kernels


@dataclass(frozen=True)
class Shape:
    """The sizes of a layer and of its input, apart from the length."""

    dim: int = 192
    heads: int = 3
    batch: int = 1
    grid_dims: int = 2  # the axes of the tokens' grid, in the modes that are not causal


class Case(Protocol):
    """Something to time, which is built in the process that times it."""

    @property
    def label(self) -> str: ...
    @property
    def tokens(self) -> int: ...
    def workload(self, mode: str, train: DeviceSettings) -> Workload: ...


def layer_workload(
    build: Callable[[Site], Mixer],
    mode: str,
    tokens: int,
    shape: Shape,
    train: DeviceSettings,
    exported: Exporter | None = None,
) -> Workload:
    """Return a pass over random tokens, of the layer that `build` makes for the mode's site.

    Args:
        exported: makes a forward pass that runs outside PyTorch.
    """
    device = torch.device(device_of(train))
    causal = mode not in ("forward", "backward")
    decodes = mode == "decode"
    grid = None if causal or shape.grid_dims == 1 else squarest_grid(tokens, shape.grid_dims)
    max_len = tokens + MAX_DECODED_TOKENS + 1 if decodes else tokens
    site = Site(dim=shape.dim, heads=shape.heads, causal=causal, grid_dims=len(grid) if grid else 1, max_len=max_len)
    module = build(site).to(device)

    x = _random_tokens(shape.batch, tokens, shape.dim, device)
    layout = Layout(grid=grid)
    if exported:
        outside = exported(module, x, layout)
        return Workload(lambda: outside, tokens, is_exported=True)
    if train.compile:
        compile_each([module])
    if decodes:
        return _decoding_workload(module.eval(), x, train)
    if mode.endswith("backward"):
        x = x.detach().requires_grad_()
        run = training_pass(module, lambda: module(x, layout), train, x)
    else:
        run = inference_pass(module, lambda: module(x, layout), train)
    return Workload(lambda: run, tokens)


def squarest_grid(tokens: int, axes: int) -> tuple[int, ...]:
    """Return a grid of exactly this many tokens, whose sides are as nearly equal as the divisors allow."""
    if axes == 1:
        return (tokens,)
    root = math.floor(tokens ** (1 / axes) + 1e-9)
    side = next(size for size in range(root, 0, -1) if tokens % size == 0)
    return side, *squarest_grid(tokens // side, axes - 1)


@functools.lru_cache(1)
def _random_tokens(batch: int, length: int, dim: int, device: torch.device) -> Tensor:
    """Return the input [B, N, D], which all the mixers in a process share."""
    return torch.randn(batch, length, dim, generator=torch.Generator().manual_seed(0)).to(device)


def _autocast(train: DeviceSettings) -> Callable[[], AbstractContextManager[Any]]:
    dtype = autocast_type(train)
    return nullcontext if dtype is None else functools.partial(torch.autocast, device_of(train), dtype)


def inference_pass(model: nn.Module, forward: Pass, train: DeviceSettings) -> Pass:
    autocast = _autocast(train)
    model.eval()

    def run() -> None:
        with torch.no_grad(), autocast():
            forward()

    return run


def training_pass(
    model: nn.Module, forward: Callable[[], Tensor], train: DeviceSettings, x: Tensor | None = None
) -> Pass:
    """Return a pass that runs forward and backward.

    Args:
        x: a layer's input. It gets a gradient too, and serves as the gradient of the output, which has its shape.
            Without it, `forward` must return a loss.
    """
    autocast = _autocast(train)
    leaves: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    if x is not None:
        leaves.insert(0, x)
    model.train()

    def run() -> None:
        with autocast():
            y = forward()
        grad_y = None if x is None else x.detach().to(y.dtype)
        torch.autograd.grad(y, leaves, grad_y, allow_unused=True)

    return run


def _decoding_workload(mixer: Mixer, x: Tensor, train: DeviceSettings) -> Workload:
    """Every timing starts from the state after all of `x`. Its first token may copy a cache, and is not timed."""
    autocast = _autocast(train)
    token = x[:, -1:].clone()
    step = torch.compile(mixer.step) if train.compile else mixer.step
    with torch.no_grad(), autocast():
        prompt_state = mixer.step(x, None, Layout())[1]
        decoding_state = mixer.step(token, prompt_state, Layout())[1]

    def prepare() -> Pass:
        state = prompt_state

        def run() -> None:
            nonlocal state
            with torch.no_grad(), autocast():
                state = step(token, state, Layout())[1]

        run()
        return run

    state_bytes = sum(leaf.nbytes for leaf in tree_leaves(decoding_state) if isinstance(leaf, Tensor))
    return Workload(prepare, x.shape[1], state_bytes=state_bytes, max_passes=MAX_DECODED_TOKENS)
