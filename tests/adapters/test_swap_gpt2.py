"""Mixers in transformers' GPT-2, which generates from their state."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

from mixmatrix import Unsupported, UsageError, register_mixer
from mixmatrix.registry.builtin import MIXERS

TOKENS = torch.randint(1, 40, (3, 6), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(6) < torch.tensor([[6], [4], [1]])).long()
LEFT = RIGHT.flip(1)
READ_AHEAD = {"enhanced", "focused", "sima", "vim"}


def gpt2(**settings):
    sizes = {"vocab_size": 40, "n_positions": 64, "n_embd": 16, "n_layer": 2, "n_head": 2}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **tokens, **settings)).eval()


def generate(model, tokens=TOKENS, mask=LEFT, new=4, **settings):
    torch.manual_seed(1)
    return model.generate(
        tokens, attention_mask=mask, max_new_tokens=new, return_dict_in_generate=True, output_logits=True, **settings
    )


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.fixture
def pom(shaken, swapped):
    return shaken(swapped(gpt2(), "pom"), 0.3)


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "sdpa"},
        {"attn_implementation": "eager"},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
    ],
)
@pytest.mark.parametrize("layers", [None, 0, 1])
def test_attention_changes_nothing(settings, layers, shaken, swapped):
    stock = shaken(gpt2(**settings), 0.3)
    model = swapped(stock, "attention", layers=layers)
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False}
    for call in ({}, {"attention_mask": RIGHT}, {"attention_mask": RIGHT, "use_cache": False}, packed):
        assert_close(model(TOKENS, **call).logits, stock(TOKENS, **call).logits)
    for search in ({}, {"do_sample": True}, {"num_beams": 3}):
        assert_same_generation(generate(model, **search), generate(stock, **search))


def test_cross_attention_changes_nothing(shaken, swapped):
    stock = shaken(gpt2(add_cross_attention=True), 0.3)
    context = {"encoder_hidden_states": torch.randn(3, 6, 16), "encoder_attention_mask": RIGHT, "num_beams": 2}
    assert_same_generation(generate(swapped(stock, "attention"), **context), generate(stock, **context))


@pytest.mark.parametrize("name", [name for name in MIXERS if name not in READ_AHEAD])
def test_every_state_gives_what_recomputing_gives(name, shaken, swapped):
    model = shaken(swapped(gpt2(), name))
    assert_same_generation(generate(model, num_beams=2), generate(model, num_beams=2, use_cache=False))


def test_a_plain_causal_module_generates(shaken, swapped):
    @register_mixer("running_sum", reads_ahead=False)
    class RunningSum(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()

        def forward(self, x):
            return x.cumsum(1)

    model = shaken(swapped(gpt2(), "running_sum"))
    assert_same_generation(generate(model, num_beams=2), generate(model, num_beams=2, use_cache=False))


def test_a_left_padded_prompt_gives_what_it_gives_alone(pom):
    alone = generate(pom, TOKENS[1:2, 2:], LEFT[1:2, 2:])
    assert_close(torch.stack(generate(pom).logits)[:, 1:2], torch.stack(alone.logits))


def test_pom_is_given_one_token_a_step_and_its_state_does_not_grow(pom):
    lengths = []
    pom.transformer.h[0].attn.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))

    def held(new):
        leaves = tree_leaves([vars(layer) for layer in generate(pom, new=new).cache.layers])
        return sum(leaf.untyped_storage().nbytes() for leaf in leaves if torch.is_tensor(leaf))

    assert held(2) == held(30) > 0
    assert lengths == [6, 1, 6] + [1] * 29


def test_generation_continues_from_a_returned_cache(pom):
    first = generate(pom)
    tokens = torch.cat([first.sequences, TOKENS[:, :3]], dim=1)
    mask = torch.cat([LEFT, torch.ones(3, 7, dtype=torch.long)], dim=1)
    for cache in (copy.deepcopy(first.cache), pickle.loads(pickle.dumps(first.cache)), first.cache):
        assert_same_generation(generate(pom, tokens, mask, cache=cache), generate(pom, tokens, mask))
    first.cache.reset()
    assert_same_generation(generate(pom, cache=first.cache), generate(pom, cache=DynamicCache()))


def test_a_cache_opened_by_scoring_can_be_continued(pom):
    mask = torch.cat([RIGHT, RIGHT[:, :1]], dim=1)
    cache = pom(TOKENS, attention_mask=RIGHT).cache
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 3, 4]))
    whole = pom(torch.cat([TOKENS, TOKENS[:, :1]], dim=1), attention_mask=mask, use_cache=False)
    assert_close(pom(TOKENS[:, :1], attention_mask=mask, cache=cache).logits, whole.logits[:, -1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(pom, reentrant):
    def gradients():
        torch.manual_seed(1)
        pom.train().zero_grad()
        pom(TOKENS, attention_mask=RIGHT, labels=TOKENS.masked_fill(RIGHT == 0, -100)).loss.backward()
        return [weight.grad.clone() for weight in pom.parameters()]

    expected = gradients()
    pom.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(), expected)


def test_a_swapped_model_is_saved_and_keeps_its_initialisation(pom, swapped):
    loaded = swapped(gpt2(), "pom")
    loaded.load_state_dict(pom.state_dict())
    loaded.init_weights()
    for twin in (loaded, pickle.loads(pickle.dumps(pom))):
        assert_same_generation(generate(twin), generate(pom))


def test_what_a_state_cannot_do_is_refused(pom, refused, swapped):
    for name in READ_AHEAD:
        refused(Unsupported, "reads ahead", gpt2(), name, adapt=True)
    refused(UsageError, "causal is read from this model", gpt2(), "pom", causal=False)
    attempts = {
        "DynamicCache": lambda: generate(pom, cache_implementation="static"),
        "not swapped": lambda: pom(TOKENS, cache=gpt2()(TOKENS).cache),
        "holds a mixer's state": lambda: gpt2()(TOKENS, cache=pom(TOKENS).cache),
        "earlier tokens has changed": lambda: pom(TOKENS[:, :1], cache=pom(TOKENS, attention_mask=LEFT).cache),
        "rolled back": lambda: pom(TOKENS).cache.crop(-1),
        "output_attentions": lambda: generate(pom, output_attentions=True),
        "is_causal=False": lambda: pom(TOKENS, is_causal=False),
        "read ahead": lambda: pom(TOKENS, attention_mask=torch.ones(3, 1, 6, 6, dtype=torch.bool)),
        "no mask but padding": lambda: swapped(gpt2(), "mamba")(TOKENS, position_ids=RIGHT.cumsum(1), use_cache=False),
    }
    for match, attempt in attempts.items():
        with pytest.raises(Unsupported, match=match):
            attempt()
    with pytest.raises(ValueError, match="cropped"):
        pom.generate(TOKENS[:1], assistant_model=gpt2(), max_new_tokens=4)
