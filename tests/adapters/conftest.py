import copy

import pytest
import torch

from mixmatrix import Capabilities, Mixer, register_mixer, swap


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def shaken():
    """Biases start at zero and PoM starts silent, and either would hide a fault."""

    @torch.no_grad()
    def shake(model, by=0.1):
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=by)
        return model

    return shake


@pytest.fixture
def swapped():
    def copy_and_swap(model, *args, **kwargs):
        model = copy.deepcopy(model)
        swap(model, *args, **kwargs)
        return model

    return copy_and_swap


@pytest.fixture
def refused():
    """Expects an error, and the model as it was."""

    def parts(model):
        return [
            (name, part, len(part._forward_hooks), len(part._forward_pre_hooks)) for name, part in model.named_modules()
        ]

    def refuse(error, match, model, *args, **kwargs):
        before = parts(model)
        with pytest.raises(error, match=match):
            swap(model, *args, **kwargs)
        assert parts(model) == before

    return refuse


@pytest.fixture
def calls():
    """The sites and layouts that reach the plugin "witness"."""
    seen = []

    @register_mixer("witness")
    class Witness(Mixer):
        capabilities = Capabilities(causal=True, cross=True, padding=True, pos=True, grid=True)

        def __init__(self, site):
            super().__init__(site)
            self.out = torch.nn.Linear(site.dim, site.dim)

        def forward(self, x, layout):
            seen.append((self.site, layout))
            return self.out(x.cumsum(1) if self.site.causal else x + x.mean(1, keepdim=True))

    return seen
