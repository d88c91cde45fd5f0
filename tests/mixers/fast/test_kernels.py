"""A kernel runs only once it has agreed with the plain form, and the record says which of the two ran."""

import pytest
import torch
from helpers.commands import invoke, reported
from helpers.mixers import KERNEL_OF, MEMORIES, assert_same, build, tokens
from torch.utils.checkpoint import checkpoint

from mixmatrix import Unsupported
from mixmatrix.matrix.store.connection import Store
from mixmatrix.mixers.fast import fla_kernels, kernels
from mixmatrix.mixers.fast.tuned import plain_forms


def token_by_token(q, k, v, g, scale, initial_state, output_final_state, beta=None):
    """What all four of fla's functions compute, with their arguments, [B, N, H, ..]."""
    S = q.new_zeros(len(q), *k.shape[2:], v.shape[-1], dtype=g.dtype) if initial_state is None else initial_state
    outputs = []
    for t in range(q.shape[1]):
        S = S * g[:, t].exp().view(*S.shape[:2], -1, 1)
        key, update = k[:, t, :, :, None].float(), v[:, t, :, None].float()
        if beta is not None:
            update = beta[:, t, :, None, None] * (update - key.mT @ S)
        S = S + key @ update
        outputs.append(scale * (q[:, t, :, :, None] * S).sum(2))
    return torch.stack(outputs, dim=1).to(q.dtype), S


@pytest.fixture
def install(monkeypatch):
    """Put a function in the place of fla's kernels, on the CPU. Returns the queries of each of its calls."""
    monkeypatch.setattr(kernels, "_verdicts", {})
    monkeypatch.setattr(kernels, "_in_use", {})
    monkeypatch.setattr(kernels, "runs_triton", lambda x: True)
    monkeypatch.setattr(fla_kernels, "_is_installed", lambda: True)

    def install(function):
        calls = []

        def kernel(q, *arguments, **options):
            calls.append(q.detach())
            return function(q, *arguments, **options)

        monkeypatch.setattr(fla_kernels, "_load", lambda name: kernel)
        return calls

    return install


def plain_output(mixer, x):
    with plain_forms():
        return mixer(x)


@pytest.mark.parametrize("name", MEMORIES)
def test_a_right_kernel_is_tried_once_and_then_used(install, name):
    calls, mixer, x = install(token_by_token), build(name, causal=True).float(), tokens(3, 9).float()
    expected, random_state = plain_output(mixer, x), torch.get_rng_state()
    assert not calls and not kernels.kernels_in_use()
    for _ in range(2):
        assert_same(mixer(x), expected, 1e-4)
    assert [len(q) for q in calls] == [kernels.SAMPLES, 3, 3]
    assert kernels.kernels_in_use() == {KERNEL_OF[name]: "ran"}
    assert torch.equal(torch.get_rng_state(), random_state)

    with torch.autocast("cpu", torch.bfloat16):
        assert_same(mixer(x).float(), expected, 0.1)
    assert [q.dtype for q in calls[3:]] == [torch.bfloat16] * 2


def forgetting_each_chunk(q, k, v, g, **options):
    return token_by_token(q, k, v, g.index_fill(1, torch.arange(0, g.shape[1], 64), -100), **options)


def with_half_a_gradient(q, k, v, g, **options):
    return token_by_token(q, k, v, (g + g.detach()) / 2, **options)


def with_nan(q, k, v, g, **options):
    return token_by_token(q, k, v * torch.nan, g, **options)


def not_compiling(*arguments, **options):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (forgetting_each_chunk, "differs from the plain form"),
        (with_half_a_gradient, "differs from the plain form by 0.5"),
        (with_nan, "differs from the plain form by nan"),
        (not_compiling, "raised RuntimeError: out of shared memory"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_plain_form(install, kernel, fault):
    calls, mixer, x = install(kernel), build("gla", causal=True).float(), tokens(1, 9).float()
    with pytest.warns(RuntimeWarning, match=f"fla's chunk_gla {fault}"), torch.inference_mode():
        assert torch.equal(mixer(x), plain_output(mixer, x))
    kernels.forget_kernels()
    mixer(x)
    assert len(calls) == 1
    assert fault in kernels.describe_kernels() and kernels.describe_kernels().endswith("so the plain form ran")


def test_the_first_use_may_be_inside_a_checkpoint_and_a_second_gradient_is_refused(install):
    install(token_by_token)
    mixer, x = build("gla", causal=True).float(), tokens(1, 9).float().requires_grad_()
    outputs = checkpoint(mixer, x, use_reentrant=False), plain_output(mixer, x)
    assert_same(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in outputs), 1e-4)
    assert kernels.kernels_in_use() == {"fla's chunk_gla": "ran"}
    with pytest.raises(Unsupported, match="no gradient of a gradient"):
        torch.autograd.grad(mixer(x).sum(), x, create_graph=True)


@pytest.mark.long
def test_a_run_records_the_kernel_that_it_used(install):
    install(token_by_token)
    invoke("run --preset smoke --tasks text --mixers gla,identity --baseline identity --debug")
    tags = [Store(None).client.get_run(cell["run_id"]).data.tags for cell in reported()["cells"]]
    assert {run["mixmatrix.implementation"] for run in tags} == {"fla's chunk_gla ran", "plain PyTorch"}
