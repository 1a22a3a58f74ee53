"""The module that RepLKNet and its descendants import from the folder in `LARGE_KERNEL_CONV_IMPL`."""

from torch import Tensor, nn

from tch_ops.functional import depthwise_conv2d

__all__ = ["DepthWiseConv2dImplicitGEMM"]


class DepthWiseConv2dImplicitGEMM(nn.Conv2d):
    """A depthwise convolution that keeps the size."""

    def __init__(self, channels: int, kernel: int | tuple[int, int], bias: bool = False) -> None:
        height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
        # Numbers where they exist, since models compute with this attribute when they merge their branches.
        padding = (height // 2, width // 2) if height % 2 and width % 2 else "same"
        super().__init__(channels, channels, (height, width), padding=padding, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return depthwise_conv2d(x, self.weight, self.bias, padding="same")
