"""Every operator under PyTorch's own checks, export and compiler."""

import functools

import pytest
import torch
import torch._dynamo.testing
import torch.utils.checkpoint
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

ops = torch.ops.tch_ops

# Each gives the operator and its arguments, from a batch size and a maker of random tensors.
CASES = {
    "msd_conv": lambda n, t: (ops.msd_conv.default, (t(n, 3, 5, 8), t(2, 3, 3, 3), t(2), 2)),
    "msd_conv_3d": lambda n, t: (ops.msd_conv.default, (t(n, 1, 3, 4, 5), t(2, 1, 3, 3, 3), None, 1, False)),
    "msd_block": lambda n, t: (ops.msd_block.default, (t(n, 1, 6, 5), [t(2, 1, 3, 3), t(1, 3, 3, 3)], t(3), [1, 3])),
    "ncrelu": lambda n, t: (ops.ncrelu.default, (t(n, 3, 4, 5),)),
    "ncrelu_channels_last": lambda n, t: (ops.ncrelu.default, (leaf(t(n, 4, 5, 3).movedim(-1, 1)),)),
    "im2col": lambda n, t: (ops.im2col.default, (t(n, 2, 6, 5), [3, 2], [2, 1], [1, 0])),
    "col2im": lambda n, t: (ops.col2im.default, (t(n, 2, 3, 2, 3, 4), [6, 5], [2, 1], [1, 0])),
    "depthwise": lambda n, t: (ops.depthwise_conv2d.default, (t(n, 2, 6, 5), t(4, 1, 3, 3), t(4), [2, 1], [1, 1])),
    "conv2d": lambda n, t: (ops.conv2d.default, (t(n, 4, 6, 5), t(6, 2, 3, 3), t(6), [2, 1], [1, 1], [1, 1], 2, True)),
    "conv_1d": lambda n, t: (ops.conv.default, (t(n, 4, 9), t(6, 2, 3), t(6), [2], [1], [1], 2, None, "silu")),
    "conv_3d": lambda n, t: (ops.conv.default, (t(n, 3, 4, 5, 3), t(2, 3, 2, 3, 2), t(2), [1, 2, 1])),
    "conv_3d_depthwise": lambda n, t: (
        ops.conv.default,
        (t(n, 2, 4, 5, 3), t(4, 1, 2, 3, 2), None, [1], [1], [1], 2),
    ),
    "conv_transpose": lambda n, t: (ops.conv_transpose.default, (t(n, 3, 4, 5), t(3, 2, 3, 3), t(2), [2], [1], [1])),
    "conv_transpose_3d_depthwise": lambda n, t: (
        ops.conv_transpose.default,
        (t(n, 2, 3, 2, 4), t(2, 2, 2, 3, 2), None, [2], [0], [0], [1], 2),
    ),
    "conv_batch_norm": lambda n, t: (ops.conv_batch_norm.default, (t(n, 3, 6, 5), t(4, 3, 3, 3), t(4), t(4))),
    "batch_norm_act": lambda n, t: (
        ops.batch_norm_act.default,
        (t(n, 3, 4), t(3), t(3), t(3), leaf(t(3).exp()), 1e-3, 1, None, "gelu"),
    ),
    "layer_norm": lambda n, t: (ops.layer_norm.default, (t(n, 6, 5), t(6), t(6), 1e-3, 1)),
    "group_norm": lambda n, t: (ops.group_norm.default, (t(n, 6, 5), 2, t(6), t(6), 1e-3, "silu")),
    "shift": lambda n, t: (ops.shift.default, (t(n, 3, 4, 5), shifts(t), [1, 0])),
    "shift_conv2d": lambda n, t: (ops.shift_conv2d.default, (t(n, 3, 4, 5), t(2, 3), t(2), shifts(t), [2, 1])),
    "matmul": lambda n, t: (ops.matmul.default, (t(n, 3, 4), t(4, 5))),
    "matmul_broadcast": lambda n, t: (ops.matmul.default, (t(n, 2, 3, 4), t(2, 4, 5))),
    "matmul_vector": lambda n, t: (ops.matmul.default, (t(n, 4), t(4))),
    **{
        name: lambda n, t, name=name: (getattr(ops, name).default, (leaf(t(n, 3).exp()),))
        for name in ["relu", "log", "exp"]
    },
    **{
        name: lambda n, t, name=name: (getattr(ops, name).default, (leaf(t(n, 3, 1).exp()), t(4)))
        for name in ["add", "sub", "mul", "pow"]
    },
    "mul_scalar": lambda n, t: (ops.mul.default, (t(n, 3), leaf(torch.tensor(2.0, dtype=torch.bfloat16)))),
    "sum": lambda n, t: (ops.sum.default, (t(n, 3, 4), [0, 2])),
    "amax": lambda n, t: (ops.amax.default, (t(n, 3, 4), [1], True)),
    "reshape": lambda n, t: (ops.reshape.default, (t(n, 3, 4), [-1, 12])),
    "permute": lambda n, t: (ops.permute.default, (t(n, 3, 4), [2, 0, 1])),
    "slice": lambda n, t: (ops.slice.default, (t(n, 3), [-1, 1], [2, 5])),
    "map": lambda n, t: (ops.map.default, ("a * tanh(b)", [t(n, 3), t(3)])),
    "map_reduce": lambda n, t: (ops.map_reduce.default, ("a * tanh(b)", [t(n, 3), t(3)], "mean", [0])),
    "irnn": lambda n, t: (ops.irnn.default, (t(n, 2, 3, 5), t(4, 2), t(4, 2))),
    "batch_norm": lambda n, t: (ops.batch_norm.default, (t(n, 3, 4, 5), t(3), t(3), 1e-3, 1, None, True)),
    "batch_norm_relu6": lambda n, t: (ops.batch_norm_relu6.default, (t(n, 3, 4, 5), t(3), t(3))),
    "batch_norm_eval_relu6": lambda n, t: (
        ops.batch_norm_eval_relu6.default,
        (t(n, 3), None, t(3), t(3), leaf(t(3).exp())),
    ),
    "batch_norm_eval": lambda n, t: (ops.batch_norm_eval.default, (t(n, 3, 4), t(3), None, t(3), leaf(t(3).exp()))),
}
# Likewise, and then the tensor to write into.
OUT_CASES = {
    "msd_conv": lambda n, t: (ops.msd_conv.out, (t(n, 3, 5, 8), t(2, 3, 3, 3), None, 2), t(n, 2, 5, 8)),
    "im2col": lambda n, t: (ops.im2col.out, (t(n, 2, 4, 4), [3, 3]), t(n, 2, 3, 3, 2, 2)),
    "col2im": lambda n, t: (ops.col2im.out, (t(n, 2, 3, 3, 2, 2),), t(n, 2, 4, 4)),
}


def leaf(tensor):
    return tensor.detach().requires_grad_()


def shifts(t):
    return t(3, 2).detach().round().long()


def make(name, batch, device):
    return CASES[name](batch, lambda *shape: torch.randn(shape, device=device, requires_grad=True))


def make_out(name, batch, device):
    return OUT_CASES[name](batch, lambda *shape: torch.randn(shape, device=device))


def tensors(arguments):
    return [value for value in tree_leaves(arguments) if torch.is_tensor(value)]


def with_gradients(function, arguments):
    y = tree_leaves(function(*arguments))[0]
    leaves = [tensor for tensor in tensors(arguments) if tensor.requires_grad]
    return y, torch.autograd.grad(y, leaves, torch.ones_like(y).cumsum(-1), allow_unused=True)


def scripted(operator, count, *keywords):
    given = [a for i, a in enumerate(operator._schema.arguments) if i < count or a.name in keywords]
    typed = ", ".join(f"{a.name}: {a.type.annotation_str}" for a in given)
    passed = ", ".join(f"{a.name}={a.name}" for a in given)
    return torch.jit.CompilationUnit(
        f"def call({typed}):\n  return torch.ops.{operator.overloadpacket}({passed})\n"
    ).call


class OnFirst(torch.nn.Module):
    """The operator as a function of its first tensor."""

    def __init__(self, operator, arguments):
        super().__init__()
        first, constants = tensors(arguments)[0], {id(t): t.detach() for t in tensors(arguments)}
        leaves, structure = tree_flatten(arguments)
        fixed = [None if value is first else [constants.get(id(value), value)] for value in leaves]
        self.call = lambda x: operator(*structure.unflatten([x if value is None else value[0] for value in fixed]))

    def forward(self, x):
        return self.call(x)


def test_every_public_operator_has_a_case():
    """The `.dtype` overloads take a keyword, and have tests of their own."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tch_ops::")}
    covered = {make(name, 2, "cpu")[0].name() for name in CASES}
    covered |= {make_out(name, 2, "cpu")[0].name() for name in OUT_CASES}
    assert {name for name in names if not any(part in name for part in ["::_", ".dtype", "acceleration"])} == covered


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name, device):
    assert set(torch.library.opcheck(*make(name, 2, device)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("operator, more", [(ops.map.dtype, ()), (ops.map_reduce.dtype, ("mean", [0]))])
def test_opcheck_of_dtype_overloads(operator, more, device):
    inputs = [torch.randint(9, (4, 3), device=device), torch.randn(3, device=device, requires_grad=True)]
    results = torch.library.opcheck(operator, ("a * tanh(b)", inputs, *more), {"dtype": torch.float64})
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OUT_CASES)
def test_opcheck_of_out_overloads(name, device):
    operator, arguments, out = make_out(name, 2, device)
    assert set(torch.library.opcheck(operator, arguments, {"out": out}).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CASES)
def test_torchscript_calls_it_at_any_batch_size(name, device):
    operator, arguments = make(name, 2, device)
    call = scripted(operator, len(arguments))
    for batch in (2, 7, 3):
        arguments = make(name, batch, device)[1]
        torch.testing.assert_close(with_gradients(call, arguments), with_gradients(operator, arguments))


@pytest.mark.parametrize("name", CASES)
def test_export_keeps_the_batch_dynamic(name, device):
    operator, arguments = make(name, 4, device)
    module, x = OnFirst(operator, arguments), tensors(arguments)[0]
    program = torch.export.export(module, (x.detach(),), dynamic_shapes=({0: torch.export.Dim("batch", min=2)},))
    for batch in (2, 7):
        other = tensors(make(name, batch, device)[1])[0].detach()
        torch.testing.assert_close(program.module()(other), module(other), rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_compile_serves_twelve_batch_sizes_with_two_graphs(name, device):
    operator = make(name, 2, device)[0]
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *arguments: operator(*arguments), fullgraph=True, backend=counter)
    for batch in range(2, 14):
        arguments = make(name, batch, device)[1]
        torch.testing.assert_close(with_gradients(compiled, arguments), with_gradients(operator, arguments))
    assert counter.frame_count == 2


@pytest.mark.parametrize("name", OUT_CASES)
def test_out_overloads_are_scripted_exported_and_compiled(name, device):
    operator, (x, *rest), out = make_out(name, 4, device)

    class Into(torch.nn.Module):
        def forward(self, x, out):
            operator(x, *rest, out=out)

    script, batch = scripted(operator, 1 + len(rest), "out"), {0: torch.export.Dim("batch", min=2)}
    forms = [
        lambda x, out: script(x, *rest, out),
        torch.export.export(Into(), (x, out), dynamic_shapes=(batch, batch)).module(),
        torch.compile(Into(), fullgraph=True, backend="aot_eager"),
    ]
    for batch in range(2, 14):
        for form in forms:
            _, (x, *_), out = make_out(name, batch, device)
            form(x, out)
            assert torch.equal(out, operator.overloadpacket.default(x, *rest))


@pytest.mark.parametrize("name", OUT_CASES)
@pytest.mark.parametrize("negated", ["out", "x", "both"])
def test_out_overloads_take_negated_views(name, negated, device):
    operator, (x, *rest), out = make_out(name, 2, device)
    x = torch._neg_view(x) if negated != "out" else x
    out = torch._neg_view(out) if negated != "x" else out
    operator(x, *rest, out=out)
    assert torch.equal(out, operator.overloadpacket.default(x.resolve_neg(), *rest))
    with pytest.raises(RuntimeError, match="tch_ops::.*`out`.*Complex"):
        operator(x, *rest, out=out.to(torch.complex64).conj())


@pytest.mark.parametrize("name", CASES)
def test_func_grad_and_vmap_give_per_sample_gradients(name, device):
    operator, arguments = make(name, 2, device)
    leaves, structure = tree_flatten(arguments)
    places = [i for i, value in enumerate(leaves) if torch.is_tensor(value) and value.requires_grad]

    def loss(*inputs):
        given = dict(zip(places, inputs, strict=True))
        y = operator(*structure.unflatten([given.get(i, value) for i, value in enumerate(leaves)]))
        return tree_leaves(y)[0].sin().sum()

    x, *rest = [leaves[i].detach() for i in places]
    samples = torch.stack([x, x.flip(-1), x / 2], 1)
    gradients = torch.func.grad(loss, argnums=tuple(range(len(places))))
    per_sample = torch.func.vmap(gradients, in_dims=(1, *[None] * len(rest)))
    for i, got in enumerate(zip(*per_sample(samples, *rest), strict=True)):
        inputs = [leaf(tensor) for tensor in (samples[:, i], *rest)]
        torch.testing.assert_close(got, torch.autograd.grad(loss(*inputs), inputs))


def test_func_transforms_nest(device):
    x, weight = torch.randn(2, 3, 2, 5, 4, device=device).double(), torch.randn(3, 2, 3, 3, device=device).double()

    def results(conv2d):
        def loss(weight, x):
            return conv2d(x, weight).sin().sum()

        over_samples = torch.func.vmap(torch.func.vmap(conv2d, (0, None)), (0, None))
        return [
            over_samples(x, weight),
            torch.func.grad(lambda w: torch.func.grad(loss)(w, x[0]).square().sum())(weight),
            torch.func.grad(lambda w: over_samples(x, w).square().sum())(weight),
            torch.func.jacrev(conv2d)(x[0, 0], weight),
            torch.func.vmap(lambda w: torch.func.vmap(lambda s: s * conv2d(x[0], w))(x[0, :, 0, 0, 0]))(
                torch.stack([weight, -weight])
            ),
        ]

    torch.testing.assert_close(results(ops.conv2d), results(torch.conv2d))
    assert torch.func.vmap(ops.conv2d, (0, None))(x[:0], weight).shape == (0, 3, 3, 3, 2)


def test_an_image_without_a_batch_axis_passes_opcheck_and_keeps_its_layout(device):
    x, weight = leaf(torch.randn(5, 6, 4, device=device).movedim(-1, 0)), leaf(torch.randn(4, 1, 3, 3, device=device))
    assert set(torch.library.opcheck(ops.depthwise_conv2d.default, (x, weight)).values()) == {"SUCCESS"}
    assert ops.depthwise_conv2d(x, weight).stride() == (1, 16, 4)


def test_forward_mode_is_an_error(device):
    operator, (x, *rest) = make("msd_conv", 2, device)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        operator(torch.autograd.forward_ad.make_dual(x, x), *rest)


def test_inference_mode(device):
    operator, arguments = make("msd_block", 2, device)
    with torch.inference_mode():
        y = operator(*tree_map_only(torch.Tensor, torch.clone, arguments))
    assert torch.equal(y, operator(*arguments))


def test_out_of_memory_keeps_its_type(device):
    x = torch.ones(1, device=device).expand(1 << 28, 1, 1024, 1024)
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError, match="memory"):
        ops.msd_conv(x, torch.ones(1, 1, 3, 3, device=device), None, 1)


def test_checkpointing_and_saved_tensor_hooks_see_what_is_saved(device):
    operator, arguments = make("conv2d", 2, device)
    expected, packed = with_gradients(operator, arguments), []
    recomputed = functools.partial(torch.utils.checkpoint.checkpoint, operator, use_reentrant=False)
    torch.testing.assert_close(with_gradients(recomputed, arguments), expected)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
        hooked = with_gradients(operator, arguments)
    torch.testing.assert_close(hooked, expected)
    assert packed == [arguments[0].shape, arguments[1].shape, expected[0].shape]


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_layer_norms_saved_tensors_may_come_back_in_another_layout(dim, device):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last).requires_grad_()
    grad = torch.randn_like(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        y = ops.layer_norm(x, None, None, 1e-5, dim)
    expected = torch.nn.functional.layer_norm(x.movedim(dim, -1), [x.shape[dim]]).movedim(-1, dim)
    torch.testing.assert_close(torch.autograd.grad(y, x, grad), torch.autograd.grad(expected, x, grad))
