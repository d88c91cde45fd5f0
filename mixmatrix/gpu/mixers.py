"""Compare a mixer or a kernel on the device with its plain form on the CPU in float64, in outputs and gradients."""

import contextlib
import copy
import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mixmatrix.devices import open_device
from mixmatrix.errors import Unsupported
from mixmatrix.gpu.checks import Finding, HostWaits, Settings
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.fast import kernels
from mixmatrix.mixers.fast.tuned import plain_forms
from mixmatrix.mixers.layout import Layout
from mixmatrix.registry.factory import create_mixer
from mixmatrix.registry.needs import initialise_for_training

# A gap passes if it is below its type's tolerance, or within a few times the plain form's own in that type on the CPU.
# TF32 alone would exceed the tolerance of float32.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}
TIMES_THE_CPUS_GAP = 3
CPU = torch.device("cpu")
GPU_DIM, CPU_DIM = 128, 32
GRID, TOKENS = (10, 15), 150  # more than two of any kernel's chunks, and no multiple of one

# What `create_mixer` is given for each way of calling a mixer.
SITES: dict[str, dict[str, Any]] = {
    "on a grid": {"grid_dims": 2},
    "causal with padding": {"causal": True},
    "decoding": {"causal": True},
    "in blocks": {"causal": "block"},
    "across": {"cross": True},
}


def check_mixer(name: str, has_fla_kernel: bool) -> Finding:
    """A kernel of flash-linear-attention is left to `check_kernel`, since it may take a minute to compile."""
    device = open_device(Settings())
    is_plain = has_fla_kernel and importlib.util.find_spec("fla") is not None
    with plain_forms() if is_plain else contextlib.nullcontext():
        return _compare(name, name, {}, device, [torch.float32, _half_type(device, torch.bfloat16)])


def check_kernel(name: str, mixer: str, options: Mapping[str, Any], library: str) -> Finding:
    """Fail also if the plain form has run in a kernel's place."""
    importlib.import_module(library)
    device = open_device(Settings())
    kernels.forget_kernels()
    half = _half_type(device, torch.float16)  # Triton's interpreter has no bfloat16
    finding = _compare(name, mixer, options, device, [torch.float32, half])
    have_run = set(kernels.kernels_in_use().values()) == {kernels.PASSED}
    remark = "; ".join(filter(None, [finding.remark, kernels.describe_kernels() or "no kernel ran"]))
    return Finding(name, finding.status if have_run else "FAILED", finding.figures, remark)


def _half_type(device: torch.device, on_a_cpu: torch.dtype) -> torch.dtype:
    if device.type != "cuda":
        return on_a_cpu
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _compare(
    name: str, mixer: str, options: Mapping[str, Any], device: torch.device, dtypes: list[torch.dtype]
) -> Finding:
    """Return the widest gap in each type, over the sites that the mixer fits."""
    gaps: dict[torch.dtype, list[float]] = {dtype: [] for dtype in dtypes}
    faults: list[str] = []
    figures: dict[str, str] = {}
    for site in SITES:
        try:
            built = _build(mixer, options, site, device)
        except Unsupported:
            continue
        for dtype in dtypes:
            gap, fault = _measure_gap(built, site, device, dtype, seed=0)
            if fault:  # rounding can put a value on the other side of a ReLU's kink, but hardly in two inputs
                gap, fault = _measure_gap(built, site, device, dtype, seed=1)
            gaps[dtype].append(gap)
            faults += [fault] if fault else []
        if not figures and device.type == "cuda":
            call, waits = _Call(built, site, device, dtypes[-1], seed=0), HostWaits(device)
            waits.start()
            call.results()
            figures = waits.stop()
    widest = {_type_name(dtype): f"{float(torch.tensor(found).max()):.0e}" for dtype, found in gaps.items()}
    return Finding(name, "FAILED" if faults else "ok", widest | figures, "; ".join(faults))


def _measure_gap(mixer: Mixer, site: str, device: torch.device, dtype: torch.dtype, seed: int) -> tuple[float, str]:
    """Return the gap on one random input, and a sentence about it if it is too wide."""
    with plain_forms():
        exact = _Call(mixer, site, CPU, torch.float64, seed).results()
    gap = _gap(_Call(mixer, site, device, dtype, seed).results(), exact)
    if gap <= TOLERANCES[dtype]:
        return gap, ""
    with plain_forms():
        usual_gap = _gap(_Call(mixer, site, CPU, dtype, seed).results(), exact)
    if gap <= TIMES_THE_CPUS_GAP * usual_gap:
        return gap, ""
    return gap, f"{site} in {_type_name(dtype)} the gap is {gap:.1e}, and the plain form's on the CPU {usual_gap:.1e}"


def _build(name: str, options: Mapping[str, Any], site: str, device: torch.device) -> Mixer:
    """Build the mixer with noise on its weights, since one that starts silent would agree with anything."""
    torch.manual_seed(0)
    dim = GPU_DIM if device.type == "cuda" else CPU_DIM
    mixer = create_mixer(name, dim, heads=2, max_len=TOKENS, adapt=True, **SITES[site], **options)
    initialise_for_training(mixer)
    with torch.no_grad():
        for weight in mixer.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
    return mixer


class _Call:
    """A copy of a mixer on a device, with the site's random inputs. A type of 16 bits stands for autocast."""

    def __init__(self, mixer: Mixer, site: str, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.site, self.device, self.dtype = site, device, dtype
        stored = torch.float64 if dtype == torch.float64 else torch.float32
        self.mixer = copy.deepcopy(mixer).to(device, stored).train(site != "decoding")
        drawn = torch.randn(3, 2, TOKENS, mixer.site.dim, generator=torch.Generator().manual_seed(seed))
        self.x, context, self.grad_y = drawn.to(device, stored)
        keep = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS // 2]])).to(device)
        self.layout = {
            "on a grid": Layout(grid=GRID),
            "causal with padding": Layout(keep=keep),
            "decoding": Layout(),
            "in blocks": Layout(block=GRID[1]),
            "across": Layout(context=context, context_keep=keep),
        }[site]

    def results(self) -> list[list[Tensor]]:
        """Return the output, the input's gradient, and the weights' gradients. Decoding has only its output."""
        autocast = (
            torch.autocast(self.device.type, self.dtype) if self.dtype.itemsize == 2 else contextlib.nullcontext()
        )
        if self.site == "decoding":
            outputs, state = [], None
            with torch.no_grad(), autocast:
                for part in self.x.split([TOKENS - 2, 1, 1], dim=1):
                    y, state = self.mixer.step(part, state, self.layout)
                    outputs.append(y)
            return [outputs]

        x = self.x.clone().requires_grad_()
        with autocast:
            y = self.mixer(x, self.layout)
        if self.layout.keep is not None:  # a mixer may give anything at padding
            y = y.where(self.layout.keep[..., None], 0)
        weights = [weight for weight in self.mixer.parameters() if weight.requires_grad]
        if not y.requires_grad:
            return [[y]]
        grad_x, *grad_weights = torch.autograd.grad(y, [x, *weights], self.grad_y.to(y.dtype), materialize_grads=True)
        return [[y], [grad_x], grad_weights]


def _gap(found: list[list[Tensor]], exact: list[list[Tensor]]) -> float:
    """Return the greatest error of any group of results, relative to the group's norm. It is NaN if any error is."""
    gaps = []
    for ours, true in zip(found, exact, strict=True):
        if true:
            a, b = (torch.cat([part.detach().cpu().double().flatten() for part in parts]) for parts in (ours, true))
            gaps.append((a - b).norm() / b.norm().clamp(min=1e-30))
    return float(torch.stack(gaps).max())


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
