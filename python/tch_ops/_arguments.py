"""PyTorch's conventions for sizes and padding. TorchScript compiles all of this."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    IntList = Sequence[int]
    TensorList = Sequence[Tensor]
    Ints = int | Sequence[int]
else:
    # TorchScript knows no sequence, and no tuple of any length.
    IntList, TensorList = list[int], list[Tensor]
    Ints = int | list[int] | tuple[int] | tuple[int, int] | tuple[int, int, int]


def ints(value: Ints, count: int = 2) -> list[int]:
    """One number serves all `count` axes. The operators check other lengths."""
    if not torch.jit.is_scripting():
        return list(value) if isinstance(value, (list, tuple)) else [value] * count  # type: ignore[list-item]
    if isinstance(value, int):
        return [value] * count
    # TorchScript must know which member of the union it converts.
    if isinstance(value, list):
        return value
    if torch.jit.isinstance(value, tuple[int]):  # type: ignore[no-untyped-call]
        return list(value)
    if torch.jit.isinstance(value, tuple[int, int]):  # type: ignore[no-untyped-call]
        return list(value)
    return list(value)


def optional_ints(value: Ints | None, count: int = 2) -> list[int] | None:
    if value is None:
        return None
    return ints(value, count)


def padded(
    x: Tensor, kernel: list[int], stride: list[int], padding: Ints | str, dilation: list[int]
) -> tuple[Tensor, list[int]]:
    """The input and the padding as numbers. For "same", an odd zero goes at the end of the input, as in PyTorch."""
    if not isinstance(padding, str):
        return x, ints(padding, len(kernel))
    if padding == "valid":
        return x, [0] * len(kernel)
    if padding != "same":
        raise ValueError(f"padding: expected numbers, 'valid' or 'same', got '{padding}'")
    if max(stride) != 1:
        raise ValueError(f"padding 'same' needs a stride of 1, got {stride}")
    if len(dilation) != 1 and len(dilation) != len(kernel):
        raise ValueError(f"dilation: expected 1 or {len(kernel)} numbers, got {dilation}")
    totals = [dilation[axis % len(dilation)] * (kernel[axis] - 1) for axis in range(len(kernel))]
    ends: list[int] = []
    for total in totals:
        ends = [0, total % 2] + ends
    return torch.nn.functional.pad(x, ends) if sum(ends) > 0 else x, [total // 2 for total in totals]
