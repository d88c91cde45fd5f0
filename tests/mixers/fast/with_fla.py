"""fla's own kernels through our mixers, on the GPU or else in Triton's interpreter. `make fla` runs this file alone."""

import os
import sys

import pytest
import torch
from helpers.mixers import KERNEL_OF, MEMORIES

from mixmatrix import Layout, create_mixer
from mixmatrix.mixers.fast.kernels import forget_kernels, kernels_in_use


class Index(int):
    """The interpreter counts a loop in Python's integers, on which fla's kernels call `to`."""

    def to(self, dtype):
        return self


@pytest.fixture(scope="module")
def device():
    if torch.cuda.is_available():
        return "cuda"
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined
    import fla.ops  # noqa: F401
    import triton

    triton.runtime.Autotuner.prune_configs = lambda self, arguments: self.configs[:1]
    triton.runtime.Autotuner._bench = lambda self, *arguments, **options: [1.0]  # it would time them on a GPU
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops"):
            module.range = lambda *bounds: [Index(index) for index in range(*bounds)]
    return "cpu"


@pytest.mark.parametrize("name", MEMORIES)
def test_a_padded_stream_gives_what_the_plain_form_does_in_float64(name, device):
    forget_kernels()
    torch.manual_seed(0)
    mixer = create_mixer(name, 24, heads=1 if name == "kda" else 2, causal=True).to(device)
    x, keep = torch.randn(2, 100, 24, device=device), torch.rand(2, 100, device=device) < 0.8
    results = []
    for dtype in (torch.float32, torch.float64):
        leaf = x.to(dtype, copy=True).requires_grad_()
        first, state = mixer.to(dtype).step(leaf[:, :70], None, Layout(keep=keep[:, :70]))
        second, _ = mixer.step(leaf[:, 70:], state, Layout(keep=keep[:, 70:]))
        y = torch.cat([first, second], dim=1)[keep]
        gradients = torch.autograd.grad(y.sin().sum(), [leaf, *mixer.parameters()])
        results.append([y, gradients[0], torch.cat([gradient.flatten() for gradient in gradients[1:]])])
    assert kernels_in_use() == {KERNEL_OF[name]: "ran"}
    for ours, true in zip(*results, strict=True):
        assert (ours - true).norm() < 1e-3 * true.norm()
