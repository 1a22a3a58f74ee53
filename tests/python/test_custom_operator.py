"""A user's Rust operator, from the library of examples/custom_operator.rs."""

import os
from pathlib import Path

import torch

torch.ops.load_library(Path(os.environ.get("TCH_OPS_EXAMPLES", "target/release/examples"), "libcustom_operator.so"))


def test_python_calls_and_differentiates_it(device):
    x = torch.tensor([1.0, -2.0], device=device, requires_grad=True)
    y = torch.ops.my_ops.cube(x)
    assert y.tolist() == [1, -8]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 12]
    assert set(torch.library.opcheck(torch.ops.my_ops.cube.default, (x,)).values()) == {"SUCCESS"}
