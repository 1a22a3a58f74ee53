"""Mixed-scale dense layers (Pelt and Sethian, 2018), with the variable names of msd_pytorch's checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import functional
from ._check import at_least

DILATIONS = tuple(range(1, 11))


class MsdBlock(nn.Module):
    """`functional.msd_block` with its variables: `in_channels` become `in_channels + depth * width`.

    The layers cycle through `dilations`, which checkpoints do not store. `dimensions` is 2 for images or 3 for volumes.
    """

    def __init__(
        self,
        in_channels: int,
        *,
        depth: int = 100,
        width: int = 1,
        dilations: Sequence[int] = DILATIONS,
        dimensions: int = 2,
        _fan_out: int | None = None,
    ) -> None:
        super().__init__()
        at_least(1, in_channels=in_channels, depth=depth, width=width, dilations=min(dilations, default=0))
        if dimensions not in (2, 3):
            raise ValueError(f"dimensions: expected 2 or 3, got {dimensions}")
        self.dilations = [int(dilations[layer % len(dilations)]) for layer in range(depth)]
        self.bias = nn.Parameter(torch.zeros(depth * width))
        deviation = (2 / (3**dimensions * (in_channels + width * (depth - 1)) + (_fan_out or width))) ** 0.5
        for layer in range(depth):
            weight = torch.randn(width, in_channels + layer * width, *[3] * dimensions) * deviation
            self.register_parameter(f"weight{layer}", nn.Parameter(weight))

    def _weights(self) -> list[Tensor]:
        return [getattr(self, f"weight{layer}") for layer in range(len(self.dilations))]

    def __prepare_scriptable__(self) -> "MsdBlock":
        # TorchScript cannot compute a name. The list shares the parameters' tensors, in a saved model too.
        self._scripted_weights = self._weights()
        return self

    def forward(self, x: Tensor) -> Tensor:
        weights = self._scripted_weights if torch.jit.is_scripting() else self._weights()
        return functional.msd_block(x, weights, self.bias, self.dilations)

    def extra_repr(self) -> str:
        return f"depth={len(self.dilations)}, width={len(self.bias) // len(self.dilations)}"


class _Mix(nn.Module):
    """A 1x1 convolution of images or volumes, which starts at zero."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_channels, in_channels, 1))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 5:
            return torch.conv3d(x, self.weight[:, :, :, None, None], self.bias)
        return torch.conv2d(x, self.weight[:, :, :, None], self.bias)


class MsdNetwork(nn.Module):
    """An `MsdBlock`, and a 1x1 convolution of all its channels."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        depth: int = 100,
        width: int = 1,
        dilations: Sequence[int] = DILATIONS,
        dimensions: int = 2,
    ) -> None:
        super().__init__()
        at_least(1, out_channels=out_channels)
        self.msd_block = MsdBlock(
            in_channels, depth=depth, width=width, dilations=dilations, dimensions=dimensions, _fan_out=out_channels
        )
        self.final_layer = nn.Sequential()
        self.final_layer.add_module("linear", _Mix(in_channels + depth * width, out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.final_layer(self.msd_block(x))
        return y
