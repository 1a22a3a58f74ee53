"""The shift convolution layer of ShiftNet (Wu et al., 2018)."""

from typing import Literal

import torch
from torch import Tensor, nn

from .. import functional
from .._arguments import Ints, ints, optional_ints
from ._check import at_least

_CHANCES = {
    3: [0.3, 0.4, 0.3],
    5: [0.1, 0.25, 0.3, 0.25, 0.1],
    7: [0.075, 0.1, 0.175, 0.3, 0.175, 0.1, 0.075],
    9: [0.05, 0.075, 0.1, 0.175, 0.2, 0.175, 0.1, 0.075, 0.05],
}


def _start_shifts(channels: int, kernel: int, how: str) -> Tensor:
    if how == "grid":
        channel = torch.arange(channels)
        shifts = torch.stack([channel // kernel, channel], 1) % kernel - kernel // 2
        shifts[channels - channels % kernel**2 :] = 0
        return shifts
    if how != "random":
        raise ValueError(f"shifts: expected 'grid' or 'random', got {how!r}")
    if kernel not in _CHANCES:
        raise ValueError(f"kernel_size: expected 3, 5, 7 or 9 for random shifts, got {kernel}")
    chances = torch.tensor(_CHANCES[kernel], dtype=torch.float64)
    return chances.multinomial(2 * channels, replacement=True).view(channels, 2) - kernel // 2


class ShiftConv2d(nn.Module):
    """`functional.shift_conv2d` with its variables. `shifts` reach `kernel_size // 2` each way, and are not trained.

    With "grid" the channels take the kernel's places in turn; "random" draws small shifts more often.
    """

    shifts: Tensor
    keep_border: list[int] | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: Ints = 1,
        *,
        bias: bool = False,
        shifts: Literal["grid", "random"] = "grid",
        keep_border: Ints | None = None,
    ) -> None:
        super().__init__()
        self.stride, self.keep_border = ints(stride), optional_ints(keep_border)
        at_least(
            1, in_channels=in_channels, out_channels=out_channels, kernel_size=kernel_size, stride=min(self.stride)
        )
        self.register_buffer("shifts", _start_shifts(in_channels, kernel_size, shifts))
        bound = in_channels**-0.5
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.shift_conv2d(x, self.weight, self.bias, self.shifts, self.stride, self.keep_border)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}, stride={tuple(self.stride)}"
