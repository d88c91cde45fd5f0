"""The authors' kernels for the matrix memories, from flash-linear-attention (fla), if that is installed."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixmatrix.mixers.fast import kernels
from mixmatrix.mixers.ops.precision import full_precision

Recurrence = Callable[..., tuple[Tensor, Tensor]]  # takes q, k, v, perhaps beta, g and S, and returns O and the last S


class FlaKernel(NamedTuple):
    function: str  # in `fla.ops`
    is_delta_rule: bool  # then it takes beta, and divides the queries by sqrt(d_k)

    def stands_in_for(self, plain: Recurrence) -> Recurrence:
        """Decorate a recurrence, so that this kernel runs in its place on CUDA. Autocast is off in the plain form."""
        name = f"fla's {self.function}"

        @functools.wraps(plain)
        def recurrence(*arguments: Tensor) -> tuple[Tensor, Tensor]:
            q, _, v, *_, g, S = arguments
            # One token is a few small products, which a kernel would pad to a whole chunk.
            if kernels.kernel_may_serve(q) and kernels.runs_triton(q) and q.shape[2] > 1 and _is_installed():
                dtype = _product_type(q)
                variant = q.device, q.shape[1], q.shape[3], v.shape[1], v.shape[3], S is None
                if kernels.is_trusted(name, dtype, variant, lambda: self.trial(plain, dtype, q, v, g, S is not None)):
                    outputs = self.run(dtype, *arguments)
                    kernels.refuse_second_gradients(name, *outputs)
                    return outputs
            with full_precision(q):
                return plain(*arguments)

        return recurrence

    def run(self, dtype: torch.dtype, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """Call the kernel with q, k and v in `dtype`. The gates and the memory stay in float32."""
        *by_token, S = arguments
        heads = by_token[2].shape[1]
        q, k, v, *gates = (
            part.expand(-1, heads, *part.shape[2:]).transpose(1, 2) for part in by_token
        )  # [B, N, H, ..]
        named_gates = dict(zip(("beta", "g") if self.is_delta_rule else ("g",), gates, strict=True))
        scale = q.shape[-1] ** -0.5 if self.is_delta_rule else 1.0
        kernel = _load(self.function)
        with full_precision(q):
            o, S = kernel(
                q.to(dtype),
                k.to(dtype),
                v.to(dtype),
                **named_gates,
                scale=scale,
                initial_state=S,
                output_final_state=True,
            )
        return o.transpose(1, 2).to(v.dtype), S

    def trial(
        self, plain: Recurrence, dtype: torch.dtype, q: Tensor, v: Tensor, g: Tensor, has_state: bool
    ) -> kernels.Trial:
        """Draw inputs with the heads and widths of these, and with decays so slow that a memory outlasts a chunk."""
        generator = torch.Generator(q.device).manual_seed(0)

        def draw(like: Tensor, rows: int = kernels.TOKENS) -> Tensor:
            shape = kernels.SAMPLES, like.shape[1], rows, *like.shape[3:]
            return torch.randn(shape, generator=generator, dtype=torch.float32, device=q.device)

        beta = [2 * draw(v[..., 0]).sigmoid()] if self.is_delta_rule else []
        S = [draw(v, rows=q.shape[3])] if has_state else []
        no_state = [] if has_state else [None]
        return kernels.Trial(
            kernel=lambda *inputs: self.run(dtype, *inputs, *no_state),  # type: ignore[arg-type]
            plain=lambda *inputs: plain(*inputs, *no_state),
            inputs=[draw(q), F.normalize(draw(q), dim=-1), draw(v), *beta, -draw(g).abs() / 32, *S],
        )


GATED_DELTA_RULE = FlaKernel("chunk_gated_delta_rule", is_delta_rule=True)
KDA = FlaKernel("chunk_kda", is_delta_rule=True)
SIMPLE_GLA = FlaKernel("chunk_simple_gla", is_delta_rule=False)
GLA = FlaKernel("chunk_gla", is_delta_rule=False)


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


@functools.cache
def _load(function: str) -> Recurrence:
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or Triton would round float32 to ten bits in its products
    return getattr(importlib.import_module("fla.ops"), function)


def _product_type(q: Tensor) -> torch.dtype:
    """Return bfloat16 under its autocast, as the authors train. The mLSTM's input gate would overflow float16."""
    device = q.device.type
    is_bfloat16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    return torch.bfloat16 if is_bfloat16 else torch.float32
