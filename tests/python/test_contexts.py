"""Operators on a share of a card, and the caller's device and context."""

import contextlib
import ctypes

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

ops = torch.ops.tch_ops
pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@contextlib.contextmanager
def on_16_sms(how):
    green = GreenContext.create(16, 0)
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if how == "context":
            # Autograd's own thread would be in the primary context, whose default stream is another.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            green.set_context()
            stack.callback(green.pop_context)
        else:
            stack.enter_context(torch.cuda.stream(green.Stream()))
        yield
        torch.cuda.current_stream().synchronize()


def normalise(x, weight):
    return ops.batch_norm(x, weight, None)[0]


def normalise_by_torch(x, weight):
    return torch.nn.functional.batch_norm(x, None, None, weight, training=True)


CASES = {
    "batch_norm_resident": ((64, 4, 112, 112), (4,), normalise, normalise_by_torch),
    "batch_norm_small_splits": ((32, 64, 56, 56), (64,), normalise, normalise_by_torch),
    "batch_norm_columns": ((8192, 256), (256,), normalise, normalise_by_torch),
    "conv2d": ((8, 32, 30, 30), (32, 32, 3, 3), ops.conv2d, torch.conv2d),
    "matmul": ((1024, 512), (512, 768), ops.matmul, torch.matmul),
    "map": ((512, 512), (512,), lambda a, b: ops.map("sin(a) * b + 1", [a, b]), lambda a, b: a.sin() * b + 1),
}


def with_gradients(function, inputs, incoming):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, incoming)


@pytest.mark.parametrize("how", ["context", "stream"])
@pytest.mark.parametrize("name", CASES)
def test_a_green_context_runs_it(name, how, device):
    *shapes, ours, reference = CASES[name]
    inputs = [torch.randn(shape, device=device, dtype=torch.float16) for shape in shapes]
    incoming = torch.randn_like(reference(*inputs))
    expected = with_gradients(reference, [tensor.double() for tensor in inputs], incoming.double())
    with on_16_sms(how):
        before = current_context()
        results = with_gradients(ours, inputs, incoming)
        assert current_context() == before
    # The whole card must not inherit what was chosen for its share.
    for got, exact in zip(results + with_gradients(ours, inputs, incoming), expected * 2, strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=0, atol=2e-3 * exact.abs().max().item())
