"""Time several mixers side by side. This runs in the process that one mode and one length have to themselves."""

import contextlib
import math
import resource
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mixmatrix.bench.passes import Case, Pass, Workload
from mixmatrix.bench.results import Point
from mixmatrix.devices import DeviceSettings, clock, describe_hardware, open_device, using_threads
from mixmatrix.errors import Unsupported, UsageError
from mixmatrix.matrix.events import Emit, Event, Outcome
from mixmatrix.matrix.processes import outcome_of_error
from mixmatrix.mixers.fast.kernels import describe_kernels, forget_kernels

MIN_TIMING_SECONDS = 0.02  # one timing repeats a pass until it lasts this long
WARM_UP_SECONDS = 0.2
MAX_WARM_UP_PASSES = 20
_OUT_OF_MEMORY_MESSAGES = ("can't allocate memory", "out of memory", "bad_alloc")
# Without cuDNN's, which some GPUs would put first, attention is FlashAttention wherever that takes the inputs.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ATTENTION_KERNELS = {
    "aten::_scaled_dot_product_flash_attention": "FlashAttention",
    "aten::_scaled_dot_product_efficient_attention": "the memory-efficient attention kernel, not FlashAttention",
    "aten::_scaled_dot_product_cudnn_attention": "cuDNN's attention kernel",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "PyTorch's fused attention for CPUs",
    "aten::_scaled_dot_product_attention_math": "unfused attention, with its N x N matrix",
}


@dataclass(frozen=True)
class Conditions:
    """What all measurements of a benchmark share."""

    train: DeviceSettings
    repeats: int = 5
    memory: float | None = None  # gigabytes; by default what is free
    patience: float = 30  # seconds; a mixer that takes longer for a pass is not tried at greater lengths


@dataclass(frozen=True)
class CaseRunning(Event):
    """Names the case that is about to run, so that a crash of the process can be blamed on it."""

    label: str


@dataclass(frozen=True)
class CaseMeasured(Event):
    point: Point


def time_cases(cases: Sequence[Case], mode: str, conditions: Conditions, emit: Emit) -> Outcome:
    """Measure the cases, and emit a point for each."""
    train = conditions.train
    device = open_device(train)
    points = {case.label: Point(label=case.label, mode=mode, tokens=case.tokens) for case in cases}
    ready: dict[str, tuple[Workload, int]] = {}  # each working case, with the passes that one of its timings takes

    @contextlib.contextmanager
    def running(label: str) -> Iterator[None]:
        """An error in this context becomes the case's result, and the case runs no more."""
        emit(CaseRunning(label))
        try:
            yield
        except (UsageError, torch.AcceleratorError):  # after a fault on a GPU, no case could run in this process
            raise
        except Exception as error:
            ready.pop(label, None)
            points[label] = _with_error(points[label], error)

    hardware = describe_hardware(train, train.threads or 1)
    with using_threads(train.threads or 1), sdpa_kernel(ATTENTION_BACKENDS):
        _limit_memory(device, conditions.memory)

        # Build each case, warm it up, and measure its memory.
        for case in cases:
            with running(case.label):
                forget_kernels()
                workload = case.workload(mode, train)
                ready[case.label] = workload, _warm_up(workload, device, train.compile)
                memory, kernels = (None, []) if workload.is_exported else observe(workload.prepare(), device)
                if memory is not None:
                    memory += workload.state_bytes
                marks = (
                    *workload.marks,
                    *(f"runs {kernel}" for kernel in kernels),
                    *filter(None, [describe_kernels()]),
                )
                point = points[case.label]
                points[case.label] = replace(point, tokens=workload.tokens, marks=marks, memory=memory)

        # The cases take turns, in alternating order, so that a busy moment of the machine falls on all of them.
        for repeat in range(conditions.repeats):
            labels = list(reversed(ready)) if repeat % 2 else list(ready)
            for label in labels:
                with running(label):
                    workload, passes = ready[label]
                    milliseconds = _milliseconds_per_pass(workload, passes, device)
                    points[label] = replace(points[label], times=(*points[label].times, milliseconds))

    for point in points.values():
        emit(CaseMeasured(point))
    return Outcome("finished", hardware=hardware)


class Observed(NamedTuple):
    memory: int | None  # the most bytes of tensors that the pass holds at a time, beyond its inputs and weights
    kernels: list[str]  # those of PyTorch's attention that it runs


def observe(run: Pass, device: torch.device) -> Observed:
    """Run one pass under the profiler."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with torch.autograd.profiler.profile(profile_memory=device.type == "cpu", use_kineto=True) as profile:
        run()
        clock(device)
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    names = {event.name() for event in events}
    kernels = [kernel for name, kernel in _ATTENTION_KERNELS.items() if name in names]
    if device.type != "cpu":
        return Observed(torch.cuda.max_memory_allocated() - before if device.type == "cuda" else None, kernels)

    # The CPU has no counter of its peak, so the allocations and frees are added up in order.
    allocated = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            allocated += event.nbytes()
            peak = max(peak, allocated)
    return Observed(peak, kernels)


def _warm_up(workload: Workload, device: torch.device, is_compiled: bool) -> int:
    """Run a few passes, and return the number of passes that one timing needs."""
    if is_compiled:  # torch compiles once for the first shapes, and once more for a cache that grows
        _milliseconds_per_pass(workload, 3, device)
    seconds: list[float] = []
    while sum(seconds) < WARM_UP_SECONDS and len(seconds) < MAX_WARM_UP_PASSES:
        seconds.append(_milliseconds_per_pass(workload, 1, device) / 1000)
    return min(math.ceil(MIN_TIMING_SECONDS / min(seconds)), workload.max_passes)


def _milliseconds_per_pass(workload: Workload, passes: int, device: torch.device) -> float:
    run = workload.prepare()
    started = clock(device)
    for _ in range(passes):
        run()
    return 1000 * (clock(device) - started) / passes


def _limit_memory(device: torch.device, gigabytes: float | None) -> None:
    """Make an allocation that is too large raise here, before the system swaps or kills some other program."""
    if device.type == "cuda" and gigabytes:
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(gigabytes * 2**30 / total, 1.0))
    elif device.type == "cpu" and sys.platform == "linux":
        allowed = int(gigabytes * 2**30) if gigabytes else _bytes_in("/proc/meminfo", "MemAvailable")
        limit = _bytes_in("/proc/self/status", "VmData") + allowed
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))


def _bytes_in(file: str, field: str) -> int:
    """Read a size from one of Linux's files of status."""
    return 1024 * int(Path(file).read_text().partition(f"{field}:")[2].split()[0])


def _with_error(point: Point, error: Exception) -> Point:
    """Return the point without its measurements, and with the status that the error stands for."""
    point = replace(point, times=(), memory=None)
    if isinstance(error, Unsupported):
        return replace(point, status="unsupported", reason=str(error))
    says_out_of_memory = any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or says_out_of_memory:
        return replace(point, status="out of memory")
    traceback.print_exc()
    return replace(point, status="failed", reason=outcome_of_error(error).reason)
