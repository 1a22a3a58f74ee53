"""Every operator as a function, which can be scripted and compiled.

A size is one number or one for each axis. A convolution's padding may also be "valid" or "same".
An activation is "none", "relu", "relu6", "silu", "gelu" or "hardswish".
"""

# Calls of `torch.ops` are untyped.
# mypy: warn-return-any=False

import torch
from torch import Tensor

from ._arguments import IntList, Ints, TensorList, ints, optional_ints, padded


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, by the weight's rank, followed by `+ residual` and the activation."""
    strides, dilations = ints(stride, 1), ints(dilation, 1)
    x, sides = padded(x, list(weight.shape[2:]), strides, padding, dilations)
    return torch.ops.tch_ops.conv(x, weight, bias, strides, sides, dilations, groups, residual, activation)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """PyTorch's `conv_transpose1d`, `2d` or `3d`, by the weight's rank. Here `dilation` comes before `groups`."""
    return torch.ops.tch_ops.conv_transpose(
        x, weight, bias, ints(stride, 1), ints(padding, 1), ints(output_padding, 1), ints(dilation, 1), groups
    )


def conv_batch_norm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    activation: str = "none",
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm_act` of a `conv`, by the batch's statistics. `scale` and `offset` are the norm's weight and bias."""
    strides, dilations = ints(stride, 1), ints(dilation, 1)
    x, sides = padded(x, list(weight.shape[2:]), strides, padding, dilations)
    return torch.ops.tch_ops.conv_batch_norm(
        x, weight, scale, offset, strides, sides, dilations, groups, eps, residual, activation
    )


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    relu: bool = False,
) -> Tensor:
    """PyTorch's `conv2d`, with an optional ReLU in the same kernel."""
    x, sides = padded(x, list(weight.shape[-2:]), ints(stride), padding, ints(dilation))
    return torch.ops.tch_ops.conv2d(x, weight, bias, ints(stride), sides, ints(dilation), groups, relu)


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
) -> Tensor:
    """A convolution of each channel by itself, with a weight of `[C * multiplier, 1, kh, kw]`."""
    x, sides = padded(x, list(weight.shape[-2:]), ints(stride), padding, ints(dilation))
    return torch.ops.tch_ops.depthwise_conv2d(x, weight, bias, ints(stride), sides, ints(dilation))


def msd_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dilation: int = 1,
    relu: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """A dilated 3x3 or 3x3x3 convolution that keeps the size, with the edge sample repeated beyond the boundary.

    `out` may be other channels of the buffer of `x`, and gets no gradient.
    """
    if out is None:
        return torch.ops.tch_ops.msd_conv(x, weight, bias, dilation, relu)
    torch.ops.tch_ops.msd_conv(x, weight, bias, dilation, relu, out=out)
    return out


def msd_block(x: Tensor, weights: TensorList, bias: Tensor, dilations: IntList) -> Tensor:
    """`x` followed by the output of each `msd_conv`, which reads all earlier channels. `bias` holds all biases."""
    return torch.ops.tch_ops.msd_block(x, weights, bias, dilations)


def irnn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`h[t] = relu(w * h[t-1] + b + x[t])` up, right, down and left: `[N,C,H,W]` to `[N,4C,H,W]`.

    The weight and the bias are `[4,C]`.
    """
    return torch.ops.tch_ops.irnn(x, weight, bias)


def shift(x: Tensor, shifts: Tensor, keep_border: Ints | None = None) -> Tensor:
    """`y[n,c,i,j] = x[n, c, i + shifts[c,0], j + shifts[c,1]]`, or zero. Pixels within `keep_border` of edges stay."""
    return torch.ops.tch_ops.shift(x, shifts, optional_ints(keep_border))


def shift_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, shifts: Tensor, stride: Ints = 1, keep_border: Ints | None = None
) -> Tensor:
    """A 1x1 convolution of `shift(x, shifts, keep_border)`, with a weight of `[out,in]`."""
    return torch.ops.tch_ops.shift_conv2d(x, weight, bias, shifts, ints(stride), optional_ints(keep_border))


def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    channel_dim: int = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises by the batch, adds `residual` and takes a ReLU. Also returns the mean and the biased variance."""
    return torch.ops.tch_ops.batch_norm(x, weight, bias, eps, channel_dim, residual, relu)


def batch_norm_eval(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float = 1e-5,
    channel_dim: int = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`batch_norm` by the given statistics."""
    return torch.ops.tch_ops.batch_norm_eval(x, weight, bias, mean, var, eps, channel_dim, residual, relu)


def batch_norm_relu6(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, channel_dim: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` followed by `min(relu(y), 6)`."""
    return torch.ops.tch_ops.batch_norm_relu6(x, weight, bias, eps, channel_dim)


def batch_norm_eval_relu6(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float = 1e-5,
    channel_dim: int = 1,
) -> Tensor:
    """`batch_norm_eval` followed by `min(relu(y), 6)`."""
    return torch.ops.tch_ops.batch_norm_eval_relu6(x, weight, bias, mean, var, eps, channel_dim)


def batch_norm_act(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    eps: float = 1e-5,
    channel_dim: int = 1,
    residual: Tensor | None = None,
    activation: str = "none",
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` with any activation, by `mean` and `var` if they are given. Also returns the statistics it used."""
    return torch.ops.tch_ops.batch_norm_act(x, weight, bias, mean, var, eps, channel_dim, residual, activation)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, dim: int = -1
) -> Tensor:
    """Normalises along one axis. With `dim=1` it is ConvNeXt's norm over an image's channels."""
    return torch.ops.tch_ops.layer_norm(x, weight, bias, eps, dim)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "none",
) -> Tensor:
    """PyTorch's `group_norm`, followed by the activation."""
    return torch.ops.tch_ops.group_norm(x, groups, weight, bias, eps, activation)


def ncrelu(x: Tensor) -> Tensor:
    """`max(x, 0)` followed by `min(x, 0)` along the channels."""
    return torch.ops.tch_ops.ncrelu(x)


def im2col(
    x: Tensor, kernel: Ints, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, out: Tensor | None = None
) -> Tensor:
    """Each window of `[(N,)C,H,W]`, as `[(N,)C,kh,kw,Ho,Wo]`. `out` gets no gradient."""
    x, sides = padded(x, ints(kernel), ints(stride), padding, ints(dilation))
    if out is None:
        return torch.ops.tch_ops.im2col(x, ints(kernel), ints(stride), sides, ints(dilation))
    torch.ops.tch_ops.im2col(x, ints(kernel), ints(stride), sides, ints(dilation), out=out)
    return out


def col2im(
    col: Tensor,
    size: Ints | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    out: Tensor | None = None,
) -> Tensor:
    """The adjoint of `im2col`, which sums overlaps. `size` is the image's; by default, the least that fits."""
    if out is None:
        return torch.ops.tch_ops.col2im(col, optional_ints(size), ints(stride), ints(padding), ints(dilation))
    torch.ops.tch_ops.col2im(col, optional_ints(size), ints(stride), ints(padding), ints(dilation), out=out)
    return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, with batches broadcast."""
    return torch.ops.tch_ops.matmul(a, b)


def map(expression: str, inputs: TensorList, dtype: torch.dtype | None = None) -> Tensor:
    """An expression of up to 8 broadcast inputs `a` to `h`, such as `a * tanh(b)`, in one kernel.

    With the result's `dtype`, the inputs may have any mix of floating, integer and boolean types.
    """
    if dtype is None:
        return torch.ops.tch_ops.map(expression, inputs)
    return torch.ops.tch_ops.map(expression, inputs, dtype=dtype)


def map_reduce(
    expression: str,
    inputs: TensorList,
    reduction: str,
    dims: Ints | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The `sum`, `mean`, `max` or `min` of a `map` that is never stored. No `dims` means all axes."""
    axes = optional_ints(dims, 1)
    if dtype is None:
        return torch.ops.tch_ops.map_reduce(expression, inputs, reduction, axes, keepdim)
    return torch.ops.tch_ops.map_reduce(expression, inputs, reduction, axes, keepdim, dtype=dtype)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`"""
    return torch.ops.tch_ops.relu(x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return torch.ops.tch_ops.log(x)


def exp(x: Tensor) -> Tensor:
    """`e ** x`"""
    return torch.ops.tch_ops.exp(x)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, broadcast."""
    return torch.ops.tch_ops.add(a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, broadcast."""
    return torch.ops.tch_ops.sub(a, b)


def mul(a: Tensor, b: Tensor) -> Tensor:
    """`a * b`, broadcast."""
    return torch.ops.tch_ops.mul(a, b)


def pow(a: Tensor, b: Tensor) -> Tensor:
    """`a ** b`, broadcast."""
    return torch.ops.tch_ops.pow(a, b)


def sum(x: Tensor, dims: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The sum along `dims`, or along all axes."""
    return torch.ops.tch_ops.sum(x, optional_ints(dims, 1), keepdim)


def amax(x: Tensor, dims: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The maximum along `dims`, or along all axes. Ties share the gradient evenly."""
    return torch.ops.tch_ops.amax(x, optional_ints(dims, 1), keepdim)


def reshape(x: Tensor, shape: IntList) -> Tensor:
    """The same values in another shape: a view where one exists."""
    return torch.ops.tch_ops.reshape(x, shape)


def permute(x: Tensor, order: IntList) -> Tensor:
    """A contiguous copy with the axes in this order."""
    return torch.ops.tch_ops.permute(x, order)


def slice(x: Tensor, starts: IntList, stops: IntList) -> Tensor:
    """A box of `x`, with zeros where it lies outside."""
    return torch.ops.tch_ops.slice(x, starts, stops)
