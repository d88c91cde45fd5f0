"""Time `pom` and `padre` against attention, with the timing of `mixmatrix bench`."""

import importlib.util
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mixmatrix.bench.passes import MODES, Shape, Workload, layer_workload
from mixmatrix.bench.processes import Benchmark, CaseGroup
from mixmatrix.bench.results import Point, Results
from mixmatrix.bench.timing import Conditions
from mixmatrix.devices import DeviceSettings
from mixmatrix.errors import UsageError
from mixmatrix.gpu.checks import Finding, Settings, Status
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.site import Site
from mixmatrix.registry.builtin import BASELINE
from mixmatrix.registry.catalog import MIXERS
from mixmatrix.registry.factory import build_mixer

AIM_TOKENS, AIM = 32768, 20  # pom's speed-up over FlashAttention in the forward pass
TIMED_MODES = ("forward", "backward", "causal")
GPU_SHAPE = Shape(batch=8)  # with one sample, a GPU would finish pom's kernels faster than Python can start them


class BuiltIn(NamedTuple):
    """A case of the benchmark."""

    label: str
    name: str
    options: Mapping[str, Any]
    tokens: int
    shape: Shape

    def workload(self, mode: str, train: DeviceSettings) -> Workload:
        def build(site: Site) -> Mixer:
            return build_mixer(MIXERS.get(self.name), self.options, site, adapt=True, uses=())

        return layer_workload(build, mode, self.tokens, self.shape, train)


def time_mixers(on_gpu: bool, deadline: float, scratch: Path) -> Iterator[Finding]:
    """Yield a finding for each mixer in each mode at each length, the longest first."""
    shape, lengths = (GPU_SHAPE, (AIM_TOKENS, 4096)) if on_gpu else (Shape(dim=64, heads=1), (256,))
    mixers: list[tuple[str, str, Mapping[str, Any]]] = [(name, name, {}) for name in (BASELINE, "pom", "padre")]
    if importlib.util.find_spec("triton"):
        mixers.insert(2, ("pom[triton=true]", "pom", {"triton": True}))
    benchmark = Benchmark(Conditions(Settings()), scratch, deadline)
    for tokens in lengths:
        for mode in TIMED_MODES:
            name = f"{MODES[mode]}, {shape.batch} x {tokens:,} x {shape.dim}"
            if time.monotonic() > deadline:
                yield Finding(name, "not run", remark="the time was up; give it more with --minutes")
                continue
            try:
                results = benchmark.run(
                    [CaseGroup([BuiltIn(*mixer, tokens, shape) for mixer in mixers])], [mode], BASELINE, ""
                )
            except UsageError as error:
                yield Finding(name, "FAILED", remark=str(error))
                continue
            for point in results.points:
                yield _finding(f"{name}: {point.label}", point, results)


def _finding(name: str, point: Point, results: Results) -> Finding:
    if not point.times:
        status: Status = "not run" if point.status == "unsupported" else "FAILED"
        return Finding(name, status, remark=point.reason or point.status)
    speedup = results.speedup(point)
    figures = {"ms": f"{point.quartiles[1]:.3g}", "speed-up": f"{speedup:.3g}x" if speedup else ""}
    figures["peak MB"] = f"{point.memory_mb or 0:,.1f}"
    remarks = list(point.marks)
    if speedup and point.label.startswith("pom") and (point.mode, point.tokens) == ("forward", AIM_TOKENS):
        remarks.append(f"{'meets' if speedup >= AIM else 'misses'} the aim of {AIM}x")
    return Finding(name, "ok", figures, "; ".join(remarks))
