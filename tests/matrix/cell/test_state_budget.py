"""`--match state`, against the states that the trained models really keep."""

import pytest
import torch
from helpers.commands import SMOKE, invoke, reported
from torch.utils._pytree import tree_leaves

import mixmatrix
from mixmatrix import UsageError
from mixmatrix.mixers.site import Site
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.options import default_values
from mixmatrix.registry.slots import slots_of
from mixmatrix.registry.states import state_option, state_size


def numbers_kept_by(run):
    states = [slot.step(torch.randn(1, 16, 32))[1] for slot in slots_of(mixmatrix.load(run).task).values()]
    return sum(leaf.numel() for leaf in tree_leaves(states) if leaf.is_floating_point())


def test_each_mixer_gets_the_baselines_state_or_a_mark(write):
    invoke(f"run {SMOKE} --mixers attention,gla,mamba,rwkv --match state")
    cells = {cell["label"]: cell for cell in reported()["cells"]}
    cache = 2 * 2 * 16 * 32  # keys and values, in two layers
    for label, cell in cells.items():
        assert numbers_kept_by(f"recall/{label}/0") / cache - 1 == pytest.approx(cell["mismatch"])
    assert (cells["gla"]["changes"], cells["gla"]["mismatch"]) == ({"options.gla.key_share": 1.0}, 0)
    assert "--set gla.key_share=1.0" in cells["gla"]["command"]
    assert cells["mamba"]["mismatch"] == 0 and cells["mamba"]["changes"]["options.mamba.state_size"] < 16
    assert not cells["rwkv"]["changes"] and "could not be matched" in cells["rwkv"]["marks"][0]
    assert "state sizes matched (but not for rwkv)" in invoke("report").stdout

    with pytest.raises(UsageError, match="identity, keeps no state"):
        invoke(f"run {SMOKE} --mixers identity,gla --baseline identity --match state")


@pytest.mark.parametrize("name", [name for name in MIXERS.built_in if state_option(MIXERS.get(name))])
def test_a_built_ins_state_option_sets_the_size_of_its_state(name):
    plugin = MIXERS.get(name)
    option = state_option(plugin)
    small = 8 if name == "window" else default_values(plugin)[option]
    sizes = [state_size(plugin, {option: factor * small}, Site(dim=16), 64) for factor in (1, 2)]
    assert sizes[1] > 1.4 * sizes[0]
