"""A layer's forward pass as ONNX Runtime runs it on a CPU, for `bench --onnx`."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from mixmatrix.bench.passes import Pass
from mixmatrix.mixers.base import Mixer
from mixmatrix.mixers.layout import Layout
from mixmatrix.trained.onnx_files import open_session, verified_error, write_graph


class _WithLayout(nn.Module):
    def __init__(self, mixer: Mixer, layout: Layout) -> None:
        super().__init__()
        self.mixer, self.layout = mixer, layout

    def forward(self, x: Tensor) -> Tensor:
        return self.mixer(x, self.layout).clone()  # a graph's output cannot be its input, as `identity`'s would be


@torch.no_grad()
def onnx_pass(mixer: Mixer, x: Tensor, layout: Layout) -> Pass:
    """Export the layer for these shapes, and compare it with PyTorch. Raise `Unsupported` if either step fails."""
    model = _WithLayout(mixer, layout).eval()
    with tempfile.TemporaryDirectory(prefix="mixmatrix-") as folder:
        file = Path(folder, "layer.onnx")
        write_graph(model, (x,), {"x": {}}, ["y"], file, {})
        session = open_session(file)
    verified_error(session, model, (x,))
    inputs = {"x": x.numpy()}
    return lambda: session.run(None, inputs)
