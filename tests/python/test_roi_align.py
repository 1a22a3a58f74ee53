"""The crate examples/roi_align, against torchvision."""

import io
import os
from pathlib import Path

import pytest
import torch
import torchvision

torch.ops.load_library(Path(os.environ.get("TCH_OPS_EXAMPLES", "target/release"), "libroi_align.so"))


def inputs(device):
    x = torch.randn(3, 4, 11, 14, dtype=torch.float64, device=device, requires_grad=True)
    corner = torch.rand(40, 2, dtype=torch.float64) * 36 - 8
    boxes = torch.cat([torch.randint(3, (40, 1)), corner, corner + torch.rand(40, 2) ** 2 * 30], 1)
    return x, boxes.to(device)


@pytest.mark.parametrize("samples", [-1, 1, 3])
@pytest.mark.parametrize("aligned", [False, True])
def test_values_and_gradients_are_torchvisions(device, samples, aligned):
    x, boxes = inputs(device)
    got = torch.ops.example.roi_align(x, boxes, (3, 5), 0.5, samples, aligned)
    expected = torchvision.ops.roi_align(x, boxes, (3, 5), 0.5, samples, aligned)
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(got)
    torch.testing.assert_close(torch.autograd.grad(got, x, grad), torch.autograd.grad(expected, x, grad))


class Head(torch.nn.Module):
    def forward(self, x, boxes):
        return torch.ops.example.roi_align(x, boxes, [2, 2]).flatten(1)


def test_a_scripted_model_is_saved_and_loaded(device):
    x, boxes = inputs(device)
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(Head()), file)
    model = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(model(x, boxes), torchvision.ops.roi_align(x, boxes, 2).flatten(1))


def test_pytorch_can_compile_it_and_its_backward_pass(device):
    results = torch.library.opcheck(torch.ops.example.roi_align.default, (*inputs(device), [2, 3]))
    assert set(results.values()) == {"SUCCESS"}
