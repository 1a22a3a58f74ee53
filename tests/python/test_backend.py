"""`torch.compile(model, backend="tch_ops")` against eager PyTorch."""

import copy
import subprocess
import sys

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F
import torchvision
from torch import nn

import tch_ops
from tch_ops import _backend


def rewritten(model, everything=True, **options):
    """The model with its chains rewritten, traced as for Inductor but not compiled, and the chains of each graph."""
    graphs = []

    def backend(module, inputs):
        _backend.rewrite(module, everything)
        calls = [node.args for node in module.graph.nodes if node.target is _backend._fused]
        graphs.append([(norm is not None, residual is not None, act) for _, norm, residual, act, _ in calls])
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return torch.compile(model, backend=backend, **options), graphs


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Hardswish(True))
        shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16, momentum=0.3))
        self.block = torchvision.models.resnet.BasicBlock(8, 16, 2, shortcut)
        self.head = nn.Sequential(nn.Conv2d(16, 4, 1), nn.ReLU6(True), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, x):
        return self.head(self.block(self.stem(x)))


SMALL = [(True, False, "hardswish"), (True, False, "relu"), (True, False, "none"), (True, True, "relu")]
SMALL += [(False, False, "relu6")]


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
    for x in batches:
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_training_at_many_batch_sizes_and_then_evaluation_follow_eager(memory_format, device):
    eager = Small().to(device, torch.double, memory_format=memory_format)
    compiled, graphs = rewritten(model := copy.deepcopy(eager), fullgraph=True)
    batches = [torch.randn(size, 3, 8, 10, device=device).double() for size in range(2, 14)]
    torch.testing.assert_close(train(compiled, batches), train(eager, batches))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(compiled.eval()(batches[0]), eager.eval()(batches[0]))
    with torch.no_grad():
        torch.testing.assert_close(compiled(batches[0]), eager(batches[0]))
    assert graphs == [SMALL] * 4


def test_under_autocast_the_types_are_eagers(device):
    eager, x = Small().to(device), torch.randn(8, 3, 8, 10, device=device)
    compiled, graphs = rewritten(model := copy.deepcopy(eager))
    with torch.autocast(device, torch.bfloat16):
        got, expected = compiled(x), eager(x)
    got.sum().backward()
    torch.testing.assert_close(got, expected, rtol=0, atol=0.02)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0.01)
    assert graphs == [SMALL] and all(p.grad.dtype == torch.float for p in model.parameters())


def overwrites_the_input(x, conv):
    with torch.no_grad():
        y = conv(z := x * 2)
        z[:, 0].zero_()
        y = (y + z).relu()
    return y * x


def adds_into_the_residual(x, conv):
    z = x * 2
    view = z[:, 0]
    z += conv(x)
    return view


def leaves_no_grad(x, conv):
    with torch.no_grad():
        y = conv(x)
    return F.silu(y) * x


def breaks_the_graph(x, conv):
    y = conv(x).relu()
    torch._dynamo.graph_break()
    return F.gelu(conv(y) + y)


def views_a_channels_last_result(x, conv):
    weight = conv.weight.contiguous(memory_format=torch.channels_last)
    y = F.conv2d(x, weight, padding="same").relu()
    # cuDNN has no channels-last result in f64.
    return y.view(-1) if x.is_cuda else y.permute(0, 2, 3, 1).view(-1)


@pytest.mark.parametrize(
    "function, chains",
    [
        (overwrites_the_input, []),
        (adds_into_the_residual, []),
        (leaves_no_grad, []),
        (lambda x, conv: (conv(x) + x[0]).relu(), []),
        (lambda x, conv: torch.add(conv(x), x, alpha=2), []),
        (lambda x, conv: (y := conv(x)).relu() * y, []),
        (lambda x, conv: (y := conv(x)) + y, []),
        (lambda x, conv: F.gelu(conv(x), approximate="tanh"), []),
        (lambda x, conv: F.hardtanh(conv(x), 0, 1), []),
        (lambda x, conv: conv(x[0]).relu(), []),
        (lambda x, conv: conv(x) + conv(x * 2), [(False, True, "none")]),
        (breaks_the_graph, [(False, False, "relu"), (False, True, "gelu")]),
        (views_a_channels_last_result, [(False, False, "relu")]),
    ],
)
def test_only_what_keeps_its_meaning_is_rewritten(function, chains, device):
    x, conv = torch.randn(2, 4, 5, 6, device=device).double().requires_grad_(), nn.Conv2d(4, 4, 3, padding=1)
    conv.to(device, torch.double)

    def results(function):
        y = function(x, conv)
        return y, torch.autograd.grad(y.square().sum(), [x, conv.weight], allow_unused=True)

    compiled, graphs = rewritten(function)
    torch.testing.assert_close(results(compiled), results(function))
    assert sum(graphs, []) == chains


def uses_the_norm_twice(layer, x, _):
    return layer(layer(x))


def reads_the_statistics(layer, x, _):
    return layer(x) + layer[1].running_mean.sum() + layer[1].num_batches_tracked


def reads_a_view_of_them(layer, x, view):
    return layer(x) + view.sum()


@pytest.mark.parametrize("function", [uses_the_norm_twice, reads_the_statistics, reads_a_view_of_them])
def test_running_statistics_move_before_they_are_read(function, device):
    eager, x = with_norm(nn.Conv2d(4, 4, 1)).to(device, torch.double), torch.randn(2, 4, 5, 6, device=device).double()
    (compiled, graphs), model = rewritten(function, fullgraph=True), copy.deepcopy(eager)
    got, expected = compiled(model, x, model[1].running_var[1:]), function(eager, x, eager[1].running_var[1:])
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert (True, False, "relu") in graphs[0]


def with_norm(conv):
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "layer, shape, dtype, is_rewritten",
    [
        (with_norm(nn.Conv2d(64, 256, 1, bias=False)), (2, 64, 28, 28), torch.bfloat16, True),
        (nn.Conv2d(64, 256, 1, bias=False), (2, 64, 28, 28), torch.bfloat16, False),
        (nn.Conv2d(96, 96, 7, padding="same", groups=96), (8, 96, 28, 28), torch.bfloat16, True),
        (with_norm(nn.Conv2d(512, 512, 3, padding=1, groups=8)), (8, 512, 14, 14), torch.bfloat16, False),
        (with_norm(nn.Conv2d(64, 256, 1, bias=False)), (2, 64, 28, 28), torch.double, False),
    ],
    ids=["1x1 with a norm", "1x1 alone", "7x7 depthwise alone", "wide groups", "f64"],
)
def test_only_what_gains_is_rewritten(layer, shape, dtype, is_rewritten, dynamic):
    """Calls on the CPU are then judged as on an H100."""
    torch.ops.tch_ops._route_cpu()
    torch.compiler.reset()
    eager, x = copy.deepcopy(layer).to(dtype, memory_format=torch.channels_last), torch.randn(shape, dtype=dtype)
    x = x.to(memory_format=torch.channels_last)
    compiled, graphs = rewritten(copy.deepcopy(eager), everything=False, dynamic=dynamic)
    torch.testing.assert_close(compiled(x), eager(x), rtol=0.02, atol=0.05)
    assert {len(chains) for chains in graphs} == {is_rewritten}


def pads_by_its_size(x, weight):
    return F.conv2d(x, weight, padding=x.size(2) // 8, groups=x.size(1)).relu()


def keeps_some_samples(x, weight):
    x = x[x[:, 0, 0, 0] > 0]
    torch._check(x.size(0) > 1)
    return F.conv2d(x, weight, groups=4).relu()


def adds_some_samples(x, weight):
    kept = x[x[:, 0, 0, 0] > 0]
    torch._check(kept.size(0) > 1)
    return F.conv2d(x[:1], weight, padding=1, groups=4) + kept


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("function", [pads_by_its_size, keeps_some_samples, adds_some_samples])
def test_sizes_may_vary_and_may_depend_on_values(function, everything, device):
    x, weight = torch.rand(3, 4, 9, 9, device=device) + 1, torch.randn(4, 1, 3, 3, device=device)
    compiled, graphs = rewritten(function, everything, dynamic=True, fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), function(x, weight), rtol=1e-2, atol=1e-2)
    assert len(graphs) == 1


def test_through_inductor_it_follows_eagers_loss_curve(device):
    eager = Small().to(device, torch.double)
    compiled = torch.compile(
        model := copy.deepcopy(eager), backend=_backend.compile_graph, options={"max_autotune": False}
    )
    batches = [torch.randn(4, 3, 8, 10, device=device).double() for _ in range(20)]
    with (
        tch_ops.accelerated("always"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        losses = train(compiled, batches)
    torch.testing.assert_close(losses, train(eager, batches))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert losses[-1] < losses[0] / 2 and "tch_ops::batch_norm_act" in {event.name for event in profile.events()}


def test_torch_finds_the_backend_by_its_name():
    script = "import torch; assert torch._dynamo.lookup_backend('tch_ops').__name__ == 'compile_graph'"
    subprocess.run([sys.executable, "-c", script], check=True)
