"""Trains a small network in Python, and saves it as TorchScript for main.rs."""

import argparse
from pathlib import Path

import torch


class Sharpener(torch.nn.Module):
    """Adds a learned correction to each channel of a picture."""

    def __init__(self) -> None:
        super().__init__()
        self.spread = torch.nn.Parameter(torch.randn(8, 1, 3, 3) / 3)
        self.gather = torch.nn.Parameter(torch.zeros(1, 16, 3, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        planes = x.flatten(0, 1).unsqueeze(1)
        features = torch.ops.tch_ops.ncrelu(torch.ops.tch_ops.msd_conv(planes, self.spread, None, 1, False))
        correction: torch.Tensor = torch.ops.tch_ops.msd_conv(features, self.gather, None, 1, False)
        return x + correction.view_as(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="where to save it")
    parser.add_argument("--library", type=Path, default="target/release/libtch_ops.so", help="default: %(default)s")
    args = parser.parse_args()
    if not args.library.is_file():
        parser.error(f"there is no {args.library}; `cargo build --release` makes it")
    if not args.model.parent.is_dir():
        parser.error(f"there is no folder {args.model.parent}")
    torch.ops.load_library(args.library)  # type: ignore[no-untyped-call]

    torch.manual_seed(0)
    sharp = torch.nn.functional.interpolate(torch.rand(8, 1, 12, 12), scale_factor=5)
    blurred = torch.nn.functional.avg_pool2d(sharp, 3, 1, 1, count_include_pad=False)
    model = Sharpener()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(201):
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(model(blurred), sharp)
        torch.autograd.backward(loss)
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.5f}")
    torch.jit.save(torch.jit.script(model), args.model)
    print(f"wrote {args.model}")


if __name__ == "__main__":
    main()
