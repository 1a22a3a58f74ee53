"""Models that the tests script, export and compile."""

import torch


class MsdNetwork(torch.nn.Module):
    def __init__(self, inputs, outputs, depth):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(1, inputs + i, 3, 3) * 0.3 for i in range(depth))
        self.bias = torch.nn.Parameter(torch.randn(depth) * 0.1)
        self.mix = torch.nn.Parameter(torch.randn(outputs, inputs + depth) * 0.3)
        self.offset = torch.nn.Parameter(torch.randn(outputs) * 0.1)
        self.dilations = list(range(1, depth + 1))

    def forward(self, x):
        weights = [weight for weight in self.weights]  # noqa: C416  TorchScript has no list(ParameterList)
        channels = torch.ops.tch_ops.msd_block(x, weights, self.bias, self.dilations)
        return torch.einsum("oc,nchw->nohw", self.mix, channels) + self.offset[:, None, None]


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Parameter(torch.randn(6, 2, 3, 3) * 0.3)
        self.bias = torch.nn.Parameter(torch.randn(6) * 0.1)
        self.mix = torch.nn.Parameter(torch.randn(5, 6) * 0.3)
        self.head = torch.nn.Parameter(torch.randn(5, 3) * 0.3)
        self.register_buffer("shifts", torch.randint(-2, 3, (6, 2)))

    def forward(self, x):
        x = torch.ops.tch_ops.conv2d(x, self.filters, self.bias, [1, 1], [1, 1], groups=2, relu=True)
        x = torch.ops.tch_ops.shift(x, self.shifts, [1, 1])
        x = torch.ops.tch_ops.shift_conv2d(x, self.mix, None, self.shifts, [2, 2])
        return torch.ops.tch_ops.matmul(x.movedim(1, -1), self.head)
