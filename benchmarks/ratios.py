"""The speed ratios of docs/speed.md, each measured within one run: python benchmarks/ratios.py [linear [A,B]]."""

import functools
import itertools
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from reference_mixers import matmuls
from side_by_side import allocate_as_a_worker_does, cpu_times, time_ratio, training_pass
from torch.nn.attention import SDPBackend, sdpa_kernel

from mixmatrix import Layout, create_mixer
from mixmatrix.bench.processes import Benchmark, CaseGroup
from mixmatrix.bench.results import Point
from mixmatrix.bench.runner import PRELOAD
from mixmatrix.bench.timing import Conditions
from mixmatrix.bench.workloads import LayerCase, Shape
from mixmatrix.matrix.plan.matrix_file import MixerEntry
from mixmatrix.matrix.plan.rows import make_rows
from mixmatrix.matrix.processes import start_server
from mixmatrix.mixers.fast.pom_tiles import TILE
from mixmatrix.registry import builtin
from mixmatrix.tasks.settings import TrainSettings

LENGTHS = (128, 256, 4096, 16384)
SHORT, LONG = 1600, 16000


def benchmarked(mode: str, mixers_and_lengths: list[tuple[MixerEntry | str, int]], repeats: int) -> list[Point]:
    """Time the mixers in one process, each at its own length, and return a point for each."""
    with tempfile.TemporaryDirectory() as scratch:
        cases = []
        for index, (entry, tokens) in enumerate(mixers_and_lengths):
            [mixer], _ = make_rows([MixerEntry.model_validate(entry)], {}, Path(scratch))
            cases.append(LayerCase(replace(mixer, label=str(index)), tokens, Shape()))
        benchmark = Benchmark(Conditions(TrainSettings(device="cpu"), repeats), Path(scratch))
        return benchmark.run([CaseGroup(cases)], [mode], baseline="0", subject="").points


def nearly_square(tokens: int) -> tuple[int, int]:
    rows = 2 ** (tokens.bit_length() // 2)
    return rows, tokens // rows


def memory_ratio(long: Point, short: Point) -> float:
    return max(long.memory or 0, 1) / max(short.memory or 0, 1)


def saved_bytes(name: str, causal: bool) -> int:
    """Return the bytes that autograd keeps for the backward pass. Shared memory counts once, and weights not at all."""
    mixer = create_mixer(name, 192, causal=causal)
    storages = {}  # by address

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        mixer(torch.randn(1, 4096, 192, requires_grad=True))
    weights = {weight.untyped_storage().data_ptr() for weight in mixer.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def print_speedups() -> None:
    """Print how PoM and PADRe compare with attention, and the tuned PoM with its plain form."""
    for causal, tokens in itertools.product((False, True), LENGTHS):
        grid = None if causal else nearly_square(tokens)
        x, layout = torch.randn(1, tokens, 192), Layout(grid=grid)
        site = {"heads": 3, "causal": causal, "grid_dims": 1 if causal else 2}
        mixers = [create_mixer(name, 192, **site) for name in ("attention", "pom", "plain_pom", "padre")]
        passes = [functools.partial(mixer, x, layout) for mixer in mixers]
        passes += [functools.partial(matmuls, mixers[1], x, tile) for tile in (TILE, tokens)]
        with torch.no_grad():
            attention, pom, plain, padre, *floors = cpu_times(passes, 101 if tokens < 1000 else 7)
        floor = min(floors, key=statistics.median)
        print(
            f"{'causal' if causal else 'forward'}, {tokens:,}: pom {time_ratio(attention, pom):.2f}x "
            f"(plain {time_ratio(attention, plain):.2f}x, its matmuls alone {time_ratio(attention, floor):.2f}x), "
            f"padre {time_ratio(attention, padre):.2f}x; pom takes {time_ratio(pom, floor):.2f} of its matmuls' time",
            flush=True,
        )

    x = torch.randn(1, 4096, 192, requires_grad=True)
    passes = [training_pass(create_mixer(name, 192, heads=3), x) for name in ("attention", "pom", "plain_pom")]
    attention, pom, plain = cpu_times(passes, 7)
    print(
        f"forward and backward, 4,096: pom {time_ratio(attention, pom):.1f}x "
        f"(plain {time_ratio(attention, plain):.1f}x)"
    )
    print_against_unfused_attention()
    for causal in (False, True):
        print(f"saved for backward, {causal=}: {saved_bytes('pom', causal) / saved_bytes('plain_pom', causal):.2f}")

    long, short = benchmarked("decode", [("pom", 16384), ("pom", 128)], 41)
    time, memory = time_ratio(long.times, short.times), memory_ratio(long, short)
    print(f"decoding at 16,384 against 128: time {time:.2f}, memory {memory:.2f}")


@torch.no_grad()
def print_against_unfused_attention() -> None:
    """Print how PADRe's speed-up grows if attention writes out its N x N matrix, and if the layers are narrower."""
    for dim in (192, 64):
        x, layout = torch.randn(1, 4096, dim), Layout(grid=(64, 64))
        mixers = [create_mixer(name, dim, heads=dim // 64, grid_dims=2) for name in ("attention", "padre")]
        passes = [functools.partial(mixer, x, layout) for mixer in mixers]
        fused, padre, unfused = cpu_times([*passes, sdpa_kernel(SDPBackend.MATH)(passes[0])], 7)
        print(
            f"padre at width {dim}, 4,096: {time_ratio(fused, padre):.1f}x, unfused {time_ratio(unfused, padre):.1f}x"
        )


def print_growth(names: list[str]) -> None:
    """Print by what factors each mixer's time and memory grow at ten times the tokens."""
    for name in names:
        figures = []
        for mode in ("forward", "backward", "causal", "causal-backward", "decode"):
            long, short = benchmarked(mode, [(name, LONG), (name, SHORT)], 21 if mode == "decode" else 5)
            if not long.times:
                figures.append(f"{mode} {long.status}")
                continue
            growth = time_ratio(long.times, short.times)
            if mode == "decode":  # one token is timed, and there are ten times as many to decode
                growth *= 10
            figures.append(f"{mode} {growth:.1f} {memory_ratio(long, short):.1f}")
        print(f"{name}: {', '.join(figures)}", flush=True)


def linear_mixers() -> list[str]:
    names = [name for name in builtin.MIXERS if name != builtin.CONTROL]
    return [name for name in names if create_mixer(name, 192, adapt=True).capabilities.linear]


if __name__ == "__main__":
    allocate_as_a_worker_does()
    start_server([], PRELOAD)
    if sys.argv[1:2] == ["linear"]:
        print_growth(sys.argv[2].split(",") if sys.argv[2:] else linear_mixers())
    else:
        print_speedups()
