import torch
from torch import Tensor, nn

from mixmatrix import register_mixer


@register_mixer("NAME")
class ClassName(nn.Module):
    """Each token gates the mean of the tokens that it may read."""

    # The task passes `dim` and `causal`. Other typed arguments are options: --set NAME.expand=4
    def __init__(self, dim: int, causal: bool = False, expand: int = 2) -> None:
        super().__init__()
        self.causal = causal
        self.value = nn.Linear(dim, expand * dim)
        self.gate = nn.Linear(dim, expand * dim)
        self.out = nn.Linear(expand * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        """[batch, tokens, dim] -> the same shape. The model around it has the norms and the residual."""
        v = nn.functional.gelu(self.value(x)).float()
        if self.causal:  # no token may read a later one, which is tested before training
            mean = v.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
        else:
            mean = v.mean(1, keepdim=True)
        return self.out((self.gate(x).sigmoid() * mean).to(x.dtype))
