"""`tch_ops.functional` has every operator, with PyTorch's conventions."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tch_ops import functional

SCHEMAS = [
    schema
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("tch_ops::") and "::_" not in schema.name and "acceleration" not in schema.name
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: f"{schema.name[9:]}.{schema.overload_name}")
def test_each_operator_has_a_function_with_its_arguments_and_defaults(schema):
    function = getattr(functional, schema.name.removeprefix("tch_ops::"))
    parameters = inspect.signature(function).parameters
    assert function.__doc__ and torch.jit.script(function)
    positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
    assert [*parameters][: len(positional)] == positional
    for argument in schema.arguments:
        default = parameters[argument.name].default
        assert not argument.has_default_value() or argument.default_value in (default, [default], [default] * 2)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("form", [lambda function: function, torch.jit.script], ids=["eager", "scripted"])
@pytest.mark.parametrize(
    "window",
    [
        {"stride": 2, "padding": 1},
        {"stride": (2, 1), "padding": [0, 3], "dilation": (1, 2)},
        {"padding": "valid"},
        {"padding": "same"},
        {"padding": "same", "dilation": (2, 3)},
        {"padding": "same", "dilation": 2},
    ],
    ids=str,
)
def test_a_window_means_what_it_does_in_pytorch(window, form, device):
    x, weight, bias = (torch.randn(shape, device=device).double() for shape in [(2, 3, 9, 12), (6, 1, 3, 4), (6,)])
    expected = F.conv2d(x, weight, bias, groups=3, **window)
    torch.testing.assert_close(form(functional.conv2d)(x, weight, bias, groups=3, **window), expected)
    torch.testing.assert_close(form(functional.depthwise_conv2d)(x, weight, bias, **window), expected)
    torch.testing.assert_close(form(functional.conv)(x, weight, bias, groups=3, **window), expected)
    columns = form(functional.im2col)(x, (3, 4), **window).repeat_interleave(2, 1)
    torch.testing.assert_close((columns * weight[:, 0, :, :, None, None]).sum((2, 3)) + bias[:, None, None], expected)


@pytest.mark.parametrize(
    "form",
    [lambda f: f, torch.jit.script, torch.compile(backend="aot_eager", fullgraph=True)],
    ids=["eager", "script", "compile"],
)
def test_an_expression_takes_masks_and_bytes(form, device):
    image, weight = torch.randint(256, (4, 5), device=device).byte(), torch.randn(5, device=device, requires_grad=True)
    inputs, expected = [image, image > 99, weight], image / 255 * (image > 99) * weight
    torch.testing.assert_close(form(functional.map)("a / 255 * b * c", inputs, torch.half), expected.half())
    total = form(functional.map_reduce)("a / 255 * b * c", inputs, "sum", dtype=torch.float)
    torch.testing.assert_close(torch.autograd.grad(total, weight), torch.autograd.grad(expected.sum(), weight))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_of_any_rank_are_pytorchs(rank, device):
    x, weight = (torch.randn(shape, device=device).double() for shape in [(2, 4, *[7] * rank), (4, 2, *[4] * rank)])
    y = getattr(F, f"conv{rank}d")(x, weight, padding="same", groups=2)
    got = functional.conv(x, weight, padding="same", groups=2, residual=x, activation="hardswish")
    torch.testing.assert_close(got, F.hardswish(y + x))
    got = functional.conv_batch_norm(x, weight, padding="same", groups=2, activation="relu6")[0]
    torch.testing.assert_close(got, F.relu6(F.batch_norm(y, None, None, training=True)))
    window = {"stride": 3, "padding": 1, "output_padding": 2, "dilation": 2, "groups": 2}
    expected = getattr(F, f"conv_transpose{rank}d")(x, weight, **window)
    torch.testing.assert_close(functional.conv_transpose(x, weight, **window), expected)


def test_other_spellings_of_sizes():
    x = torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(functional.sum(x, np.int64(1)), x.sum(1))
    torch.testing.assert_close(functional.amax(x, (0, 1, 2, 3), True), x.amax((0, 1, 2, 3), True))
    torch.testing.assert_close(functional.map_reduce("a * b", (x, x), "mean"), x.square().mean())
    out = torch.empty(2, 3, 1, 1, 4, 5)
    assert functional.im2col(x, 1, out=out) is out
    torch.testing.assert_close(functional.col2im(out, x.shape[2:]), x)


@pytest.mark.parametrize(
    "window, message",
    [
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"padding": "full"}, "'valid' or 'same', got 'full'"),
        ({"padding": "same", "dilation": (1, 1, 1)}, "dilation"),
        ({"stride": (1, 1, 1)}, "stride"),
    ],
)
def test_a_bad_window_is_named(window, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        functional.conv2d(torch.ones(1, 1, 5, 5), torch.ones(1, 1, 3, 3), **window)
