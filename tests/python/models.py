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
