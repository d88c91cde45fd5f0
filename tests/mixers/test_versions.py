"""A finished run is reused while its mixer's `version` stands, so a change to the outputs must raise it."""

import pytest
import torch
from mixer_helpers import DIM, HEADS, randomised, tokens

from mixmatrix import Layout, create_mixer
from mixmatrix.registry import builtin
from mixmatrix.registry.catalog import MIXERS

# The version, and one output at the default options: causal and on a grid, each with initial and with random weights.
PINS = {
    "attention": (1, [-0.246206, 0.00469286, -0.247534, 0.0146662]),
    "identity": (1, [-1.46132, -1.46132, -1.46132, -1.46132]),
    "pom": (1, [0.000115123, 0.280447, 0.00011245, 0.274864]),
    "padre": (1, [0.0163312, -2.36976, -0.00435864, -0.0618825]),
    "plga": (1, [0.0951342, -0.474097, 0.0827908, -0.472631]),
}


@pytest.fixture(autouse=True)
def drawn_in_float64():
    """In float32 the last digit of a random weight depends on the processor, and PLGA amplifies it."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def outputs(name):
    found = []
    for site, layout in (({"causal": True}, None), ({"grid_dims": 2}, Layout(grid=(3, 23), prefix=1))):
        torch.manual_seed(0)
        mixer = create_mixer(name, DIM, heads=HEADS, **site)
        found.append(mixer(tokens(1, 70), layout)[0, 66, 0].item())
        found.append(randomised(mixer)(tokens(1, 70), layout)[0, 66, 0].item())
    return found


@pytest.mark.parametrize("name", builtin.MIXERS)
def test_outputs_change_only_with_the_version(name):
    found = outputs(name)
    advice = f"pin it here with [{', '.join(f'{value:.6g}' for value in found)}]"
    version, pinned = PINS.get(name, (None, []))
    assert vars(MIXERS.get(name).cls)["version"] == version, f"{name} has a new version: {advice}"
    assert found == pytest.approx(pinned, rel=1e-5), f"{name} computes something else: raise its version, and {advice}"
