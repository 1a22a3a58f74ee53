"""Rust's `InferenceModel` against the models that it was given."""

import os

import numpy as np
import pytest
import sklearn.datasets
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from test_checkpoints import EXAMPLES, assert_fails, run
from torch import nn
from torch.utils._pytree import tree_leaves


@pytest.fixture(params=["auto", "always"])
def mode(request, monkeypatch):
    monkeypatch.setenv("TCH_OPS_ACCELERATION", request.param)
    return request.param


@pytest.fixture
def infer(device, tmp_path):
    """Gives the outputs, and the count of each form that was rewritten."""

    def infer(script, inputs, *flags):
        model, given, results = (tmp_path / name for name in ["model.pt", "inputs", "outputs"])
        script.save(model)
        save_file({str(i): x for i, x in enumerate(inputs)}, given)
        result = run(EXAMPLES / "inference_peer", model, given, results, device, *flags)
        assert result.returncode == 0, result.stderr
        rows = [line.split("x  ") for line in result.stdout.splitlines()[1:]]
        return [y for _, y in sorted(load_file(results).items())], {form: int(count) for count, form in rows}

    return infer


def with_statistics(model, x):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            layer.momentum = 1.0
            nn.init.uniform_(layer.bias)
    with torch.no_grad():
        model.train()(x)
    return model.eval()


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_a_resnet_keeps_its_logits_in_another_type_and_layout(form, mode, infer):
    x = torch.randn(2, 3, 40, 48)
    model = with_statistics(torchvision.models.resnet18(), torch.randn(8, 3, 40, 48))
    script = torch.jit.trace(model, x) if form == "traced" else torch.jit.script(model)
    script = torch.jit.freeze(script) if form == "frozen" else script.train()
    [got], rewrites = infer(script, [x], "double", "channels-last", *["once"] * (form != "scripted"))
    tolerance = 1e-4 if form == "frozen" else 1e-9
    torch.testing.assert_close(got, model.eval().double()(x.double()), rtol=0, atol=tolerance)
    assert rewrites == {"conv2d + relu": 9, "conv2d + residual + relu": 8, "conv2d": 3, "adaptive_avg_pool2d": 1}


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("layer", "norm", "sides"),
    [
        (lambda: nn.Conv1d(8, 8, 1), nn.BatchNorm1d, [3]),
        (lambda: nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d, [3, 3]),
        (lambda: nn.Linear(8, 8), nn.BatchNorm1d, []),
    ],
    ids=["conv1d", "conv2d", "linear"],
)
def test_batch_norm_is_folded_before_the_weights_are_rounded(layer, norm, sides, is_traced, infer):
    model, x = nn.Sequential(layer(), norm(8)), torch.randn(16, 8, *sides)
    # In f16 this variance is infinite.
    nn.init.normal_(model[0].weight, std=1000)
    assert with_statistics(model, x)[1].running_var.min() > 65504
    [got], _ = infer(torch.jit.trace(model, x) if is_traced else torch.jit.script(model), [x], "half", "once")
    torch.testing.assert_close(got, model(x).half(), rtol=2e-3, atol=5e-3)


class ReadsTypes(nn.Module):
    """Its code names the weights' type and its own, and one batch norm cannot be folded."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(4, 4, 1) for _ in range(3))
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        folded = self.norm(self.first(x.double().to(self.first.weight.dtype)))
        shared = self.second(x)
        return folded, self.norm(shared) + shared, F.conv2d(x.float(), self.third.weight.float())


def test_a_models_code_sees_the_chosen_type(infer):
    model, x = ReadsTypes(), torch.randn(2, 4, 5, 6)
    got, _ = infer(torch.jit.script(with_statistics(model, x)), [x], "half", "once")
    assert [y.dtype for y in got] == [torch.half, torch.half, torch.float]
    torch.testing.assert_close(got, list(model(x)), rtol=1e-2, atol=2e-2, check_dtype=False)


class Tricky(nn.Module):
    """Each pattern, and near misses of them."""

    def __init__(self):
        super().__init__()
        self.line, self.volume = nn.Conv1d(4, 4, 3, padding=1), nn.Conv3d(4, 4, 1)
        self.conv, self.same = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding="same")

    def forward(self, x, mask):
        fused = [
            F.silu(self.line(x[..., 0])),
            F.gelu(self.volume(x[:, :, None])),
            F.hardswish(x + self.conv(x * 2)),
            F.hardtanh(self.conv(x * 30), 0.0, 6.0, True),
        ]
        shared, overwritten = self.conv(x * 4), x * 5
        before = self.conv(overwritten)
        overwritten[:, 0] = 7
        unfused = {
            "tanh": F.gelu(self.conv(x * 6), approximate="tanh"),
            "ceiling": F.hardtanh(self.conv(x * 7), 0.0, 1.0),
            "scaled": torch.add(self.conv(x * 8), x, alpha=2),
            "number": self.conv(x * 9) + 1,
            "shared": shared.relu() * shared,
            "same": self.same(x).relu(),
            "overwritten": (before + overwritten).relu(),
        }
        return fused, (self.conv(x * 3) + mask).relu(), unfused


def test_what_only_resembles_a_pattern_keeps_its_meaning(mode, infer):
    model, inputs = Tricky(), [torch.randn(2, 4, 5, 6), torch.randint(3, (5, 1))]
    got, rewrites = infer(torch.jit.script(model), inputs)
    torch.testing.assert_close(got, sorted_like_files(tree_leaves(model(*inputs))), rtol=1e-4, atol=1e-4)
    forms = ["conv2d + residual + hardswish", "conv2d + relu6", "conv2d + residual + relu"]
    forms += ["conv1d + silu", "conv3d + gelu"]
    assert rewrites == dict.fromkeys(forms, 1) | {"conv2d": 5}


class Gates(nn.Module):
    """Each elementwise chain in both orders, operands that are left to libtorch, and near misses."""

    def forward(self, x, whole):
        gate, scale = x.mean((2, 3), keepdim=True) * 30, x[0, :, :1, :1] - 1
        fused = [
            x * gate.sigmoid(),
            (gate + 1).sigmoid() * x,
            x * F.hardsigmoid(gate),
            F.hardsigmoid(x * 4) * x,
            x * scale + x.cos(),
            x.sin() + scale * x,
            x.permute(0, 2, 3, 1) * scale.flatten() + x.tan().permute(0, 2, 3, 1),
        ]
        odd = [
            whole.sigmoid() * x,
            whole * whole + whole,
            x[:, :, :1] * x[:, :, :, :1].sigmoid(),
            x.transpose(2, 3) * (gate + 2).sigmoid(),
            (x[:1].contiguous().sigmoid() * x).view(2, -1),
            (x[0, 0].to_sparse() * x[0, 1] + x[0, 2].to_sparse()).to_dense(),
        ]
        shared = (gate + 3).sigmoid()
        return fused, odd, [x * shared, shared, torch.add(x, x * gate, alpha=2), (gate + 4).sigmoid() * 2]


@pytest.mark.parametrize("layout", [[], ["channels-last"]], ids=["nchw", "nhwc"])
def test_elementwise_chains_keep_their_meaning(layout, mode, infer):
    model, inputs = Gates(), [torch.rand(2, 4, 5, 6) * 2 - 1, torch.randint(3, (5, 1))]
    got, rewrites = infer(torch.jit.script(model), inputs, "once", *layout)
    torch.testing.assert_close(got, sorted_like_files(tree_leaves(model(*inputs))), check_stride=False)
    assert rewrites == {"sigmoid gate": 6, "hardsigmoid gate": 2, "scale + residual": 5, "mean": 1}


@pytest.mark.parametrize(
    ("name", "form", "count"),
    [
        ("efficientnet_b0", "sigmoid gate", 16),
        ("mobilenet_v3_small", "hardsigmoid gate", 9),
        ("densenet121", "batch_norm + relu", 62),
        ("convnext_tiny", "conv2d + layer_norm", 19),
        ("convnext_tiny", "layer_norm", 4),
    ],
)
def test_gates_and_norms_keep_a_networks_logits(name, form, count, mode, infer):
    x = torch.randn(2, 3, 40, 48)
    model = with_statistics(torchvision.models.get_model(name), torch.randn(8, 3, 40, 48))
    [got], rewrites = infer(torch.jit.trace(model, x), [x], "double", "channels-last", "once")
    torch.testing.assert_close(got, model.double()(x.double()), rtol=0, atol=1e-6)
    assert rewrites[form] == count


class Norms(nn.Module):
    """Each norm's patterns, calls that are left to libtorch, and near misses."""

    def __init__(self):
        super().__init__()
        self.batch, self.bare = nn.BatchNorm2d(4, eps=0.1), nn.BatchNorm2d(4, affine=False)
        self.batchwise, self.group = nn.BatchNorm2d(4, track_running_stats=False), nn.GroupNorm(2, 4, eps=0.1)
        self.channels, self.plane = nn.LayerNorm(4, eps=0.1), nn.LayerNorm([5, 6])
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 0.5, 2)

    def forward(self, x):
        fused = [
            self.batch(x).relu(),
            F.hardtanh(self.bare(x * 9), 0.0, 6.0),
            (x.contiguous() + self.batch(x * 2)).view(2, -1),
            F.silu(self.group(x)),
            self.group(x * 2),
            self.channels(x.permute(0, 2, 3, 1)).view(-1, 4),
        ]
        odd = [F.silu(self.batch(x * 3) + x[:, :, :1]), self.plane(x)]
        return fused + odd + [self.batchwise(x).relu(), self.batch(x * 4)]


@pytest.mark.parametrize("layout", [[], ["channels-last"]], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_norms_keep_their_meaning(is_traced, layout, mode, infer):
    x = torch.randn(2, 4, 5, 6)
    model = with_statistics(Norms(), 2 * torch.randn_like(x) + 1)
    # The trace would not record a `contiguous` that changes nothing.
    script = torch.jit.trace(model, x.to(memory_format=torch.channels_last)) if is_traced else torch.jit.script(model)
    got, rewrites = infer(script, [x], "once", *layout)
    torch.testing.assert_close(got, sorted_like_files(model(x)), rtol=1e-5, atol=1e-5)
    endings = ["relu", "relu6", "residual", "residual + silu"]
    forms = [*(f"batch_norm + {ending}" for ending in endings), "group_norm + silu", "group_norm"]
    assert rewrites == dict.fromkeys(forms, 1) | {"layer_norm": 2}


@pytest.mark.parametrize(("kind", "tolerance"), [([], 1e-4), (["half"], 1e-2)], ids=["f32", "f16"])
def test_a_convnext_keeps_its_logits_in_the_types_of_the_fused_kernel(kind, tolerance, mode, infer):
    model, x = torchvision.models.convnext_tiny(layer_scale=0.2).eval(), torch.randn(1, 3, 72, 96)
    # Without it, the first norm would give a halved input the same logits.
    nn.init.normal_(model.features[0][0].bias, std=0.1)
    [got], rewrites = infer(torch.jit.script(model), [x], "channels-last", *kind)
    torch.testing.assert_close(got, model.double()(x.double()), rtol=0, atol=tolerance, check_dtype=False)
    assert rewrites["conv2d + layer_norm"] == 19


class ConvNorms(nn.Module):
    """What the fused kernel takes, what is left to the two operators, and a near miss. Each side is 8."""

    def __init__(self):
        super().__init__()
        forms = [(7, 1, 3, 1, 8), (3, 1, 0, 1, 8), (3, 2, 1, 1, 8), (3, 1, 2, 2, 8), (9, 1, 4, 1, 8), (3, 1, 1, 1, 1)]
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, *form) for form in forms)
        self.conv, self.norm = nn.Conv2d(8, 8, 5, padding=2, groups=8, bias=False), nn.LayerNorm(8, eps=0.1)
        for parameter in self.norm.parameters():
            nn.init.uniform_(parameter, 0.5, 2)

    def forward(self, x):
        results = [self.norm(conv(x).permute(0, 2, 3, 1)).view(-1) for conv in self.convs]
        shared = self.conv(x * 6)
        return results + [
            F.layer_norm(self.conv(x).permute(0, 2, 3, 1), [8]),
            self.norm(self.conv(x * 2).permute(0, 3, 2, 1)),
            self.norm(self.conv(x * 3).permute(0, 1, 3, 2)),
            F.layer_norm(self.conv(x * 4).permute(0, 2, 3, 1), [8, 8]),
            self.norm(self.conv(x[0]).permute(1, 2, 0)),
            self.norm(self.conv(x[:0]).permute(0, 2, 3, 1)),
            self.norm(shared.permute(0, 2, 3, 1)) * shared,
        ]


@pytest.mark.parametrize("layout", [[], ["channels-last"]], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_convolution_with_its_layer_norm_keeps_its_meaning(is_traced, layout, mode, infer):
    model, x = ConvNorms().eval(), torch.randn(2, 8, 8, 8)
    got, rewrites = infer(torch.jit.trace(model, x) if is_traced else torch.jit.script(model), [x], "once", *layout)
    torch.testing.assert_close(got, sorted_like_files(model(x)), rtol=1e-4, atol=1e-4)
    # A trace has a squeeze after the convolution without a batch.
    assert rewrites["conv2d + layer_norm"] == 12 - is_traced


class Means(nn.Module):
    """Over the pixels in each spelling, calls that are left to libtorch, and near misses."""

    def forward(self, x):
        ours = [x.mean((2, 3)), x.mean((-1, -2), keepdim=True), F.adaptive_avg_pool2d(x, 1)]
        ours += [x[:, 1:, ::2].mean((3, 2)), F.adaptive_avg_pool2d(x.contiguous(), (1, 1))]
        odd = [
            x.mean((1, 2)),
            x[None].mean((2, 3)),
            x[:0].mean((2, 3)),
            F.adaptive_avg_pool2d(x, (2, 1)),
            F.adaptive_avg_pool2d(x[0], 1),
            torch.complex(x, x * 2).mean((2, 3)).imag,
        ]
        strides = torch.tensor([y.stride()[-1] for y in ours])
        return ours + odd + [strides, x.mean((2, 3), dtype=torch.double), x.mean()]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_means_keep_their_values_and_strides(layout, mode, infer):
    model, x = Means(), torch.randn(2, 8, 5, 6)
    got, rewrites = infer(torch.jit.script(model), [x], "once", *["channels-last"] * (layout == torch.channels_last))
    torch.testing.assert_close(got, sorted_like_files(model(x.to(memory_format=layout))))
    assert rewrites == {"mean": 7, "adaptive_avg_pool2d": 4}


class OtherTensors(nn.Conv2d):
    def forward(self, x):
        whole, opaque = torch.quantize_per_tensor(x.cpu(), 0.1, 30, torch.quint8), x.cpu().to_mkldnn()
        pooled = [F.adaptive_avg_pool2d(whole, 1), whole.mean((2, 3))]
        others = [F.adaptive_avg_pool2d(opaque, 1), opaque * opaque.sigmoid(), F.conv2d(opaque, self.weight.cpu())]
        return [y.dequantize() for y in pooled] + [y.to_dense() for y in others]


def test_quantized_and_mkldnn_tensors_are_left_to_libtorch(mode, infer):
    model, x = OtherTensors(8, 8, 1), torch.randn(2, 8, 5, 6)
    got, rewrites = infer(torch.jit.script(model), [x], "once")
    torch.testing.assert_close(got, model(x))
    assert rewrites == {"mean": 1, "adaptive_avg_pool2d": 2, "sigmoid gate": 1, "conv2d": 1}


class AddsFirst(nn.Conv2d):
    def forward(self, x):
        return (x.contiguous() + self._conv_forward(x, self.weight, self.bias)).view(2, -1)


def test_a_sum_keeps_the_layout_of_its_first_term(mode, infer):
    model, x = AddsFirst(4, 4, 1), torch.randn(2, 4, 5, 6)
    got, rewrites = infer(torch.jit.script(model), [x], "once", "channels-last")
    torch.testing.assert_close(got, [model(x)], rtol=1e-4, atol=1e-4)
    assert rewrites == {"conv2d + residual": 1}


class AddsSizes(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + x.size(2), x * x + x.size(3)


def test_a_traced_size_may_be_an_operand(mode, infer):
    model, x = AddsSizes(4, 4, 1), torch.randn(2, 4, 5, 6)
    got, rewrites = infer(torch.jit.trace(model, x), [x])
    torch.testing.assert_close(got, list(model(x)), rtol=1e-4, atol=1e-4)
    assert rewrites == {"conv2d + residual": 1, "scale + residual": 1}


def sorted_like_files(tensors):
    return [tensor for _, tensor in sorted((str(i), tensor) for i, tensor in enumerate(tensors))]


class ReadsAValue(nn.Module):
    def forward(self, x):
        return x + 1 if bool(x.sum() > 3) else x - 1


def test_a_model_that_cannot_be_captured_runs(infer):
    [got], rewrites = infer(torch.jit.script(ReadsAValue()), [torch.ones(4)])
    assert got.tolist() == [2] * 4 and not rewrites


class GivesANumber(nn.Module):
    def forward(self, x):
        return x, x.dim()


def test_errors_name_their_cause(tmp_path):
    model, picture = tmp_path / "model.pt", "examples/denoise/camera.png"
    assert_fails(run(EXAMPLES / "classify", model, picture), f"cannot load {model}")
    torch.save({}, model)
    assert_fails(run(EXAMPLES / "classify", model, picture), f"cannot load {model}")
    torch.jit.script(GivesANumber()).save(model)
    assert_fails(run(EXAMPLES / "classify", model, picture), "must return tensors, but gave int")


@pytest.mark.skipif("TCH_OPS_RESNET18" not in os.environ, reason="needs the weights of timm/resnet18.a1_in1k")
@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_the_published_resnet18_keeps_its_top_five(name, mode, device, tmp_path):
    model, pixels = torchvision.models.resnet18().eval(), sklearn.datasets.load_sample_image(name)[:427, 100:527]
    model.load_state_dict(load_file(os.environ["TCH_OPS_RESNET18"]))
    torch.jit.script(model).save(tmp_path / "model.pt")
    Image.fromarray(pixels).save(tmp_path / "picture.png")
    result = run(EXAMPLES / "classify", tmp_path / "model.pt", tmp_path / "picture.png", *["--cpu"] * (device == "cpu"))
    got = [line.split("%  ") for line in result.stdout.splitlines()[-5:]]

    weights = torchvision.models.ResNet18_Weights.DEFAULT
    x = weights.transforms(resize_size=224)(torch.from_numpy(pixels.copy()).permute(2, 0, 1) / 255)
    expected = model(x[None])[0].detach().softmax(0).topk(5)
    assert [names.split(",")[0] for _, names in got] == [weights.meta["categories"][i] for i in expected.indices]
    np.testing.assert_allclose([float(percent) for percent, _ in got], 100 * expected.values, atol=0.3)
