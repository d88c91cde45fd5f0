"""Small mixers with random weights, plugins to stand beside them, and the comparison that the tests share."""

import math

import torch
from torch import nn

from mixmatrix import create_mixer, register_mixer
from mixmatrix.registry import builtin

DIM, HEADS = 16, 2
# Short chunks and kernels, so that a dozen tokens cross their boundaries.
SMALL = {
    "plga": {"chunk": 4, "residuals": 2},
    "padre": {"kernel": 3},
    "conv2former": {"kernel": 3},
    "window": {"window": 6},
    "pom_hybrid": {"window": 4},
    "bigbird": {"block_size": 2, "random_blocks": 1},
    "knn": {"topk": 3},
    "performer": {"features": 12},
}


class Pooled(nn.Module):
    """A plain module that reads ahead, and depends on both the order and the number of its tokens."""

    def __init__(self, dim: int, expand: int = 2):
        super().__init__()
        self.up, self.down = nn.Linear(dim, expand * dim), nn.Linear(expand * dim, dim)

    def forward(self, x):
        u = self.up(x).tanh()
        return self.down(u * u.mean(1, keepdim=True) + u.roll(1, dims=1))


class Recurrent(nn.Module):
    """A plain module that is always causal."""

    def __init__(self, dim: int):
        super().__init__()
        self.gru = nn.GRU(dim, dim, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


VARIANTS = {
    "attention-rotary": ("attention", {"rotary": True}),
    "attention-present-day": ("attention", {"rotary_positions": True, "normalised_qk": True}),
    "pom-rotary": ("pom", {"rotary": True, "gate_heads": 4, "groups": 2, "out_bias": True, "degree": 3}),
    "padre-3": ("padre", {"degree": 3, "norm": True, "out_proj": True}),
    "padre-rational": ("padre", {"rational": True}),
    "plga-constant": ("plga", {"constant": True}),
    "window-chunks": ("window", {"sliding": False, "rotary": True, "window": 4}),
    "relu": ("enhanced", {"multiscale": False}),
}
BUILT_IN = [*builtin.MIXERS, *VARIANTS]
READ_AHEAD = {"enhanced", "focused", "sima", "vim", "pooled"}
MEMORIES = ["gated_deltanet", "mamba2", "gla", "kda", "deltaproduct", "mlstm"]  # whose state is a matrix for each head
KERNEL_OF = {
    "gated_deltanet": "fla's chunk_gated_delta_rule",
    "deltaproduct": "fla's chunk_gated_delta_rule",
    "kda": "fla's chunk_kda",
    "gla": "fla's chunk_gla",
    "mamba2": "fla's chunk_simple_gla",
    "mlstm": "fla's chunk_simple_gla",
}
PADDED = {"pom2024": 1e-6}  # its authors add 1e-7 to the count under a mask only
EVERY = [*BUILT_IN, "recurrent", "pooled"]
CAUSAL = [label for label in EVERY if label not in READ_AHEAD]


def register_plain_modules():
    register_mixer("pooled")(Pooled)
    register_mixer("recurrent", reads_ahead=False)(Recurrent)


def build(label, **arguments):
    """A mixer in float64 whose weights are far from their initial values, at which some mixers are silent."""
    register_plain_modules()
    name, options = VARIANTS.get(label, (label, {}))
    return randomised(create_mixer(name, DIM, **{"heads": HEADS} | SMALL.get(name, {}) | options | arguments))


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in module.double().parameters():
            fan_in = weight[0].numel() if weight.ndim > 1 else 2
            weight.copy_(torch.randn(weight.shape, generator=generator, dtype=torch.float64) / math.sqrt(fan_in))
    return module


def tokens(batch, length, seed=0):
    return torch.randn(batch, length, DIM, generator=torch.Generator().manual_seed(1 + seed), dtype=torch.float64)


def mask_of(*rows):
    """A bool tensor from strings such as "..xxx", where x is True."""
    return torch.tensor([[mark == "x" for mark in row] for row in rows])


def with_junk(x, keep, junk=math.nan):
    return torch.where(keep[..., None], x, junk)


def error(actual, expected):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape
    return float(((actual - expected).abs().max() / expected.abs().max()).detach())


def assert_same(actual, expected, tolerance=1e-9):
    assert error(actual, expected) < tolerance


def assert_is_its_slow_form(mixer, layout, slow_form, length=11, tolerance=1e-9):
    """Outputs, and gradients with respect to the input and every weight. `slow_form` takes one sample's X and C."""
    x = (2 * tokens(1, length)).requires_grad_()
    fast, slow = mixer(x, layout)[0], slow_form(x[0], x[0] if layout.context is None else layout.context[0])
    assert_same(fast, slow, tolerance)
    gradients = (torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()]) for y in (fast, slow))
    assert_same(*(torch.cat([part.flatten() for part in parts]) for parts in gradients), 100 * tolerance)


def assert_differs(actual, other):
    assert error(actual, other) > 1e-4


def assert_finite_gradients(mixer, y, *inputs):
    assert y.isfinite().all()
    gradients = torch.autograd.grad(y.square().mean(), [*inputs, *mixer.parameters()], allow_unused=True)
    assert gradients[0] is not None
    assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)


def streamed(mixer, x, sizes, layout_of=lambda part: None):
    """Feed `x` in parts of these sizes. `layout_of` takes a part's slice."""
    outputs, state, start = [], None, 0
    for size in sizes:
        part = slice(start, start + size)
        y, state = mixer.step(x[:, part], state, layout_of(part))
        outputs.append(y)
        start += size
    return torch.cat(outputs, dim=1)


def plugin_source(name="mine", factor="2", header=""):
    """The text of a plugin that multiplies its input by `factor`."""
    return f'''import torch
from mixmatrix import register_mixer
{header}

@register_mixer("{name}")
class Scale(torch.nn.Module):
    """Scales."""

    def __init__(self, dim):
        super().__init__()

    def forward(self, x):
        return {factor} * x
'''


RUNNING_MEAN = """\
import torch
from mixmatrix import log_statistic, register_mixer


@register_mixer("mine", reads_ahead=False)
class Mine(torch.nn.Module):
    def __init__(self, dim: int, scale: float = 1.0):
        super().__init__()
        self.scale = scale
        self.value, self.gate = torch.nn.Linear(dim, dim), torch.nn.Linear(dim, dim)

    def forward(self, x):
        seen = torch.arange(1, x.shape[1] + 1)[:, None]
        return self.scale * self.gate(x).sigmoid() * self.value(x).cumsum(1) / seen
"""
