"""The mixers whose state is a matrix, against their papers' recurrences as loops over tokens, and under strain."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers.mixers import (
    DIM,
    HEADS,
    MEMORIES,
    assert_differs,
    assert_finite_gradients,
    assert_is_its_slow_form,
    assert_same,
    build,
    mask_of,
    plugin_source,
    streamed,
    tokens,
    with_junk,
)
from helpers.slow_forms import L, slow_convolution
from torch.utils._pytree import tree_leaves

from mixmatrix import Layout, create_mixer
from mixmatrix.mixers.ops import decayed_attention, delta_rule, kernel_form
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.needs import initialise_for_training
from mixmatrix.registry.plugins.loader import load_plugins


@pytest.fixture
def short_chunks(monkeypatch):
    for module in (decayed_attention, delta_rule, kernel_form):
        monkeypatch.setattr(module, "CHUNK", 4)


def filtered(mixer, U):
    return F.silu(slow_convolution(mixer.convolution, U, (len(U),), True, 0))


def by_head(*tensors):
    """For each head, its channels of every tensor [N, H * d]."""
    return zip(*(tensor.chunk(HEADS, dim=1) for tensor in tensors), strict=True)


def unit(vector):
    return vector / (vector @ vector + 1e-6).sqrt()


def rms_normalised(o, gain):
    return gain * o / (o.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def two_layers(layers, X):
    return L(layers[1], L(layers[0], X))


def slow_delta_rule(q, alpha, updates):
    """One head. `updates` has the keys, values and betas of each update that a token makes."""
    d_k, d_v = q.shape[1], updates[0][1].shape[1]
    S, identity, outputs = q.new_zeros(d_k, d_v), torch.eye(d_k, dtype=q.dtype), []
    for t in range(len(q)):
        S = torch.diag(alpha[t].expand(d_k)) @ S
        for k, v, beta in updates:
            k_t = unit(k[t])
            S = (identity - beta[t] * torch.outer(k_t, k_t)) @ S + beta[t] * torch.outer(k_t, v[t])
        outputs.append(S.T @ unit(q[t]) / math.sqrt(d_k))
    return torch.stack(outputs)


def slow_deltaproduct(mixer, X, householders=2, negative_eigenvalues=True, decay=True):
    Q, K, V = filtered(mixer, L(mixer.qkv, X)).split([12, 12 * householders, 24 * householders], dim=1)
    beta = (2 if negative_eigenvalues else 1) * L(mixer.write, X).sigmoid()
    alpha = X.new_ones(len(X), HEADS)
    if decay:
        alpha = (-mixer.A_log.exp() * F.softplus(L(mixer.forget, X) + mixer.dt_bias)).exp()
    steps = zip(*(part.chunk(householders, dim=1) for part in (K, V, beta)), strict=True)
    updates = [list(by_head(*step)) for step in steps]
    heads = [
        rms_normalised(slow_delta_rule(q, alpha_h, [update[h] for update in updates]), mixer.gain)
        for h, (q, alpha_h) in enumerate(by_head(Q, alpha))
    ]
    return L(mixer.out, torch.cat(heads, dim=1) * F.silu(L(mixer.gate, X)))


def slow_gated_deltanet(mixer, X, negative_eigenvalues=False):
    return slow_deltaproduct(mixer, X, 1, negative_eigenvalues)


def slow_kda(mixer, X, negative_eigenvalues=False):
    Q, K, V = filtered(mixer, L(mixer.qkv, X)).chunk(3, dim=1)
    betas = (2 if negative_eigenvalues else 1) * L(mixer.write, X).sigmoid()
    timesteps, heads = F.softplus(two_layers(mixer.forget, X) + mixer.dt_bias), []
    for h, (q, k, v, beta, dt) in enumerate(by_head(Q, K, V, betas, timesteps)):
        alpha = (-mixer.A_log[h].exp() * dt).exp()
        heads.append(rms_normalised(slow_delta_rule(q, alpha, [(k, v, beta)]), mixer.gain))
    return L(mixer.out, torch.cat(heads, dim=1) * two_layers(mixer.gate, X).sigmoid())


def slow_gla(mixer, X, decay=True):
    Q, K, V = L(mixer.qkv, X).split([8, 8, DIM], dim=1)
    alphas, heads = two_layers(mixer.forget, X).sigmoid() ** (1 / 16) if decay else torch.ones_like(K), []
    for q, k, v, alpha in by_head(Q, K, V, alphas):
        S, outputs = X.new_zeros(4, 8), []
        for t in range(len(X)):
            S = torch.diag(alpha[t]) @ S + torch.outer(k[t], v[t])
            outputs.append(S.T @ q[t] / math.sqrt(4))
        heads.append(rms_normalised(torch.stack(outputs), mixer.gain))
    return L(mixer.out, torch.cat(heads, dim=1) * F.silu(L(mixer.gate, X)))


def slow_mamba2(mixer, X):
    z, u, e = L(mixer.up, X).split([2 * DIM, 2 * DIM + 128, 2 * HEADS], dim=1)
    inner, B, C = filtered(mixer, u).split([2 * DIM, 64, 64], dim=1)
    dt, heads = F.softplus(e + mixer.dt_bias), []
    for h, x in enumerate(inner.chunk(2 * HEADS, dim=1)):
        S, outputs = 0, []
        for t in range(len(X)):
            S = (-dt[t, h] * mixer.A_log[h].exp()).exp() * S + dt[t, h] * torch.outer(B[t], x[t])
            outputs.append(S.T @ C[t] + mixer.skip[h] * x[t])
        heads.append(torch.stack(outputs))
    return L(mixer.out, rms_normalised(torch.cat(heads, dim=1) * F.silu(z), mixer.gain))


def slow_mlstm(mixer, X):
    """The paper's stabilised form, with its running maximum m."""
    Q, K, V = L(mixer.qkv, X).split([8, 8, DIM], dim=1)
    gates, heads = [15 * (L(layer, X) / 15).tanh() for layer in (mixer.write, mixer.forget)], []
    for q, k, v, log_i, f_logit in by_head(Q, K / math.sqrt(4), V, *gates):
        C, n, m, log_f, outputs = 0, 0, 0, f_logit.sigmoid().log(), []
        for t in range(len(X)):
            m, m_before = torch.maximum(log_f[t] + m, log_i[t]), m
            i, f = (log_i[t] - m).exp(), (log_f[t] + m_before - m).exp()
            C, n = f * C + i * torch.outer(v[t], k[t]), f * n + i * k[t]
            h = C @ q[t] / torch.maximum((n @ q[t]).abs(), (-m).exp())
            outputs.append((h - h.mean()) / (h.var(correction=0) + 1e-6).sqrt())
        heads.append(torch.stack(outputs))
    return L(mixer.out, mixer.gain * torch.cat(heads, dim=1) * L(mixer.gate, X).sigmoid())


SLOW_FORMS = {
    "gated_deltanet": slow_gated_deltanet,
    "mamba2": slow_mamba2,
    "gla": slow_gla,
    "kda": slow_kda,
    "deltaproduct": slow_deltaproduct,
    "mlstm": slow_mlstm,
}
OTHER_FORMS = [
    ("gated_deltanet", {"negative_eigenvalues": True}),
    ("gla", {"decay": False}),
    ("kda", {"negative_eigenvalues": True}),
    ("deltaproduct", {"householders": 3, "negative_eigenvalues": False}),
    ("deltaproduct", {"householders": 1, "decay": False}),
]


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in MEMORIES), *OTHER_FORMS], ids=str)
def test_it_is_its_recurrence(name, options, short_chunks):
    mixer = build(name, causal=True, **options)
    assert_is_its_slow_form(mixer, Layout(), lambda X, _: SLOW_FORMS[name](mixer, X, **options))


@pytest.mark.long
@pytest.mark.parametrize("name", MEMORIES)
def test_it_is_its_recurrence_across_chunks_of_the_real_size(name):
    mixer = build(name, causal=True)
    assert_is_its_slow_form(mixer, Layout(), lambda X, _: SLOW_FORMS[name](mixer, X), length=150)


@pytest.mark.parametrize(("name", "options"), OTHER_FORMS, ids=str)
def test_another_form_streams_with_padding(name, options, short_chunks):
    mixer, keep = build(name, causal=True, **options), mask_of("x..xxxx..xxx.x")
    x = with_junk(tokens(1, 14), keep)
    y = streamed(mixer, x, [2, 1, 6, 5], lambda part: Layout(keep=keep[:, part]))
    assert_same(y[keep], mixer(x[keep][None])[0])


@pytest.mark.parametrize("rule", ["linear", "delta"])
def test_channels_that_forget_at_once_neither_overflow_nor_disturb_those_that_remember(rule):
    q, k, v = (F.normalize(tokens(1, 150, seed=seed), dim=-1)[None] for seed in range(3))
    g = -torch.logspace(-4, 6, DIM, dtype=torch.float64) * tokens(1, 150, seed=3).sigmoid()[None]
    g[:, :, 70] = -1e30  # one token clears the memory

    def outputs_and_gradients(dtype):
        inputs = [part.to(dtype).requires_grad_() for part in (q, k, v, g)]
        if rule == "linear":
            o, _ = decayed_attention.channel_decayed_attention(*inputs, None)
        else:
            o, _ = delta_rule.channel_gated_delta_rule(*inputs[:3], torch.ones(1, 1, 150, dtype=dtype), inputs[3], None)
        return o, *torch.autograd.grad(o.sin().sum(), inputs)

    for single, double in zip(*map(outputs_and_gradients, (torch.float32, torch.float64)), strict=True):
        assert_same(single.double(), double, 1e-5)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e3), (torch.bfloat16, 1), (torch.bfloat16, 1e3)], ids=str)
@pytest.mark.parametrize("name", [*MEMORIES, "gated_attention"])
def test_it_is_finite_and_causal_on_large_tokens_and_in_bfloat16(name, dtype, size):
    mixer, x = build(name, causal=True).to(dtype), (size * tokens(1, 131)).to(dtype).requires_grad_()
    y = mixer(x)
    assert_finite_gradients(mixer, y, x)
    changed = mixer(torch.cat([x[:, :77], -3 * x[:, 77:]], dim=1))
    assert torch.equal(changed[:, :77], y[:, :77])
    assert_differs(changed[:, 77:], y[:, 77:])


def test_mamba2_normalises_outputs_whose_squares_float32_cannot_hold():
    mixer, x = build("mamba2", causal=True), 1e5 * tokens(1, 20)
    exact = mixer(x)
    assert_same(mixer.float()(x.float()).double(), exact, 1e-3)


def test_mlstm_needs_no_stabiliser_with_its_gates_at_their_caps():
    mixer, x = build("mlstm", causal=True), 100 * tokens(1, 100)
    mixer.forget.bias.data += 200  # mostly open, so that the largest inputs add up
    exact = slow_mlstm(mixer, x[0])
    assert_same(mixer.float()(x.float())[0].double(), exact, 1e-4)


@pytest.mark.parametrize("name", MEMORIES)
def test_one_option_sizes_the_state(name):
    option, values = ("state_size", (8, 16)) if name == "mamba2" else ("key_share", (0.5, 1.0))
    states = (build(name, causal=True, **{option: value}).step(tokens(1, 2))[1] for value in values)
    small, large = (tree_leaves(state)[-1] for state in states)
    assert large.shape[2] == 2 * small.shape[2]


def test_training_starts_from_the_authors_weights():
    torch.manual_seed(0)
    mixers = {name: create_mixer(name, 128, heads=4, causal=True, depth=8) for name in MEMORIES}
    for mixer in mixers.values():
        initialise_for_training(mixer)

    for name in ("gated_deltanet", "gla", "kda", "deltaproduct"):
        spreads = [weight.std().item() for weight in mixers[name].parameters() if weight.ndim > 1]
        assert spreads == pytest.approx([0.02] * len(spreads), rel=0.15)
    assert not mixers["gla"].forget[1].bias.any()
    for mixer in (mixers["mamba2"], mixers["kda"]):
        rates, steps = mixer.A_log.exp(), F.softplus(mixer.dt_bias)
        assert 1 <= rates.min() < rates.max() <= 16 and 0.001 <= steps.min() < steps.max() <= 0.1
    assert mixers["mamba2"].out.weight.abs().max().item() == pytest.approx(256**-0.5 / 4, rel=0.01)

    mlstm = mixers["mlstm"]
    assert mlstm.write.bias.tolist() == [-10] * 4 and mlstm.forget.bias.tolist() == [3, 4, 5, 6]
    assert not mlstm.write.weight.any() and not mlstm.forget.weight.any()
    spreads = [mlstm.qkv.weight.std().item(), mlstm.out.weight.std().item()]
    assert spreads == pytest.approx([math.sqrt(2 / 640), 2 / 8 / math.sqrt(128)], rel=0.03)


@pytest.mark.parametrize("name", [*MEMORIES, "gated_attention"])
def test_a_plugin_of_the_same_name_replaces_the_built_in(name, tmp_path):
    build(name, causal=True)
    plugin = tmp_path / f"my_{name}.py"
    plugin.write_text(plugin_source(name))
    assert load_plugins([str(plugin)]).mixers == [name] and not MIXERS.get(name).built_in
    assert torch.equal(create_mixer(name, DIM)(tokens(1, 3)), 2 * tokens(1, 3))
