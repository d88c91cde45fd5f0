"""The probes must catch planted faults, and pass sound mixers."""

import pytest
import torch
import torch.nn.functional as F
from mixer_helpers import DIM, HEADS, build
from torch import nn

from mixmatrix import Capabilities, Mixer, create_mixer, list_mixers, register_mixer
from mixmatrix.registry.probes import Leak, check_causal, writes_to_prefix


def claims_causality(mix, causal=True, **site):
    @register_mixer("claims")
    class Claims(Mixer):
        capabilities = Capabilities(causal=True, block_causal=True)

        def __init__(self, site):
            super().__init__(site)
            self.gain = nn.Parameter(torch.zeros(site.dim))
            self.norm = nn.BatchNorm1d(site.dim)

        def forward(self, x, layout):
            return mix(self, x)

    return create_mixer("claims", DIM, causal=causal, **site)


def next_token(x):
    return F.pad(x[:, 1:], (0, 0, 0, 1))


def filtered(x, size):
    taps = 0.5 ** torch.arange(x.shape[1])
    return torch.fft.irfft(torch.fft.rfft(x, size, dim=1) * torch.fft.rfft(taps, size)[:, None], size, dim=1)


LEAKS = {
    "mean": lambda self, x: x + x.mean(1, keepdim=True),
    "next token": lambda self, x: x + next_token(x),
    "faint": lambda self, x: x + 1e-3 * next_token(x),
    "starts silent": lambda self, x: x + self.gain * next_token(x),
    "one place": lambda self, x: x + next_token(x) * (torch.arange(x.shape[1]) == 11)[:, None],
    "long inputs alone": lambda self, x: x + (x.shape[1] > 100) * x.mean(1, keepdim=True),
    "circular FFT": lambda self, x: filtered(x, x.shape[1]),
}
SOUND = {
    "dropout": lambda self, x: F.dropout(x.cumsum(1), 0.5, self.training),
    "padded FFT": lambda self, x: filtered(x, 2 * x.shape[1])[:, : x.shape[1]],
    "weights with a valid range": lambda self, x: x.cumsum(1) * (self.gain + 0.3).sqrt(),
    "zero": lambda self, x: 0 * x,
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_planted_leak_is_caught(kind):
    with pytest.raises(Leak, match="reads the future: in evaluation mode"):
        check_causal(claims_causality(LEAKS[kind]))


def test_a_leak_in_training_alone_is_caught_and_the_mixer_is_left_as_it_was():
    mixer = claims_causality(lambda self, x: self.norm(x.mT).mT).eval()
    before = {name: value.clone() for name, value in mixer.state_dict().items()}
    with pytest.raises(Leak, match="in training mode"):
        check_causal(mixer)
    assert not mixer.training and all(torch.equal(value, before[name]) for name, value in mixer.state_dict().items())


@pytest.mark.parametrize("grid_dims", [1, 3])
def test_a_leak_between_blocks_is_caught(grid_dims):
    with pytest.raises(Leak):
        check_causal(claims_causality(LEAKS["next token"], causal="block", grid_dims=grid_dims))


@pytest.mark.parametrize("name", ["attention", "pom", "padre", "plga"])
def test_a_built_in_that_is_not_causal_is_caught_as_initialised(name):
    with pytest.raises(Leak):
        check_causal(create_mixer(name, DIM))


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_mixer_passes(kind):
    check_causal(claims_causality(SOUND[kind], max_len=2048))


@pytest.mark.parametrize(("causal", "grid_dims"), [(True, 1), (True, 2), ("block", 1), ("block", 3)])
@pytest.mark.parametrize("name", list_mixers())
def test_the_built_ins_pass(name, causal, grid_dims):
    site = {"heads": HEADS, "causal": causal, "grid_dims": grid_dims, "max_len": 80, "dropout": 0.1}
    check_causal(create_mixer(name, DIM, adapt=True, **site))


def test_an_output_that_is_not_finite_is_no_pass():
    with pytest.raises(FloatingPointError):
        check_causal(claims_causality(lambda self, x: x.log()))


@pytest.mark.parametrize("grid_dims", [1, 2])
@pytest.mark.parametrize("name", list_mixers())
def test_which_built_ins_write_to_a_class_token(name, grid_dims):
    assert writes_to_prefix(create_mixer(name, DIM, grid_dims=grid_dims)) == (name not in {"identity", "padre"})


def test_a_causal_mixer_writes_to_a_class_token_only_if_run_both_ways():
    assert writes_to_prefix(build("recurrent", adapt=True).float())
    assert not writes_to_prefix(build("recurrent", causal=True).float())
