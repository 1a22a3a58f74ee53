"""Fast, differentiable CUDA operators. `accelerate()` runs the convolutions and batch norms of any model on them."""

from pathlib import Path as _Path

from . import _library, functional, nn
from ._acceleration import (
    Mode,
    Report,
    ReportRow,
    accelerate,
    accelerated,
    acceleration,
    acceleration_report,
    reset_acceleration_report,
    set_acceleration,
)

__version__ = _library.load()

LARGE_KERNEL_CONV_IMPL = str(_Path(__file__).parent / "replknet")
"""The folder that RepLKNet's environment variable of this name should hold."""

__all__ = [
    "LARGE_KERNEL_CONV_IMPL",
    "Mode",
    "Report",
    "ReportRow",
    "accelerate",
    "accelerated",
    "acceleration",
    "acceleration_report",
    "functional",
    "nn",
    "reset_acceleration_report",
    "set_acceleration",
]
