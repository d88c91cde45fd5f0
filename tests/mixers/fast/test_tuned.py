"""Each tuned form against its plain one: outputs, states and gradients."""

import copy

import pytest
import torch
from helpers.mixers import DIM, assert_differs, assert_same, build, randomised, streamed, tokens, with_junk
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from mixmatrix import Layout, create_mixer
from mixmatrix.mixers.fast import pom_tiles, prefix_sums
from mixmatrix.mixers.fast.cache_buffer import appended
from mixmatrix.mixers.fast.tuned import plain_forms
from mixmatrix.mixers.pom import PoM
from mixmatrix.registry.macs import WorkCounter


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pom_tiles, "TILE", 24)
        patch.setattr(prefix_sums, "MIN_TOKENS", 10)
        yield


def results(mixer, x, layout):
    x = x.clone().requires_grad_()
    y = mixer(x, layout)
    return [y, *torch.autograd.grad(y.float().sin().sum(), [x, *mixer.parameters()])]


def assert_is_plain(mixer, x, layout, tolerance=1e-6):
    with plain_forms():
        expected = results(mixer, x, layout)
    with torch.no_grad():
        untracked = mixer(x, layout)
    for tuned, plain in zip([untracked, *results(mixer, x, layout)], [expected[0], *expected], strict=True):
        assert tuned.dtype == plain.dtype
        assert (tuned - plain).abs().max() <= tolerance * plain.abs().max()


def operations(function):
    with WorkCounter() as work:
        function()
    return work


@given(
    batch=st.integers(1, 5),
    length=st.integers(1, 70),
    site=st.sampled_from([{}, {"causal": True}, {"causal": "block"}, {"cross": True}]),
    block=st.sampled_from([1, 5, 7, 30]),
    padded=st.booleans(),
    degree=st.integers(1, 4),
    out_bias=st.booleans(),
)
def test_pom_in_tiles(batch, length, site, block, padded, degree, out_bias):
    mixer, x, fields = build("pom", **site, degree=degree, out_bias=out_bias), 6 * tokens(batch, length), {}
    if site.get("causal") == "block":
        fields["block"] = block
    if padded:
        fields["keep"] = tokens(batch, length, 1)[..., 0] > -0.5
        x = with_junk(x, fields["keep"])
    if "cross" in site:
        fields["context"] = 6 * tokens(batch, 71 - length, 2)
        fields["context_keep"] = fields["context"][..., 0] > 0 if padded else None
    assert_is_plain(mixer, x, Layout(**fields))


def test_prefix_sums_have_both_gradients_and_a_nan_spoils_no_earlier_token():
    f, start = tokens(1, 37)[..., :2].requires_grad_(), tokens(1, 1)[:, 0, :2].requires_grad_()
    assert_same(prefix_sums.prefix_sums(f, start)[0], start + f.cumsum(1))
    assert torch.autograd.gradcheck(prefix_sums.prefix_sums, (f, start))
    assert torch.autograd.gradgradcheck(prefix_sums.prefix_sums, (f, start))
    totals, _ = prefix_sums.prefix_sums(with_junk(f, torch.arange(37)[None] != 20))
    assert totals[:, :20].isfinite().all() and totals[:, 20:].isnan().all()


@pytest.mark.parametrize("name", ["pom", "pom2024", "hydra"])
@pytest.mark.parametrize("block", [1, 4, 20, 60])
def test_whole_blocks_are_what_a_mask_of_them_gives(name, block):
    mixer, x = build(name, causal="block"), tokens(2, 60)
    everything = torch.ones(2, 60, dtype=torch.bool)
    assert_same(mixer(x, Layout(block=block)), mixer(x, Layout(block=block, keep=everything)))


@pytest.mark.parametrize("causal", [False, True])
def test_pom_in_half_precision(causal):
    mixer, x = build("pom", causal=causal).float(), tokens(2, 70).float()
    with torch.autocast("cpu", torch.bfloat16):
        assert_is_plain(mixer, x, Layout(), 0.03)
    assert_is_plain(mixer.bfloat16(), x.bfloat16(), Layout(), 0.03)


@pytest.mark.parametrize("causal", [False, True])
def test_pom_saves_at_most_half_for_the_backward_pass(causal):
    mixer, x = create_mixer("pom", DIM, causal=causal), torch.randn(1, 2400, DIM, requires_grad=True)

    def saved():
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(id(t), t), lambda t: t):
            mixer(x)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept.values()}.values())

    with plain_forms():
        plain = saved()
    assert saved() <= plain / 2


def test_a_gradient_of_a_gradient_passes_the_tuned_convolution():
    mixer, x = build("padre", causal=True).float(), tokens(1, 30).float()

    def penalty():
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(mixer(leaf).sin().sum(), leaf, create_graph=True)
        found = torch.autograd.grad(slope.square().sum(), [leaf, *mixer.parameters()])
        return torch.cat([part.flatten() for part in found])

    with plain_forms():
        expected = penalty()
    assert_same(penalty(), expected, 1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_pom_never_gives_a_wrong_second_derivative_and_its_output_can_be_overwritten(causal):
    mixer, x = build("pom", causal=causal), tokens(1, 20).requires_grad_()
    (slope,) = torch.autograd.grad(mixer(x).relu_().sum(), x, create_graph=True)
    with plain_forms():
        assert_same(slope, torch.autograd.grad(mixer(x).relu().sum(), x)[0])
    with pytest.raises(RuntimeError, match="hardsigmoid_backward is not implemented"):  # as the plain form does
        slope.square().sum().backward()


@pytest.mark.parametrize("name", ["pom", "padre"])
def test_vmap_and_forward_mode_gradients_work(name):
    mixer, x = build(name, causal=True), tokens(1, 30)
    assert_same(torch.vmap(mixer)(x[None])[0], mixer(x))
    with torch.autograd.forward_ad.dual_level():
        tangent = torch.autograd.forward_ad.unpack_dual(mixer(torch.autograd.forward_ad.make_dual(x, x))).tangent
    assert_same(tangent, (mixer(x * (1 + 1e-7)) - mixer(x)) / 1e-7, 1e-4)


def test_a_hook_a_replaced_layer_and_a_subclass_are_never_passed_by():
    mixer, x, seen = build("pom"), tokens(1, 70), []
    y = mixer(x)
    with mixer.out.register_forward_hook(lambda layer, args, out: seen.append(out.shape) or 2 * out):
        assert_same(mixer(x), 2 * y)
    assert seen == [x.shape]

    class Doubled(PoM):
        def features(self, *args):
            return 2 * super().features(*args)

    doubled = Doubled(mixer.site).double()
    doubled.load_state_dict(mixer.state_dict())
    assert_same(doubled(x), 2 * y)
    mixer.out = nn.Sequential(mixer.out, nn.Tanh())
    assert_same(mixer(x), y.tanh())


@pytest.mark.parametrize(("name", "options"), [("padre", {}), ("padre", {"degree": 3}), ("conv2former", {})])
@pytest.mark.parametrize("prefix", [0, 1])
def test_wide_filters_in_slabs(name, options, prefix):
    mixer, layout = (
        randomised(create_mixer(name, 60, grid_dims=2, **options)).float(),
        Layout(grid=(20, 23), prefix=prefix),
    )
    x = torch.randn(20, 460 + prefix, 60, generator=torch.Generator().manual_seed(0)) / 4
    given_as = x.clone()
    assert_is_plain(mixer, x, layout, 1e-4)
    assert torch.equal(x, given_as)
    with torch.no_grad():
        tuned = operations(lambda: mixer(x, layout)).operations
        with plain_forms():
            assert tuned > operations(lambda: mixer(x, layout)).operations  # so the slabs were taken


@pytest.mark.parametrize("name", ["attention", "bigbird", "hyena", "pom", "padre", "mamba"])
@torch.no_grad()
def test_streams_that_fork_do_not_disturb_each_other(name):
    mixer, x, other = build(name, causal=True), tokens(2, 140), tokens(2, 3, seed=1)
    expected = mixer(x)
    assert_same(streamed(mixer, x, [3, *[1] * 70, 30, *[1] * 37]), expected)

    state = mixer.step(x[:, 20:21], mixer.step(x[:, :20])[1])[1]
    kept = copy.deepcopy(state)
    ours = mixer.step(x[:, 21:22], state)[1]
    theirs = mixer.step(other[:, :1], state)[1]
    assert all(a is b or torch.equal(a, b) for a, b in zip(tree_leaves(kept), tree_leaves(state), strict=True))
    assert_differs(mixer.step(x[:, 22:23], theirs)[0], expected[:, 22:23])
    assert_same(mixer.step(x[:, 22:23], ours)[0], expected[:, 22:23])
    swapped = tree_map(lambda leaf: None if leaf is None else leaf.flip(0), ours)
    assert_same(mixer.step(x[:, 22:23].flip(0), swapped)[0], expected[:, 22:23].flip(0))


@pytest.mark.parametrize("name", ["attention", "bigbird", "hyena"])
@torch.no_grad()
def test_decoding_copies_no_cache(name):
    mixer, x, largest = build(name, causal=True, max_len=5000), tokens(1, 4003), []
    state = mixer.step(x[:, :4000])[1]
    for token in x[:, 4000:].split(1, dim=1):
        with WorkCounter() as work:
            state = mixer.step(token, state)[1]
        largest.append(work.largest)
    assert largest[0] > 4000 * DIM > 4 * largest[-1]


def test_a_cache_from_inference_mode_can_be_extended_outside_it():
    with torch.inference_mode():
        cache = appended(torch.zeros(2), torch.ones(1), 0)
    with torch.no_grad():
        assert appended(cache, torch.full((1,), 2.0), 0).tolist() == [0, 0, 1, 2]
