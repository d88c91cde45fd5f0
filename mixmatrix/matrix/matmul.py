"""The faster of this processor's two float32 matrix products, for every layer of every model alike.

On some processors PyTorch's BLAS reaches a third of the speed of oneDNN, which PyTorch also ships. The two round
differently, so the choice is measured once for a kind of processor and then kept.
"""

import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mixmatrix.errors import UsageError, unknown
from mixmatrix.tasks.reading.cache import cached

ROUTES = ("blas", "onednn")
CLEAR_GAIN = 1.5
FEWEST_MACS = 2**22  # below this, preparing oneDNN's kernel costs more than it saves


def matmul_route() -> str:
    if not torch.backends.mkldnn.is_available():
        return "blas"
    if asked := os.environ.get("MIXMATRIX_MATMUL"):
        if asked not in ROUTES:
            raise UsageError(f"MIXMATRIX_MATMUL names an {unknown('route', asked, ROUTES)}")
        return asked
    features = {name: value for name, value in torch.cpu.get_capabilities().items() if not name.startswith("num_")}
    key = sorted(features.items()), torch.__version__, os.environ.get("MKL_CBWR")
    return (cached("matmul", key, lambda folder: (folder / "route").write_text(_faster())) / "route").read_text()


@contextmanager
def using_route(route: str) -> Iterator[None]:
    """It stands below autograd, so backward passes take it too."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name in ("mm", "addmm") if route == "onednn" else ():
            blas = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_product, blas), "CPU", with_keyset=True)
        yield


def through_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


def _product(blas: Any, keys: Any, *tensors: Tensor, **scales: float) -> Tensor:
    *bias, a, b = tensors
    plain = a.ndim == b.ndim == 2 and all(tensor.dtype == torch.float32 for tensor in tensors) and not scales
    fits = plain and a.shape[1] == len(b) and all(row.shape == b.shape[1:] for row in bias)
    if not fits or len(a) * b.numel() < FEWEST_MACS:
        return blas.call_boxed(keys, *tensors, **scales)
    return through_onednn(a, b if b.T.is_contiguous() else b.contiguous(), *(row.contiguous() for row in bias))


def _faster() -> str:
    a, b, threads = torch.ones(1024, 192), torch.ones(384, 192).T, torch.get_num_threads()
    torch.set_num_threads(1)
    blas, onednn = map(min, zip(*[(_seconds(torch.mm, a, b), _seconds(through_onednn, a, b)) for _ in range(10)]))  # noqa: B905
    torch.set_num_threads(threads)
    return "onednn" if blas > CLEAR_GAIN * onednn else "blas"


def _seconds(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> float:
    started = time.thread_time()
    product(a, b)
    return time.thread_time() - started
