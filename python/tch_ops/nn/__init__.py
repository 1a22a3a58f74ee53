"""The layers that PyTorch lacks. They have the Rust layers' variable names, so one checkpoint serves both."""

from ._irnn import SpatialIrnn
from ._msd import MsdBlock, MsdNetwork
from ._msd_models import MsdRegression, MsdSegmentation
from ._shift import ShiftConv2d

__all__ = ["MsdBlock", "MsdNetwork", "MsdRegression", "MsdSegmentation", "ShiftConv2d", "SpatialIrnn"]
