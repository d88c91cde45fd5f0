"""Estimate the peak memory of each `paper` cell on a GPU, with no GPU and no data.

    python benchmarks/paper_memory.py [TASK ...]

A model runs a few made-up samples on the CPU, whose activations are scaled up, or a whole pass on fake tensors.
The exit status is 1 if a cell does not fit.
"""

import sys

from torch._subclasses import FakeTensorMode

from mixmatrix.gpu.made_up import build_task, made_up
from mixmatrix.matrix.cell.activations import estimate_peak, measure_activations, needs_recomputing
from mixmatrix.matrix.cell.memory import GB, USUAL_GPU_MEMORY
from mixmatrix.matrix.plan.settings import resolve_settings
from mixmatrix.mixers.fast.tuned import plain_forms
from mixmatrix.registry.builtin import MAIN_MIXERS, TASKS

# The real samples that each task runs. The others are too large for that, and have shapes that the data cannot change.
REAL_SAMPLES = {"imagenet": 8, "coco": 1, "nuscenes": 1, "handwriting": 8, "earth": 1, "points": 1, "recall": 16}


@plain_forms()  # the forms that are tuned for a CPU save less than those that a GPU runs
def peaks(name: str, mixer: str) -> tuple[float, float]:
    """Return the bytes with nothing recomputed, and those of the cell as the preflight would set it up."""
    [(_, settings)] = resolve_settings([name], "paper", {}, {})
    pass_size = settings.train.batch_size // settings.train.passes
    overrides = {"train.device": "cpu", "train.precision": "32" if settings.train.precision == "32" else "bf16"}
    if name in REAL_SAMPLES:
        task = build_task(name, "paper", mixer, overrides)
        samples = REAL_SAMPLES[name]
        activations = measure_activations(task, made_up(name, settings, samples)[1]).times(pass_size / samples)
    else:
        if name == "imagegen":
            overrides["train.objective"] = "flow"  # diffusion's tables would be cached as fake tensors
        batch = made_up(name, settings, pass_size)[1]
        with FakeTensorMode(allow_non_fake_inputs=True):
            task = build_task(name, "paper", mixer, overrides)
            activations = measure_activations(task, batch)
    recomputed = needs_recomputing(task, activations, USUAL_GPU_MEMORY)
    return estimate_peak(task, activations, False), estimate_peak(task, activations, recomputed)


if __name__ == "__main__":
    print("GiB; in brackets, the peak that recomputing the mixers avoids\n")
    print(f"| task | {' | '.join(MAIN_MIXERS)} |\n|{' --- |' * (1 + len(MAIN_MIXERS))}")
    largest = 0.0
    for name in sys.argv[1:] or TASKS:
        row = [peaks(name, mixer) for mixer in MAIN_MIXERS]
        texts = [f"{peak / GB:.1f}" + (f" ({whole / GB:.0f})" if whole > peak else "") for whole, peak in row]
        print(f"| `{name}` | {' | '.join(texts)} |", flush=True)
        largest = max(largest, *(peak for _, peak in row))
    sys.exit(largest > USUAL_GPU_MEMORY)
