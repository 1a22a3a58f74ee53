"""MSD networks for regression and segmentation, with the normalisation of their data built in."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ._check import at_least
from ._msd import DILATIONS, MsdNetwork


class _Scaling(nn.Module):
    """A frozen 1x1 convolution that normalises channels, or undoes that. It starts as the identity."""

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.eye(channels).view(channels, channels, *[1] * dimensions))
        self.register_buffer("bias", torch.zeros(channels))

    def check(self, name: str, x: Tensor) -> None:
        rank, channels = self.weight.dim(), self.bias.size(0)
        if not torch.jit.is_tracing() and (x.dim() != rank or x.size(1) != channels):  # type: ignore[no-untyped-call]
            raise ValueError(f"{name}: expected {rank} axes and {channels} channels, got {list(x.shape)}")

    def set(self, factors: Tensor, offsets: Tensor) -> None:
        self.weight.copy_(factors.diag().view_as(self.weight))
        self.bias.copy_(offsets)

    def forward(self, x: Tensor) -> Tensor:
        self.check("x", x)
        # Not a convolution, which TF32 or autocast would round before a large mean is taken off.
        return (x.unsqueeze(1) * self.weight).sum(2) + self.bias.view([-1] + [1] * (x.dim() - 2))


class _Moments:
    """Each channel's mean and deviation, over batches."""

    def __init__(self, name: str, scaling: _Scaling) -> None:
        self.name, self.scaling, self.batches = name, scaling, list[Tensor]()

    def add(self, batch: Tensor) -> None:
        self.scaling.check(self.name, batch)
        if batch.numel():
            rows = batch.detach().transpose(0, 1).flatten(1).double()
            var, mean = torch.var_mean(rows, 1, correction=0)
            self.batches.append(torch.stack([torch.full_like(mean, rows.shape[1]), mean, var]).cpu())

    def finish(self) -> tuple[Tensor, Tensor]:
        if not self.batches:
            raise ValueError("batches: expected some data, got none")
        counts, means, variances = torch.stack(self.batches, 1)
        shares = counts / counts.sum(0)
        # From the first mean, so that a constant channel has a deviation of exactly 0. That one is only shifted.
        mean = means[0] + (shares * (means - means[0])).sum(0)
        deviation = (shares * (variances + (means - mean).square())).sum(0).sqrt()
        if not deviation.isfinite().all():
            raise ValueError(f"{self.name}: expected finite values, got NaN or infinity")
        return mean, deviation.masked_fill(deviation == 0, 1)


class MsdRegression(nn.Sequential):
    """An `MsdNetwork` between two frozen scalings, so that it learns on normalised data."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        depth: int = 100,
        width: int = 1,
        dilations: Sequence[int] = DILATIONS,
        dimensions: int = 2,
    ) -> None:
        network = MsdNetwork(
            in_channels, out_channels, depth=depth, width=width, dilations=dilations, dimensions=dimensions
        )
        super().__init__(_Scaling(in_channels, dimensions), network, _Scaling(out_channels, dimensions))

    def fit_normalisation(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fits both scalings to pairs of inputs and targets. Call it once, before training."""
        scale_in, scale_out = (layer for layer in self if isinstance(layer, _Scaling))
        inputs, targets = _Moments("x", scale_in), _Moments("target", scale_out)
        for x, target in batches:
            inputs.add(x)
            targets.add(target)
        (mean, deviation), (target_mean, target_deviation) = inputs.finish(), targets.finish()
        scale_in.set(1 / deviation, -mean / deviation)
        scale_out.set(target_deviation, target_mean)


class MsdSegmentation(nn.Sequential):
    """A frozen scaling and an `MsdNetwork`. It gives each label's log-probability, for `nll_loss`."""

    def __init__(
        self,
        in_channels: int,
        labels: int,
        *,
        depth: int = 100,
        width: int = 1,
        dilations: Sequence[int] = DILATIONS,
        dimensions: int = 2,
    ) -> None:
        at_least(2, labels=labels)
        network = MsdNetwork(in_channels, labels, depth=depth, width=width, dilations=dilations, dimensions=dimensions)
        super().__init__(_Scaling(in_channels, dimensions), nn.Sequential(network, nn.LogSoftmax(1)))

    def fit_normalisation(self, batches: Iterable[Tensor]) -> None:
        """Fits the scaling to inputs. Call it once, before training."""
        (scale_in,) = (layer for layer in self if isinstance(layer, _Scaling))
        inputs = _Moments("x", scale_in)
        for x in batches:
            inputs.add(x)
        mean, deviation = inputs.finish()
        scale_in.set(1 / deviation, -mean / deviation)
