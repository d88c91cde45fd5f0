"""Mixers in the place of torch's attention.

On inputs this short `knn` is attention, with attention's weights. It takes the path of every other mixer, so it holds
that path to the stock layer's outputs.
"""

import copy
import math
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.testing import assert_close

from mixmatrix import Layout, Unsupported, UsageError, register_mixer, swap
from mixmatrix.registry.builtin import MIXERS

B, N, D, HEADS = 3, 6, 16, 2
PADDING = torch.arange(N) >= torch.tensor([[6], [4], [1]])
FUTURE = torch.ones(N, N, dtype=torch.bool).triu(1)
SCATTERED = (torch.arange(N)[:, None] + torch.arange(N)) % 3 == 1
SCATTERED[:, 0] = False


def added(hidden, value=-math.inf):
    return torch.zeros(hidden.shape).masked_fill(hidden, value)


def holder(**settings):
    return nn.ModuleDict({"attn": nn.MultiheadAttention(D, HEADS, **{"batch_first": True} | settings)})


def encoder(depth=2, **settings):
    layer = nn.TransformerEncoderLayer(D, HEADS, 32, **{"dropout": 0.0, "batch_first": True} | settings)
    return nn.TransformerEncoder(layer, depth)


MASKS = {
    "none": {},
    "padding": {"key_padding_mask": PADDING},
    "float padding": {"key_padding_mask": added(PADDING)},
    "causal": {"attn_mask": FUTURE},
    "causal with the hint": {"attn_mask": added(FUTURE), "is_causal": True},
    "causal and padding": {"attn_mask": added(FUTURE, -1e4), "key_padding_mask": added(PADDING, -1e9)},
    "arbitrary": {"attn_mask": SCATTERED},
    "one a sample": {"attn_mask": torch.stack([SCATTERED, FUTURE, FUTURE.T]).repeat_interleave(HEADS, 0)},
}


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("call", ["self", "positions", "cross"])
def test_a_call_gives_what_it_gave(masks, batch_first, call, shaken, swapped):
    stock = shaken(holder(batch_first=batch_first))
    x, pos, memory = torch.randn(3, B, N, D) if batch_first else torch.randn(3, N, B, D)
    inputs = {"self": (x, x, x), "positions": (x + pos, x + pos, x), "cross": (x, memory + pos, memory)}[call]
    attention = swapped(stock, "attention").attn
    for asked in ({}, {"need_weights": False}, {"need_weights": True, "average_attn_weights": False}):
        assert_close(attention(*inputs, **masks, **asked), stock.attn(*inputs, **masks, **asked))

    real = ~PADDING if "key_padding_mask" in masks and call != "cross" else torch.ones_like(PADDING)
    real = real if batch_first else real.T
    y, weights = swapped(stock, "knn", cross=call == "cross").attn(*inputs, **masks)
    assert_close(y[real], stock.attn(*inputs, **masks)[0][real])
    assert weights is None


@pytest.mark.parametrize("mixer", ["attention", "knn"])
def test_an_unbatched_call_without_biases(mixer, shaken, swapped):
    stock, x = shaken(holder(bias=False)), torch.randn(N, D)
    model, masks = swapped(stock, mixer), {"key_padding_mask": PADDING[1], "attn_mask": FUTURE.expand(HEADS, N, N)}
    assert_close(model.attn(x, x, x, **masks)[0][:4], stock.attn(x, x, x, **masks)[0][:4])
    assert sum(map(torch.numel, model.parameters())) == sum(map(torch.numel, stock.parameters()))


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("layers", [None, 0, 1])
@pytest.mark.parametrize("masks", [{}, {"src_key_padding_mask": PADDING}, {"mask": FUTURE}])
def test_an_encoder_is_unchanged_on_its_slow_fused_and_nested_paths(gradients, layers, masks, shaken, swapped):
    stock, x = shaken(encoder()).eval(), torch.randn(B, N, D)
    with torch.set_grad_enabled(gradients):
        assert_close(swapped(stock, "attention", layers=layers)(x, **masks), stock(x, **masks))


@pytest.mark.parametrize("name", MIXERS)
def test_every_mixer_is_what_runs_and_survives_copying(name, shaken):
    model, x = encoder(), torch.randn(B, N, D)
    swap(model, name, adapt=True)
    y = shaken(model, 0.03).eval()(x, src_key_padding_mask=PADDING)
    assert_close(model(x[1:2, :4]), y[1:2, :4], atol=1e-4, rtol=1e-4)

    with torch.device("meta"):
        loaded = encoder()
        swap(loaded, name, adapt=True)
    assert all(weight.is_meta for weight in loaded.state_dict().values())
    loaded.to_empty(device="cpu").eval().load_state_dict(model.state_dict())
    with torch.no_grad():
        for twin in (model, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(twin(x, src_key_padding_mask=PADDING)[~PADDING], y[~PADDING], atol=1e-4, rtol=1e-4)
            assert_close(twin(x)[0], y[0], atol=1e-4, rtol=1e-4)


def test_the_mixer_is_given_the_real_tokens_in_order(shaken):
    model, x = holder(batch_first=False), torch.randn(B, N, D)
    swap(model, "padre", causal=True, degree=3)
    tokens = x.transpose(0, 1)
    y, _ = shaken(model).attn(tokens, tokens, tokens, key_padding_mask=PADDING, attn_mask=FUTURE)
    assert_close(y.transpose(0, 1), model.attn.mixer(x, Layout(keep=~PADDING)))


def test_a_causal_mask_gives_the_causal_form(shaken, swapped):
    x, causal = torch.randn(B, N, D), shaken(swapped(encoder(), "pom", causal=True))
    masked = swapped(encoder(), "pom")
    masked.load_state_dict(causal.state_dict())
    assert_close(masked(x, mask=FUTURE), causal(x, mask=FUTURE))
    assert_close(causal(x[:, :3], is_causal=True), causal(x, mask=FUTURE)[:, :3])


@pytest.mark.parametrize("mixer", ["attention", "knn"])
def test_a_whole_transformer_keeps_its_outputs_and_gradients(mixer, shaken, swapped):
    stock = shaken(nn.Transformer(D, HEADS, 1, 2, 32, dropout=0.0))
    source, target = torch.randn(N, B, D, requires_grad=True), torch.randn(4, B, D)
    masks = {"tgt_mask": FUTURE[:4, :4], "src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    model = swapped(stock, mixer, layers="encoder")
    assert list(swap(model, mixer, causal=True)) == [
        f"decoder.layers.{layer}.{name}" for layer in (0, 1) for name in ("self_attn", "multihead_attn")
    ]
    outputs = [one(source, target, **masks) for one in (model, stock)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad((y * target).sum(), source) for y in outputs))


def test_positions_that_start_at_zero_are_still_positions(swapped):
    x, pos = torch.randn(B, N, D, requires_grad=True), torch.zeros(N, D, requires_grad=True)
    swapped(holder(), "pom", adapt=True).attn(x + pos, x + pos, x)[0].sum().backward()
    assert pos.grad.abs().max() > 0
    pom, norm = swapped(holder(), "pom").attn, nn.LayerNorm(D)
    with pytest.raises(Unsupported, match="adapt=True"):
        pom(x + pos, x + pos, x)
    assert_close(pom(norm(x), norm(x), norm(x))[0], pom.mixer(norm(x)))


@pytest.mark.parametrize(
    ("mixer", "told", "call", "match"),
    [
        ("performer", {}, {"attn_mask": FUTURE}, "causal=True"),
        ("performer", {}, {"is_causal": True}, "causal=True"),
        ("performer", {"causal": True}, {"attn_mask": FUTURE | SCATTERED}, "no mask but padding"),
        ("pom", {"causal": True}, {}, "read ahead"),
        ("pom", {"causal": True}, {"attn_mask": SCATTERED}, "read ahead"),
        ("pom", {}, {"need_weights": True}, "need_weights=False"),
        ("pom", {}, {"key": torch.ones(B, N, D), "value": torch.ones(B, N, D)}, "cross=True"),
        ("attention", {}, {"attn_mask": FUTURE.float()}, "bias"),
        ("attention", {}, {"attn_mask": torch.zeros(N, N, requires_grad=True)}, "bias"),
        ("attention", {}, {"attn_mask": torch.stack([FUTURE, SCATTERED]).repeat(B, 1, 1)}, "all heads"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_refused(mixer, told, call, match, swapped):
    inputs = dict.fromkeys(["query", "key", "value"], torch.randn(B, N, D))
    with pytest.raises(Unsupported, match=match):
        swapped(holder(), mixer, **told).attn(**inputs | call)


def test_a_layer_that_cannot_be_replaced_is_refused(refused):
    class Doubled(nn.MultiheadAttention):
        def forward(self, x):
            return 2 * super().forward(x, x, x)[0]

    def after_a_good_one(layer):
        return nn.ModuleList([holder(), layer])

    refused(Unsupported, "1.attn: .*kdim=8", after_a_good_one(holder(kdim=8)), "pom")
    refused(Unsupported, "add_bias_kv", after_a_good_one(holder(add_bias_kv=True)), "attention")
    refused(Unsupported, "add_zero_attn", after_a_good_one(holder(add_zero_attn=True)), "attention")
    refused(Unsupported, "forward of its own", after_a_good_one(Doubled(D, HEADS)), "pom")
    refused(
        Unsupported, "multihead_attn: mamba cannot read a context", nn.Transformer(D, HEADS, 1, 1), "mamba", adapt=True
    )
    refused(Unsupported, "adapt=True", encoder(), "mamba")
    refused(Unsupported, "reads ahead", encoder(), "sima", causal=True)
    refused(Unsupported, "2 heads", encoder(), "attention", heads=4)
    refused(Unsupported, "found no attention .* this Linear", nn.Linear(D, D), "pom")
    tied = after_a_good_one(holder())
    tied[1].attn.in_proj_weight = tied[0].attn.in_proj_weight
    refused(Unsupported, "untie", tied, "attention")


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"mixer": "pon"}, "did you mean 'pom'"),
        ({"mixer": nn.Identity()}, "the name, the class or the file"),
        ({"degre": 3}, "did you mean 'degree'"),
        ({"dim": 8}, "read from the model"),
        ({"layers": [0, 2]}, r"layers=2 matches no .* layers\.\*\.self_attn \(2\)"),
        ({"layers": "blocks"}, "matches no"),
        ({"layers": []}, "indices and paths"),
        ({"layers": True}, "indices and paths"),
        ({"causal": "block"}, "True or False"),
        ({"grid": 14}, "one to three sizes"),
        ({"prefix": -1}, "number of tokens"),
    ],
)
def test_a_bad_argument_is_named(arguments, match, refused):
    refused(UsageError, match, encoder(), **{"mixer": "pom"} | arguments)


def test_layers_are_chosen_by_index_or_path_and_returned(refused):
    model = encoder(4)
    old = [layer.self_attn for layer in model.layers]
    assert swap(model, "pom", layers=[0, -1]) == {"layers.0.self_attn": old[0], "layers.3.self_attn": old[3]}
    assert swap(model, "padre", layers="layers.2") == {"layers.2.self_attn": old[2]}
    refused(UsageError, "swapped already", model, "pom", layers=0)
    assert swap(model, "hydra") == {"layers.1.self_attn": old[1]}
    assert [(layer.self_attn.mixer.site.layer, layer.self_attn.mixer.site.depth) for layer in model.layers] == [
        (index, 4) for index in range(4)
    ]
    refused(UsageError, "module that holds it", old[0], "pom")


def test_a_shared_layer_stays_shared(refused):
    model = encoder()
    model.layers[1].self_attn = model.layers[0].self_attn
    refused(UsageError, "one shared module", model, "pom", layers=0)
    assert len(swap(model, "pom")) == 2
    assert model.layers[1].self_attn is model.layers[0].self_attn


@pytest.mark.parametrize(("dtype", "within"), [(torch.float64, 1e-12), (torch.bfloat16, 0.1), (torch.float16, 0.01)])
def test_type_and_mode_are_kept(dtype, within, shaken, swapped):
    stock, x = shaken(encoder(dropout=0.5).to(dtype)).eval(), torch.randn(B, N, D, dtype=dtype)
    assert_close(swapped(stock, "attention")(x), stock(x), atol=within, rtol=0)
    pom = swapped(stock, "pom")
    assert {weight.dtype for weight in pom.parameters()} == {pom(x, src_key_padding_mask=PADDING).dtype} == {dtype}
    assert not any(part.training for part in pom.modules())
    attention = swapped(stock.train(), "attention").layers[0].self_attn
    assert not torch.equal(attention(x, x, x)[0], attention(x, x, x)[0])


def test_a_grid_and_class_token_are_passed_when_told(calls, swapped):
    model = swapped(encoder(1), "witness", grid=(2, 3), prefix=1).eval()
    with torch.no_grad():
        model(torch.randn(2, 7, D), src_key_padding_mask=(torch.arange(7) >= 4).expand(2, 7))
    site, layout = calls[-1]
    assert (site.grid_dims, layout.grid, layout.prefix, layout.keep.sum(1).tolist()) == (2, (2, 3), 1, [4, 4])
    with pytest.warns(UserWarning, match="cannot write to the class token"):
        swap(encoder(), "padre", grid=(2, 3), prefix=1)


def test_trying_a_mixer_leaves_the_random_streams_to_the_user():
    def draws_after_a_swap(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        swap(encoder(), "pom", prefix=1)
        return random.random(), np.random.rand(), float(torch.rand(()))

    assert all(a != b for a, b in zip(draws_after_a_swap(1), draws_after_a_swap(2), strict=True))


def test_a_plain_module_is_a_mixer(swapped):
    @register_mixer("scaled_mean")
    class ScaledMean(nn.Module):
        def __init__(self, dim, scale: float = 1.0):
            super().__init__()
            self.scale = scale

        def forward(self, x):
            return self.scale * x.mean(1, keepdim=True).expand_as(x)

    x = torch.randn(B, N, D)
    y, _ = swapped(holder(), "scaled_mean", scale=2.0).attn(x, x, x, key_padding_mask=PADDING)
    assert_close(y[1, 0], 2 * x[1, :4].mean(0))


def test_a_torch_model_needs_no_other_library():
    script = (
        "import sys, torch, mixmatrix; mixmatrix.swap(torch.nn.TransformerEncoderLayer(8, 2), 'pom');"
        "assert not {'timm', 'transformers', 'pytorch_lightning', 'mlflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_samples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "swap.md").read_text(encoding="utf-8")
    samples, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    assert samples
    for sample in samples:
        exec(sample, names)
