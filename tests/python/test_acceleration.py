"""libtorch's own operators give the same under `always` as under `off`."""

import concurrent.futures
import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conftest import LIBRARY
from routing import assert_unchanged, form, mode, ops, outcome, rows, servers

aten = torch.ops.aten
TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NHWC = torch.channels_last


def channels_last(t):
    formats = {4: NHWC, 5: torch.channels_last_3d}
    return t.to(memory_format=formats[t.dim()]) if t.dim() in formats else t.mT.contiguous().mT


LAYOUTS = {
    "nchw": lambda t: t,
    "nhwc": channels_last,
    "nhwc_slice": lambda t: channels_last(torch.cat([t, t], 1))[:, 1 : 1 + t.shape[1]],
    "transposed": lambda t: t.mT.contiguous().mT,
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}
OURS, LIBTORCH = {"tch-ops"}, {"libtorch"}


def leaf(device, *shape, dtype=torch.float32, layout="nchw"):
    return LAYOUTS[layout](torch.randn(shape, device=device, dtype=dtype)).requires_grad_()


def has_backward(device, parameters):
    """Beside half parameters we save f32 statistics, as CUDA's kernels do. The CPU's backward pass refuses those."""
    return device == "cuda" or parameters.itemsize > 2


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "name",
    [
        f"nn.functional.{name}"
        for name in ["conv1d", "conv2d", "batch_norm", "instance_norm", "layer_norm", "group_norm"]
    ]
    + ["native_batch_norm", "native_layer_norm", "nn.functional.linear", "mm", "bmm", "matmul"],
)
def test_pytorchs_own_samples(name, dtype, device):
    from torch.testing._internal.common_methods_invocations import op_db

    served = set()
    for op in (op for op in op_db if op.name == name and not op.variant_test_name):
        for sample in op.sample_inputs(device, dtype, "batch_norm" not in name or has_backward(device, dtype)):

            def run(x, args, kwargs, op=op):
                results = op.op(x, *args, **kwargs)
                # Only on CUDA does libtorch always save the statistics, and in the accumulator's type.
                return results[0] if device == "cpu" and isinstance(results, tuple) else results

            served |= assert_unchanged(run, sample.input, sample.args, sample.kwargs)
        for bad in op.error_inputs(device) if op.error_inputs_func and dtype == torch.float32 else []:
            with mode("always"), pytest.raises(bad.error_type, match=bad.error_regex):
                op.op(bad.sample_input.input, *bad.sample_input.args, **bad.sample_input.kwargs)
    assert served >= OURS


# One channel, one filter and one pixel fit both layouts, and libtorch's strides then depend on details.
CONVOLUTIONS = {
    "dense": ((2, 8, 6, 7), (16, 8, 3, 3), 1),
    "pointwise": ((2, 8, 6, 7), (16, 8, 1, 1), 1),
    "grouped": ((2, 8, 6, 7), (4, 4, 3, 3), 2),
    "depthwise": ((2, 8, 6, 7), (8, 1, 3, 3), 8),
    "depthwise_one_pixel": ((2, 8, 1, 1), (8, 1, 3, 3), 8),
    "multiplier": ((2, 4, 6, 7), (8, 1, 3, 3), 4),
    "one_channel": ((2, 1, 6, 7), (8, 1, 3, 3), 1),
    "one_filter": ((2, 8, 6, 7), (1, 8, 3, 3), 1),
    "squeeze": ((2, 8, 1, 1), (4, 8, 1, 1), 1),
    "one_pixel": ((2, 8, 1, 1), (4, 8, 3, 3), 1),
    "one_value": ((2, 8, 1, 1), (1, 8, 3, 3), 1),
    "one_sample": ((1, 8, 1, 7), (4, 8, 3, 3), 1),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_in_every_mix_of_layouts(name, dtype, device):
    shape, weight_shape, groups = CONVOLUTIONS[name]
    window = [1, 1], [weight_shape[-1] // 2] * 2, [1, 1], False, [0, 0], groups
    for x_layout, weight_layout in itertools.product(LAYOUTS, ["nchw", "nhwc"]):
        x = leaf(device, *shape, dtype=dtype, layout=x_layout)
        weight = leaf(device, *weight_shape, dtype=dtype, layout=weight_layout)
        bias = leaf(device, weight_shape[0], dtype=dtype)
        assert assert_unchanged(aten.convolution, x, weight, bias, *window) == OURS
        for layout, mask in itertools.product(["nchw", "nhwc"], ["100", "010", "111", "101"]):
            grad = leaf(device, shape[0], weight_shape[0], *shape[2:], dtype=dtype, layout=layout)

            def backward(*tensors, mask=mask):
                asked = [flag == "1" for flag in mask]
                gradients = aten.convolution_backward(*tensors, weight_shape[:1], *window, asked)
                return [*itertools.compress(gradients, asked)]

            assert assert_unchanged(backward, grad.detach(), x.detach(), weight.detach()) == OURS


# The image, the weight, the stride, and whether it is transposed.
OTHER_DEPTHWISE = {
    "1d": ((2, 8, 9), (8, 1, 3), 1, False),
    "1d_multiplier": ((2, 4, 9), (8, 1, 1), 2, False),
    "3d": ((2, 8, 4, 6, 7), (8, 1, 3, 3, 3), 1, False),
    "3d_multiplier": ((1, 4, 1, 6, 7), (8, 1, 1, 3, 3), 2, False),
    "transposed_1d": ((2, 8, 9), (8, 1, 3), 2, True),
    "transposed": ((2, 8, 6, 7), (8, 1, 4, 4), 2, True),
    "transposed_multiplier": ((2, 4, 6, 7), (4, 2, 3, 3), 2, True),
    "transposed_3d": ((2, 8, 3, 4, 5), (8, 1, 2, 2, 2), 2, True),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", OTHER_DEPTHWISE)
def test_other_depthwise_forms_in_every_mix_of_layouts(name, dtype, device):
    shape, weight_shape, stride, is_transposed = OTHER_DEPTHWISE[name]
    rank, filters = len(shape) - 2, weight_shape[0] * weight_shape[1]
    window = [stride] * rank, [0] * rank, [1] * rank, is_transposed, [int(is_transposed)] * rank, shape[1]
    for x_layout, weight_layout in itertools.product(LAYOUTS, ["nchw", "nhwc"][:rank]):
        x = leaf(device, *shape, dtype=dtype, layout=x_layout)
        weight = leaf(device, *weight_shape, dtype=dtype, layout=weight_layout)
        bias = leaf(device, filters, dtype=dtype)
        assert assert_unchanged(aten.convolution, x, weight, bias, *window) == OURS
        for layout, mask in itertools.product(["nchw", "nhwc"], ["100", "010", "111"]):
            grad = LAYOUTS[layout](torch.randn_like(aten.convolution(x, weight, bias, *window)).contiguous())

            def backward(*tensors, mask=mask):
                asked = [flag == "1" for flag in mask]
                return [*itertools.compress(aten.convolution_backward(*tensors, [filters], *window, asked), asked)]

            assert assert_unchanged(backward, grad.detach(), x.detach(), weight.detach()) == OURS


def normalise(x, weight, bias, mean, var, training):
    return F.batch_norm(x, mean, var, weight, bias, training, 0.3, 1e-3)


def norm_parameters(device, channels, dtype=torch.float32):
    weight, bias = (leaf(device, channels, dtype=dtype) for _ in range(2))
    return weight, bias, torch.randn_like(bias), torch.rand_like(bias) + 0.5


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "dtype, parameters", [*zip(TYPES, TYPES, strict=True), *((t, torch.float32) for t in TYPES[2:])], ids=str
)
@pytest.mark.parametrize("shape", [(4, 8, 5, 6), (4, 1, 5, 6), (6, 8, 1, 1), (1, 8, 5, 1), (32, 300, 8, 8)], ids=str)
def test_batch_norm_in_every_layout(shape, dtype, parameters, training, device):
    for layout in LAYOUTS:
        # cuDNN's own kernel faults on a misaligned address there, which would end the process's use of the GPU.
        if (device, layout, dtype, parameters) == ("cuda", "offset", torch.float16, torch.float32):
            continue
        x = leaf(device, *shape, dtype=dtype, layout=layout)
        weight, bias, mean, var = norm_parameters(device, shape[1], parameters)
        if not (training or has_backward(device, parameters)):
            x, weight, bias = x.detach(), weight.detach(), bias.detach()
        assert_unchanged(normalise, x, weight, bias, mean, var, training)
        assert_unchanged(normalise, x, weight.detach(), bias.detach(), mean, var, training)
        served = assert_unchanged(normalise, x, None, None, mean, var, training)
        assert served >= OURS or layout not in ("nchw", "nhwc", "offset")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("operator", ["native_batch_norm", "cudnn_batch_norm"])
def test_what_batch_norm_saves_and_keeps(operator, training, device):
    x, (weight, bias, mean, var) = torch.randn(4, 3, 5, 6, device=device) + 2, norm_parameters(device, 3)
    weight, bias, before = weight.detach(), bias.detach(), (mean.clone(), var.clone())
    # The CPU has no kernel of cuDNN's to override.
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with mode("always"):
        y, *saved = getattr(aten, operator).default.redispatch(cuda, x, weight, bias, mean, var, training, 0.25, 1e-3)
        assert servers() == OURS
    torch.testing.assert_close(y, F.batch_norm(x, *(t.clone() for t in before), weight, bias, training, eps=1e-3))
    used = (x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)) if training else before
    expected = [used[0], (used[1] + 1e-3).rsqrt()]
    if operator == "cudnn_batch_norm":
        expected = [t if training else t[:0] for t in expected] + [x.new_empty(0, dtype=torch.uint8)]
    torch.testing.assert_close(saved, expected)
    moved = 0.75 * before[0] + 0.25 * used[0], 0.75 * before[1] + 0.25 * x.var((0, 2, 3))
    torch.testing.assert_close((mean, var), moved if training else before)
    if operator == "cudnn_batch_norm" and training:
        grad = torch.randn_like(x)
        with mode("always"):
            got = aten.cudnn_batch_norm_backward.default.redispatch(
                cuda, x, grad, weight, mean, var, *saved[:2], 1e-3, saved[2]
            )
            assert servers() == OURS
        right = aten.native_batch_norm_backward(grad, x, weight, mean, var, *saved[:2], True, 1e-3, [True] * 3)
        torch.testing.assert_close(got, right)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_cudnns_convolutions_with_a_relu(layout, groups, device):
    x, z = (leaf(device, 2, 8, side, side, layout=layout).detach() for side in (9, 5))
    weight, biases = torch.randn(8, 8 // groups, 3, 3, device=device), [torch.randn(8, device=device), None]
    window, cuda = ([2, 2], [1, 1], [1, 1], groups), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    calls = [(aten.cudnn_convolution_relu, [], 0), (aten.cudnn_convolution_add_relu, [z, 1], z)]
    for (operator, addend, added), bias in itertools.product(calls, biases):
        with mode("always"):
            got = operator.default.redispatch(cuda, x, weight, *addend, bias, *window)
            assert servers() == OURS
        right = F.conv2d(x.double(), weight.double(), None if bias is None else bias.double(), *window) + added
        torch.testing.assert_close(got, right.relu().float())
        assert device == "cpu" or got.stride() == operator(x, weight, *addend, bias, *window).stride()


SAMPLE_NORMS = {
    "layer": (lambda x, weight, bias: F.layer_norm(x, [8], weight, bias, 1e-3), [8]),
    "layer_of_two_axes": (lambda x, weight, bias: F.layer_norm(x, [5, 8], weight, bias), [5, 8]),
    "group": (lambda x, weight, bias: F.group_norm(x, 3, weight, bias, 1e-3), [6]),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", SAMPLE_NORMS)
def test_layer_and_group_norm_in_every_layout(name, dtype, device):
    norm, shape = SAMPLE_NORMS[name]
    weight, bias = (leaf(device, *shape, dtype=dtype) for _ in range(2))
    for layout, parameters in itertools.product(
        LAYOUTS, [(weight, bias), (weight, None), (weight.detach(), bias), [None] * 2]
    ):
        served = assert_unchanged(norm, leaf(device, 2, 6, 5, 8, dtype=dtype, layout=layout), *parameters)
        # Only on the CPU does libtorch pass group norm a channels-last image.
        assert served == OURS or (name, layout[:4], device) == ("group", "nhwc", "cpu")


@pytest.mark.parametrize("forward, backward", [("always", "off"), ("off", "always")])
@pytest.mark.parametrize("name", SAMPLE_NORMS)
def test_each_pass_of_layer_and_group_norm_may_have_another_server(name, forward, backward, device):
    norm, shape = SAMPLE_NORMS[name]
    inputs = leaf(device, 2, 6, 5, 8), leaf(device, *shape), leaf(device, *shape)
    grad = torch.randn_like(inputs[0])
    expected = torch.autograd.grad(norm(*inputs), inputs, grad)
    with mode(forward):
        y, served = norm(*inputs), servers()
    with mode(backward):
        torch.testing.assert_close(torch.autograd.grad(y, inputs, grad), expected)
        assert served | servers() == OURS


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("m, k, n", [(1, 300, 40), (24, 17, 9), (136, 72, 200)])
def test_matrix_products_in_every_mix_of_layouts(m, k, n, dtype, device):
    for layouts in itertools.product(["nchw", "transposed", "offset"], repeat=2):
        for batch in [], [3]:
            a, b = (
                leaf(device, *batch, *sides, dtype=dtype, layout=layout)
                for sides, layout in zip([(m, k), (k, n)], layouts, strict=True)
            )
            assert assert_unchanged(torch.bmm if batch else torch.mm, a, b) == OURS
        assert assert_unchanged(torch.addmm, leaf(device, n, dtype=dtype), a[0].detach(), b[0].detach()) == OURS


def test_addmms_factors_are_never_taken_for_those_of_an_earlier_call(device):
    bias, a, b = (torch.randn(shape, device=device) for shape in [(5,), (3, 4), (4, 5)])
    product = a @ b
    with mode("always"):
        for alpha, beta in [(1, 1), (1.0, 1.0), (0.5, 1.0), (2, 1), (1, 0), (1, 1)]:
            torch.testing.assert_close(torch.addmm(bias, a, b, alpha=alpha, beta=beta), alpha * product + beta * bias)
        assert servers() == OURS | LIBTORCH


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_a_product_keeps_its_names(device):
    a, b = torch.randn(3, 4, device=device), torch.randn(4, 5, device=device)
    with mode("always"):
        expected = torch.mm(a, b)
        got = torch.mm(a.refine_names("row", "k"), b.refine_names("k", "column"))
    assert got.names == ("row", "column")
    torch.testing.assert_close(got.rename(None), expected)


BAD_OR_UNSERVED = {
    "mm_sizes": lambda t: torch.mm(t(2, 3), t(4, 2)),
    "mm_batch": lambda t: torch.mm(t(1, 2, 3), t(1, 3, 2)),
    "mm_mixed_types": lambda t: torch.mm(t(2, 3), t(3, 2).double()),
    "mm_empty": lambda t: torch.mm(t(2, 0), t(0, 2)),
    "bmm_batches": lambda t: torch.bmm(t(2, 2, 3), t(1, 3, 2)),
    "addmm_matrix": lambda t: torch.addmm(t(2, 2), t(2, 3), t(3, 2)),
    "layer_norm_sizes": lambda t: F.layer_norm(t(2, 3), [2]),
    "layer_norm_weight": lambda t: F.layer_norm(t(2, 3), [3], t(1, 3)),
    "layer_norm_empty": lambda t: F.layer_norm(t(0, 3), [3]),
    "group_norm_mixed_types": lambda t: F.group_norm(t(2, 4, 3), 2, t(4).double()),
    "channels": lambda t: F.conv2d(t(1, 3, 5, 5), t(4, 2, 3, 3)),
    "bias": lambda t: F.conv2d(t(1, 2, 5, 5), t(4, 2, 3, 3), t(3)),
    "mixed_types": lambda t: F.conv2d(t(1, 2, 5, 5), t(4, 2, 3, 3).double()),
    "bias_type": lambda t: aten.convolution(t(1, 2, 5, 5), t(4, 2, 3, 3), t(4).double(), *[[1]] * 3, False, [0], 1),
    "small_image": lambda t: F.conv2d(t(1, 2, 2, 2), t(4, 2, 3, 3)),
    "stride": lambda t: F.conv2d(t(1, 2, 5, 5), t(4, 2, 3, 3), stride=0),
    "groups": lambda t: F.conv2d(t(1, 4, 5, 5), t(3, 2, 3, 3), groups=2),
    "empty_batch": lambda t: F.conv2d(t(0, 2, 5, 5), t(4, 2, 3, 3)),
    "no_filters": lambda t: F.conv2d(t(1, 2, 5, 5), t(0, 2, 3, 3)),
    "integers": lambda t: F.conv2d(t(1, 2, 5, 5).long(), t(4, 2, 3, 3).long()).float(),
    "transposed": lambda t: F.conv_transpose2d(t(1, 2, 5, 5), t(2, 4, 3, 3)),
    "norm_one_value": lambda t: torch.native_batch_norm(t(1, 3), None, None, None, None, True, 0.1, 1e-5)[0],
    "norm_mixed_types": lambda t: F.batch_norm(t(4, 3, 2), None, None, t(3).double(), t(3).double(), True),
    "norm_strided_weight": lambda t: F.batch_norm(t(4, 3), None, None, t(6)[::2], None, True),
}


@pytest.mark.parametrize("name", BAD_OR_UNSERVED)
def test_libtorch_keeps_what_we_cannot_serve(name, device):
    def run():
        torch.manual_seed(0)
        return BAD_OR_UNSERVED[name](lambda *shape: torch.randn(shape, device=device))

    assert assert_unchanged(run) == LIBTORCH


def test_a_failure_of_ours_leaves_the_call_to_libtorch(device):
    x = torch.randn(8, 3, device=device) * 10
    expected = torch.native_batch_norm(x, None, None, None, None, True, 0.1, -0.5)
    with mode("always"):
        torch.testing.assert_close(torch.native_batch_norm(x, None, None, None, None, True, 0.1, -0.5), expected)
        assert rows() == [("forward", "libtorch", "our kernel failed: eps is negative")]


def network(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3, 2), torch.nn.BatchNorm2d(8, momentum=None), torch.nn.Tanh()
    layers += torch.nn.Conv2d(8, 8, 3, padding="same", groups=8), torch.nn.Tanh(), torch.nn.Conv2d(8, 4, 1)
    return torch.nn.Sequential(*layers).to(device, dtype)


def batch(device, seed=0, dtype=torch.float32):
    return torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


@pytest.mark.parametrize("how", ["eager", "scripted", "traced", "compiled", "autocast"])
def test_a_model_follows_the_same_loss_curve(how, device):
    def train():
        model = network(device)
        forward = {
            "scripted": torch.jit.script,
            "traced": lambda model: torch.jit.trace(model, batch(device), check_trace=False),
            "compiled": lambda model: torch.compile(model, backend="aot_eager"),
            "autocast": torch.autocast(device, torch.bfloat16),
        }.get(how, lambda model: model)(model)
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.5), []
        for step in range(8):
            optimiser.zero_grad()
            losses.append((forward(batch(device, step)).float() - 1).square().mean())
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses), model.state_dict()

    with mode("off"):
        expected = train()
    with mode("always"):
        got = train()
        assert servers() == OURS and {"forward", "dgrad", "wgrad"} <= {name for name, *_ in rows()}
    tolerance = 2e-2 if how == "autocast" else 1e-4
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert got[0][-1] < got[0][0] / 4


@pytest.mark.parametrize("modes", [("always", "off"), ("off", "always")], ids="-".join)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_mode_may_change_between_forward_and_backward(modes, dtype, device):
    def gradients(forward_mode, backward_mode):
        model = network(device).to(memory_format=NHWC)
        with mode(forward_mode), torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(batch(device)).float().square().sum()
        with mode(backward_mode):
            return torch.cat([t.flatten() for t in torch.autograd.grad(loss, model.parameters())])

    got, expected = gradients(*modes), gradients("off", "off")
    assert (got - expected).norm() < (1e-5 if dtype == torch.float32 else 1e-2) * expected.norm()


def test_second_and_forward_derivatives(device):
    def run(x, weight, scale, offset):
        return F.batch_norm(F.conv2d(x, weight, padding=1, groups=2), None, None, scale, offset, True)

    inputs = [leaf(device, *shape, dtype=torch.float64) for shape in [(2, 2, 3, 3), (2, 1, 3, 3), (2,), (2,)]]
    with mode("always"):
        assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(run, inputs)
        assert servers() >= OURS


def test_inference_mode_and_vmap(device):
    def run(x):
        model = network(device, x.dtype).eval()
        with torch.inference_mode():
            return model(x), torch.vmap(model)(x.unflatten(0, (2, 2)))

    assert assert_unchanged(run, batch(device)) == OURS


def test_threads_share_the_mode_and_the_report(device):
    model, x = network(device).eval().requires_grad_(False), batch(device)
    with mode("always"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [*pool.map(model, [x] * 40)]
        assert ops.acceleration_report().startswith("tch-ops served 160 of 160 passes\n")
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_script_can_set_the_mode():
    source = (
        "def start() -> str:\n  torch.ops.tch_ops.set_acceleration('auto')\n  return torch.ops.tch_ops.acceleration()\n"
    )
    start = torch.jit.CompilationUnit(source).start
    for _ in range(4):
        with mode("off"):
            assert start() == "auto"
    with pytest.raises(RuntimeError, match='set_acceleration: argument `mode`: expected off, auto or always, got "on"'):
        ops.set_acceleration("on")


def test_without_cudnn_only_depthwise_layers_are_ours(device):
    def run(x):
        with torch.backends.cudnn.flags(enabled=False):
            return network(device, x.dtype)(x)

    assert assert_unchanged(run, batch(device).to(memory_format=NHWC).requires_grad_()) == OURS | LIBTORCH
    with mode("always"):
        run(batch(device))
        assert [reason for _, server, reason in rows() if server == "libtorch"] == ["cuDNN is switched off"] * 2


def test_the_first_call_warns_of_nothing(device):
    program = f"""import torch
torch.ops.load_library({LIBRARY!r})
torch.ops.tch_ops.set_acceleration("auto")
assert not torch.cuda.is_initialized()
torch.set_default_device("{device}")
torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))(torch.ones(2, 3, 8, 8))"""
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", program], env=os.environ, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


only_on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@only_on_cuda
@pytest.mark.parametrize("traced_with_tf32", [None, False])
def test_tf32_is_used_only_where_libtorch_would(traced_with_tf32, device):
    # TF32 rounds the last bit away.
    x, weight = torch.full((8, 64, 16, 16), 1 + 2**-16, device=device), torch.ones(64, 64, 1, 1, device=device)
    with mode("always", tf32=False):
        convolve = F.conv2d if traced_with_tf32 is None else torch.jit.trace(lambda x, w: F.conv2d(x, w), (x, weight))
        assert (convolve(x, weight) == 64 + 2**-10).all() and servers() == OURS
    with mode("always", tf32=True):
        assert (convolve(x, weight) == (64 if traced_with_tf32 is None else 64 + 2**-10)).all() and servers() == OURS


@only_on_cuda
def test_a_step_can_be_captured_and_repeats_its_bits(device):
    model, x, graph = network(device), batch(device), torch.cuda.CUDAGraph()
    model[1].momentum = 0.1

    def step():
        return torch.autograd.grad(model(x).square().sum(), model.parameters())

    with mode("always"), torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = step()
        with torch.cuda.graph(graph, stream=side):
            got = step()
        graph.replay()
        assert all(map(torch.equal, got, expected)) and servers() == OURS


@only_on_cuda
def test_inductor_finds_the_strides_that_it_expects(device):
    model = network(device).to(memory_format=NHWC)
    with mode("off"):
        expected = outcome(model, [batch(device).requires_grad_()])
    with mode("always"):
        got = outcome(torch.compile(model), [batch(device).requires_grad_()])
        assert servers() == OURS
    assert form(got[0]) == form(expected[0])
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@only_on_cuda
def test_the_profiler_shows_our_kernels(device):
    with mode("always"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        network(device)(batch(device)).sum().backward()
        torch.cuda.synchronize()
    kernels = " ".join(event.name for event in profile.events())
    assert "tch_ops::depthwise" in kernels and "tch_ops::norm" in kernels and "cudnn" not in kernels
