"""Sharpness-aware minimisation (Foret et al., arXiv 2010.01412), within Lightning's automatic optimisation."""

from collections.abc import Callable

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

Outputs = dict[str, Tensor]  # of a training step: "loss", and what is logged


class SharpnessAware:
    """Takes the gradient at the weights moved by `radius` * g / |g|, where g is the gradient at the weights.

    Call `step` from `training_step` and `restore` from `on_after_backward`. Each micro-batch finds its own direction,
    as each device does in the paper.
    """

    def __init__(self, radius: float) -> None:
        self.radius = radius
        self.saved: list[tuple[Tensor, Tensor]] = []

    def step(self, model: LightningModule, forward: Callable[[], Outputs]) -> Outputs:
        """The loss at the moved weights, with everything else as it was before the move."""
        if not self.radius:
            return forward()
        device = model.device
        # Both passes draw the same numbers, so what the second draws cannot depend on what a mixer drew in the first.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            outputs = forward()
        with torch.autocast(device.type, enabled=False):
            self._climb(model, outputs["loss"])
        torch.clear_autocast_cache()  # which holds half-precision copies of the weights before the move
        return outputs | {"loss": forward()["loss"]}

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self.saved:
            tensor.copy_(value)
        self.saved = []

    def _climb(self, model: LightningModule, loss: Tensor) -> None:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        scaler = getattr(model.trainer.precision_plugin, "scaler", None)  # float16 gradients underflow without it
        gradients = torch.autograd.grad(scaler.scale(loss) if scaler else loss, weights, materialize_grads=True)
        with torch.no_grad():
            # Buffers too, so that BatchNorm counts each batch once, and at the true weights.
            self.saved = [(tensor, tensor.clone()) for tensor in (*weights, *model.buffers())]
            norm = torch.nn.utils.get_total_norm(gradients)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.add_((gradient * (self.radius / norm)).nan_to_num(0, 0, 0))  # no move if g is 0 or overflowed
