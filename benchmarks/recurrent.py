"""The recurrent mixers against transformers' layers, forward and backward: python benchmarks/recurrent.py [A,B]."""

import sys
from collections.abc import Callable

import torch
import transformers
from side_by_side import cpu_times, time_ratio
from torch import Tensor, nn
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet
from transformers.models.rwkv.modeling_rwkv import RwkvSelfAttention
from transformers.models.xlstm.modeling_xlstm import xLSTMLayer

from mixmatrix import create_mixer
from mixmatrix.registry.costs import count_parameters

DIM, HEADS = 192, 3
LENGTHS = (256, 1024, 4096)
# The backward pass of these two layers takes time that grows as the square of the length.
LONGEST = {"mamba": 256, "rwkv": 1024}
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


def training_pass(layer: nn.Module, x: Tensor) -> Callable[[], object]:
    dy = torch.randn_like(x)

    def run() -> object:
        y = layer(x)
        return torch.autograd.grad(y[0] if isinstance(y, tuple) else y, [x, *layer.parameters()], dy)

    return run


def compare(name: str) -> str:
    torch.manual_seed(0)
    ours, theirs = create_mixer(name, DIM, heads=HEADS, causal=True), their_layer(name)
    if count_parameters([ours]) != count_parameters([theirs]):
        sys.exit(f"{name} and transformers' layer differ in size")
    figures = []
    for length in (length for length in LENGTHS if length <= LONGEST.get(name, length)):
        x = torch.randn(1, length, DIM, requires_grad=True)
        our_times, their_times = cpu_times([training_pass(ours, x), training_pass(theirs, x)], ROUNDS)
        figures.append(f"{time_ratio(their_times, our_times):.1f}x at {length:,} ({1000 * min(our_times):.0f} ms)")
    return f"{name}: {', '.join(figures)}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for name in (
        sys.argv[1].split(",") if sys.argv[1:] else ("gated_deltanet", "kda", "mamba2", "mlstm", "mamba", "rwkv")
    ):
        print(compare(name), flush=True)
