"""The spatial IRNN layer, with the variable names of SPANet's checkpoints."""

import torch
from torch import Tensor, nn

from .. import functional
from ._check import at_least


class _Direction(nn.Module):
    def __init__(self, channels: int, alpha: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1, 1), float(alpha)))
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-1, 1))


class SpatialIrnn(nn.Module):
    """`functional.irnn` with its variables: `[N,C,H,W]` to `[N,4C,H,W]`. Every weight starts at `alpha`."""

    def __init__(self, channels: int, *, alpha: float = 1.0) -> None:
        super().__init__()
        at_least(1, channels=channels)
        self.up_weight, self.right_weight, self.down_weight, self.left_weight = (
            _Direction(channels, alpha) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        up, right, down, left = self.up_weight, self.right_weight, self.down_weight, self.left_weight
        weight = torch.stack([up.weight, right.weight, down.weight, left.weight]).flatten(1)
        bias = torch.stack([up.bias, right.bias, down.bias, left.bias])
        # Autocast's convolutions give a half input.
        if weight.dtype == torch.float32 and x.dtype in [torch.float16, torch.bfloat16]:
            weight, bias = weight.type_as(x), bias.type_as(x)
        return functional.irnn(x, weight, bias)
