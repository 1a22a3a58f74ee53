"""Runs the same code with and without acceleration."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

ops = torch.ops.tch_ops
# A few roundings, as a share of the largest value.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@contextlib.contextmanager
def mode(name, tf32=False):
    """Calls on the CPU are routed too, to our CPU paths."""
    ops._route_cpu()
    ops.reset_acceleration_report()
    ops.set_acceleration(name)
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            yield
    finally:
        ops.set_acceleration("off")


def rows():
    """Each row of the report, as its pass, server and reason."""
    return [tuple(line.split("\t")[1:4]) for line in ops._acceleration_rows().splitlines()]


def servers():
    return {server for _, server, _ in rows()}


def copied(tensor, dtype=None):
    """A leaf with the same strides and offset."""
    storage = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    copy = storage.to(dtype or tensor.dtype, copy=True).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )
    return copy.detach().requires_grad_(tensor.requires_grad)


def outcome(function, arguments, dtype=None):
    """The outputs, the gradients, and the arguments afterwards."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: copied(tensor, dtype), arguments)
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    outputs = tree_leaves(function(*arguments))
    if outputs[0] is None or not outputs[0].requires_grad:
        return outputs + tensors
    # Eighths are exact in every type.
    incoming = torch.randint(-8, 9, outputs[0].shape, generator=torch.Generator().manual_seed(0)) / 8
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return outputs + [*torch.autograd.grad(outputs[0], leaves, incoming.to(outputs[0]), allow_unused=True)] + tensors


def form(tensor):
    """On the CPU libtorch follows other rules for strides than the routes, which copy those for CUDA."""
    return None if tensor is None else (tensor.dtype, tensor.shape, tensor.stride() if tensor.is_cuda else None)


def assert_unchanged(function, *arguments):
    """`always` gives libtorch's error, or its forms and values as near to f64. Returns the servers."""
    with mode("off"):
        try:
            expected = outcome(function, arguments)
        except Exception as error:
            expected = error
    with mode("always"):
        try:
            got = outcome(function, arguments)
        except Exception as error:
            got = error
        served = servers()
        assert not [reason for *_, reason in rows() if "failed" in reason]
    if isinstance(expected, Exception) or isinstance(got, Exception):
        assert repr(got) == repr(expected), (got, expected)
        return served
    assert [*map(form, got)] == [*map(form, expected)]
    with mode("off"):
        exact = outcome(function, arguments, torch.float64)
    for ours, theirs, right in zip(got, expected, exact, strict=True):
        if ours is not None and ours.numel():
            assert torch.equal(ours.isnan(), theirs.isnan())
            distance, own, scale = (t.nan_to_num().abs().max() for t in (ours - right, theirs - right, right))
            assert distance <= 2 * own + TOLERANCES[ours.dtype] * scale.clamp(min=1)
    return served
