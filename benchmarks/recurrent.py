"""The recurrent mixers against transformers' layers, forward and backward: python benchmarks/recurrent.py [A,B]."""

import sys
from collections.abc import Callable

import torch
import transformers
from side_by_side import allocate_as_a_worker_does, cpu_times, time_ratio, training_pass
from torch import nn
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet
from transformers.models.rwkv.modeling_rwkv import RwkvSelfAttention
from transformers.models.xlstm.modeling_xlstm import xLSTMLayer

from mixmatrix import create_mixer
from mixmatrix.registry.costs import count_parameters

DIM, HEADS = 192, 3
MIXERS = ("gated_deltanet", "kda", "mamba2", "mlstm", "mamba", "rwkv")
LENGTHS = (256, 1024, 4096)
# These layers loop over the tokens, and are slow enough to be timed at the first length alone.
TOKEN_BY_TOKEN = ("mamba", "rwkv")
ROUNDS = 9


def their_layer(name: str) -> nn.Module:
    """Return transformers' layer with the sizes of our mixer's defaults. Its chunks have 64 tokens, as ours do."""
    d = DIM // HEADS
    match name:
        case "gated_deltanet":
            sizes = {"linear_key_head_dim": 3 * d // 4, "linear_value_head_dim": 3 * d // 2}
            config = transformers.OlmoHybridConfig(hidden_size=DIM, num_attention_heads=HEADS, **sizes)
            return OlmoHybridGatedDeltaNet(config, 0)
        case "kda":
            config = transformers.KimiLinearConfig(hidden_size=DIM, linear_num_heads=HEADS, linear_head_dim=d)
            return KimiLinearDeltaAttention(config, 0)
        case "mamba2":
            sizes = {"num_heads": 2 * HEADS, "head_dim": d, "state_size": 64, "n_groups": 1, "chunk_size": 64}
            return Mamba2Mixer(transformers.Mamba2Config(hidden_size=DIM, **sizes), 0)
        case "mlstm":
            return xLSTMLayer(transformers.xLSTMConfig(hidden_size=DIM, num_heads=HEADS, mode="train", chunk_size=64))
        case "mamba":
            return MambaMixer(transformers.MambaConfig(hidden_size=DIM), 0)
        case "rwkv":
            layer = RwkvSelfAttention(transformers.RwkvConfig(hidden_size=DIM))
            for weight in layer.parameters(recurse=False):  # the layer leaves them to its model
                nn.init.uniform_(weight)
            return layer
    sys.exit(f"transformers has no layer that is paired with {name}")


def projections_alone(layer: nn.Module, length: int) -> Callable[[], object]:
    """Return the same pass through each of the layer's linear maps, which both sides must compute."""
    linears = [module for module in layer.modules() if isinstance(module, nn.Linear)]
    passes = [training_pass(part, torch.randn(1, length, part.in_features, requires_grad=True)) for part in linears]
    return lambda: [run() for run in passes]


def compare(name: str) -> str:
    torch.manual_seed(0)
    ours, theirs = create_mixer(name, DIM, heads=HEADS, causal=True), their_layer(name)
    if count_parameters([ours]) != count_parameters([theirs]):
        sys.exit(f"{name} and transformers' layer differ in size")
    figures = []
    for length in LENGTHS[:1] if name in TOKEN_BY_TOKEN else LENGTHS:
        x = torch.randn(1, length, DIM, requires_grad=True)
        passes = [training_pass(ours, x), training_pass(theirs, x), projections_alone(ours, length)]
        our_times, their_times, floor = cpu_times(passes, ROUNDS)
        speedup, limit = time_ratio(their_times, our_times), time_ratio(their_times, floor)
        figures.append(f"{speedup:.1f}x at {length:,} (its projections alone {limit:.1f}x)")
    return f"{name}: {', '.join(figures)}"


if __name__ == "__main__":
    allocate_as_a_worker_does()
    transformers.logging.set_verbosity_error()
    for name in sys.argv[1].split(",") if sys.argv[1:] else MIXERS:
        print(compare(name), flush=True)
