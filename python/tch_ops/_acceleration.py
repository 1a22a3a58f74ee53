"""The mode of the process, and its report."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, cast

import torch

Mode = Literal["off", "auto", "always"]


def accelerate() -> None:
    """From here on, PyTorch's convolutions and batch norms on CUDA run on our kernels where those are faster.

    It sets the mode `auto`. Call it before other threads start to use PyTorch.
    """
    set_acceleration("auto")


def set_acceleration(mode: Mode) -> None:
    """Sets the mode of the whole process, unless the variable `TCH_OPS_ACCELERATION` names one.

    `off` is PyTorch alone, `auto` takes our kernels where they are faster, and `always` wherever we have one.
    """
    torch.ops.tch_ops.set_acceleration(mode)


def acceleration() -> Mode:
    """The mode that holds."""
    return cast(Mode, torch.ops.tch_ops.acceleration())


@contextlib.contextmanager
def accelerated(mode: Mode = "auto") -> Iterator[None]:
    """Sets the mode for a `with` block or a decorated function. Other threads follow it too, autograd's among them."""
    before = acceleration()
    set_acceleration(mode)
    try:
        yield
    finally:
        set_acceleration(before)


@dataclass(frozen=True, kw_only=True)
class ReportRow:
    """One pass of one distinct layer. The texts are for people, and change between releases."""

    layer: str
    pass_name: str
    is_ours: bool
    reason: str
    calls: int


@dataclass(frozen=True, kw_only=True)
class Report:
    """Print it, or read its rows."""

    rows: tuple[ReportRow, ...]
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def acceleration_report() -> Report:
    """Each distinct layer that has run in a mode other than `off`, who served it, and why."""
    lines = (line.split("\t") for line in torch.ops.tch_ops._acceleration_rows().splitlines())
    rows = tuple(
        ReportRow(layer=layer, pass_name=name, is_ours=server == "tch-ops", reason=reason, calls=int(calls))
        for layer, name, server, reason, calls, *_ in lines
    )
    return Report(rows=rows, _text=torch.ops.tch_ops.acceleration_report().rstrip())


def reset_acceleration_report() -> None:
    """Empties the report."""
    torch.ops.tch_ops.reset_acceleration_report()
