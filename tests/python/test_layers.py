"""`tch_ops.nn`, and the module for RepLKNet."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from test_checkpoints import EXAMPLES, run

import tch_ops
from tch_ops import nn

MSD = {"depth": 3, "width": 2, "dilations": [1, 2]}


def every_layer():
    return torch.nn.Sequential(
        nn.MsdRegression(2, 3, **MSD),
        nn.SpatialIrnn(3, alpha=0.5),
        nn.ShiftConv2d(12, 4, 3, bias=True),
        nn.MsdBlock(4, **MSD),
        nn.ShiftConv2d(10, 2, 5, shifts="random"),
        nn.MsdSegmentation(2, 3, **MSD),
    )


def scrambled(model):
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.normal_(0, 0.3)
    return model


def test_a_checkpoint_goes_to_rust_and_back(tmp_path):
    torch.manual_seed(0)
    model, returned = every_layer(), every_layer()
    start, x = copy.deepcopy(model.state_dict()), torch.randn(2, 2, 7, 8)
    save_file(scrambled(model).state_dict(), tmp_path / "python.safetensors")
    np.save(tmp_path / "x.npy", x)
    result = run(EXAMPLES / "checkpoint_peer", tmp_path)
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(load_file(tmp_path / "start.safetensors"), dict(start))

    model(x).mean().backward()
    assert all(parameter.grad.any() for parameter in model[0].parameters())
    torch.optim.SGD(model.parameters(), 0.1).step()
    returned.load_state_dict(load_file(tmp_path / "rust.safetensors"))
    torch.testing.assert_close(returned.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["msd_regression", "msd_segmentation_3d"])
def test_stored_checkpoints_give_their_outputs(name):
    stored, example = load_file(f"tests/fixtures/{name}.safetensors"), np.load(f"tests/fixtures/{name}.npz")
    x, y = torch.from_numpy(example["x"]).double(), torch.from_numpy(example["y"]).double()
    weights = [value for key, value in stored.items() if "msd_block.weight" in key]
    kind = nn.MsdRegression if name == "msd_regression" else nn.MsdSegmentation
    model = kind(x.shape[1], y.shape[1], depth=len(weights), width=len(weights[0]), dimensions=x.dim() - 2).double()
    model.load_state_dict(stored)
    torch.testing.assert_close(model(x), y, rtol=1e-5, atol=1e-5)


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "scripted": lambda model, x: reloaded(torch.jit.script(model.float())).double(),
    "traced": lambda model, x: reloaded(torch.jit.trace(model, x)),
    "exported": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=[[torch.export.Dim.AUTO] + [None] * 3]
    ).module(),
    "compiled": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_like_the_model(form, device):
    model, x = scrambled(every_layer()).to(device).double(), torch.randn(3, 2, 7, 8, device=device).double()
    other = FORMS[form](copy.deepcopy(model), x[:2].clone())
    for each in model, other:
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        each(x).mean().backward()
        optimiser.step()
    torch.testing.assert_close(other(x), model(x))


def test_the_layers_run_under_autocast(device):
    model, x = scrambled(every_layer()).to(device), torch.randn(3, 2, 7, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = model(x)
    y.mean().backward()
    torch.testing.assert_close(y.float(), model(x), rtol=0.05, atol=0.05)
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


def test_normalisation_is_fitted_over_all_batches():
    x, target = torch.randn(7, 2, 4, 4) * 30 + 1000, torch.rand(7, 1, 4, 4)
    x[:, 1] = 0.1
    regression, segmentation = nn.MsdRegression(2, 1, **MSD), nn.MsdSegmentation(2, 2, **MSD)
    regression.fit_normalisation(zip(x.split([1, 0, 6]), target.split([1, 0, 6]), strict=True))
    segmentation.fit_normalisation(x.split(3))
    for scaled in regression[0](x), segmentation[0](x):
        torch.testing.assert_close(scaled[:, 0], (x[:, 0] - x[:, 0].mean()) / x[:, 0].std(correction=0))
        assert not scaled[:, 1].any()
    torch.testing.assert_close(regression[2](torch.ones(1, 1, 1, 1)).sum(), target.mean() + target.std(correction=0))
    before = copy.deepcopy(regression.state_dict())
    with pytest.raises(ValueError, match="target: expected finite"):
        regression.fit_normalisation([(x * 2, target * torch.nan)])
    torch.testing.assert_close(regression.state_dict(), before)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nn.MsdBlock(1, depth=0), "depth: expected at least 1, got 0"),
        (lambda: nn.MsdBlock(1, dilations=[]), "dilations"),
        (lambda: nn.MsdNetwork(1, 1, dimensions=1), "dimensions: expected 2 or 3"),
        (lambda: nn.MsdSegmentation(1, 1), "labels"),
        (lambda: nn.MsdRegression(3, 1, depth=1)(torch.ones(1, 1, 4, 4)), "4 axes and 3 channels"),
        (lambda: nn.ShiftConv2d(4, 4, 4, shifts="random"), "3, 5, 7 or 9"),
        (lambda: nn.SpatialIrnn(0), "channels"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel", [13, (51, 5), [5, 51], 4])
def test_replknets_layer_is_a_convolution_that_keeps_the_size(kernel, device, monkeypatch):
    monkeypatch.syspath_prepend(tch_ops.LARGE_KERNEL_CONV_IMPL)
    from depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM

    assert DepthWiseConv2dImplicitGEMM(3, kernel).bias is None
    layer = DepthWiseConv2dImplicitGEMM(3, kernel, bias=True).to(device).double()
    x = torch.randn(2, 3, 9, 10, device=device).double()
    expected = F.conv2d(x, layer.weight, layer.bias, padding="same", groups=3)
    for form in layer, torch.jit.script(layer), lambda x: torch.nn.Conv2d.forward(layer, x):
        torch.testing.assert_close(form(x), expected)
