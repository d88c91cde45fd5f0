"""Against the weights, inputs and outputs of the authors' own modules."""

import numpy as np
import pytest
import torch
from mixer_helpers import assert_differs, assert_same, streamed
from reference import reference

from mixmatrix import Layout, create_mixer
from mixmatrix.mixers.collector import collecting
from mixmatrix.mixers.power_law import dag_loss

pytestmark = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])


def load(name, dtype):
    with np.load(reference(f"golden/{name}.npz")) as arrays:
        values = {key: torch.from_numpy(array) if array.ndim else array.item() for key, array in arrays.items()}
    return {key: v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v for key, v in values.items()}


def tolerance(dtype, float32_tables=False):
    """The authors' rotation tables are float32 whatever the type of the weights."""
    return 1e-4 if dtype == torch.float32 else 1e-5 if float32_tables else 1e-9


def pom(g, **arguments):
    options = {"degree": g["k"], "expand": g["E"], "groups": g["g"], "gate_heads": g["Hs"], "out_bias": "b_o" in g}
    mixer = create_mixer("pom", g["X"].shape[2], **options, **arguments).to(g["X"].dtype)
    weights = {"alpha": g["alpha"]}
    for layer, symbol in {"feature": "h", "select": "s", "out": "o"}.items():
        weights[f"{layer}.weight"] = g[f"W_{symbol}"].view_as(getattr(mixer, layer).weight)
        if f"b_{symbol}" in g:
            weights[f"{layer}.bias"] = g[f"b_{symbol}"]
    mixer.load_state_dict(weights)
    return mixer


def assert_outputs(g, outputs, limit, left_out=()):
    assert {*outputs, *left_out} == {key for key in g if key.startswith("Y_")}
    for key, y in outputs.items():
        real = g["keep"] if key.startswith("Y_pad") else slice(None)  # outputs at padding are unspecified
        assert_same(y[real], g[key][real], limit)


@pytest.mark.parametrize("name", ["pom2026", "pom2026_heads", "pom2026_grouped"])
def test_pom(name, dtype):
    g = load(name, dtype)
    X, C, block = g["X"], g["C"], g["block"]
    outputs = {
        "Y_full": pom(g)(X),
        "Y_pad": pom(g)(X, Layout(keep=g["keep"])),
        "Y_causal": pom(g, causal=True)(X),
        "Y_block": pom(g, causal="block")(X, Layout(block=block)),
        "Y_stream": streamed(pom(g, causal="block"), X, [block] * (X.shape[1] // block)),
        "Y_cross": pom(g, cross=True)(X, Layout(context=C)),
        "Y_cross_pad": pom(g, cross=True)(X, Layout(context=C, context_keep=g["keep_c"])),
        "Y_cross_mask": pom(g, cross=True)(X, Layout(context=C, mask=g["M"])),
    }
    assert_outputs(g, outputs, tolerance(dtype))


@pytest.mark.parametrize("name", ["pom2026_rope", "pom2026_rope_heads"])
def test_rotary_pom(name, dtype):
    g = load(name, dtype)
    grid = tuple(int(last) + 1 for last in g["pos2d"][-1])
    outputs = {
        "Y_full": pom(g, rotary=True)(g["X"]),
        "Y_causal": pom(g, rotary=True, causal=True)(g["X"]),
        "Y_2d": pom(g, rotary=True, grid_dims=2)(g["X"], Layout(grid=grid)),
    }
    assert_outputs(g, outputs, tolerance(dtype, float32_tables=True))


def plga(g, **arguments):
    residuals, units, hidden, _ = g["W_1"].shape
    options = {"residuals": residuals, "units": units, "hidden": hidden}
    mixer = create_mixer("plga", g["X"].shape[2], heads=g["H"], **options, **arguments).to(g["X"].dtype)
    weights = {f"operator.{symbol}": g[symbol] for symbol in ("W_A", "b_A", "P", "a", "b_a")}
    layers = {name: (g[f"W_{name[0]}"], g[f"b_{name[0]}"]) for name in ("query", "key", "value", "out")}
    layers["operator.norms.0"] = g["ln0_g"], g["ln0_b"]
    for r in range(residuals):
        layers[f"operator.norms.{r + 1}"] = g["ln_g"][r], g["ln_b"][r]
        for j in range(units):
            for n, name in enumerate(("gate", "up", "down"), start=1):
                layers[f"operator.residuals.{r}.{j}.{name}"] = g[f"W_{n}"][r, j], g[f"b_{n}"][r, j]
    for name, (weight, bias) in layers.items():
        weights |= {f"{name}.weight": weight, f"{name}.bias": bias}
    mixer.load_state_dict(weights)
    return mixer


def test_plga_intermediates_and_regulariser(dtype):
    g, limit, seen = load("plga", dtype), tolerance(dtype, float32_tables=True), {}
    mixer = plga(g, dag_weight=0.05)
    mixer.operator.register_forward_hook(lambda _, given, deduced: seen.update(deduced._asdict(), Gram=given[0]))
    with collecting() as collector:
        mixer(g["X"])

    for symbol in ("Gram", "A", "A_LM", "A_P", "G_LM"):
        assert_same(seen[symbol][:, 0], g[symbol], limit)
    for symbol, expected in zip(("A_LM", "A_P", "G_LM"), g["dag"], strict=True):
        assert_same(dag_loss(seen[symbol]).mean(), expected, limit)
    assert_same(collector.losses["dag"][0], 0.05 * g["dag"].sum(), limit)


def test_plga_outputs(dtype):
    g, limit = load("plga", dtype), tolerance(dtype, float32_tables=True)
    X, keep, block, prompt = g["X"], g["keep"], g["block"], g["prompt"]
    N, d = X.shape[1], g["P"].shape[-1]
    past = torch.ones(1, N, N, dtype=torch.bool).tril()
    as_published = plga(g, mask_scores_only=True)
    identity = g | {"a": torch.zeros_like(g["a"]), "b_a": torch.eye(d).expand_as(g["b_a"])}
    outputs = {
        "Y_full": plga(g)(X),
        "Y_cross": plga(g, cross=True)(X, Layout(context=g["C"])),
        "Y_causal": as_published(X, Layout(mask=past)),
        "Y_pad_ref": as_published(X, Layout(mask=past & keep[:, None])),
        "Y_pad": as_published(X, Layout(mask=past, keep=keep)),
        "Y_identity": plga(identity, causal=True)(X),
        "Y_prefix": plga(g, causal=True, chunk=1)(X),
        "Y_chunk": plga(g, causal=True, chunk=block)(X),
        "Y_block": plga(g, causal="block")(X, Layout(block=block)),
    }
    # After the prompt, the authors' decoding keeps the prompt's G_LM, which no form of ours does.
    assert_outputs(g, outputs, limit, left_out=["Y_cached"])
    assert_same(as_published(X[:, :prompt], Layout(mask=past[:, :prompt, :prompt])), g["Y_cached"][:, :prompt], limit)
    assert_differs(g["Y_causal"], g["Y_prefix"])
