"""Saves networks of timm as TorchScript, for `cargo bench --bench inference`.

NAME.pt is the traced network in f16 and channels-last, and NAME.optimized.pt the same after `optimize_for_inference`.
"""

import argparse
from pathlib import Path

import torch
from layers import create_network
from time_networks import enliven

NETWORKS = ["resnet50", "mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny"]


def save(name: str, folder: Path, device: str) -> None:
    model, x = create_network(name).to(device), torch.randn(8, 3, 224, 224, device=device)
    enliven(model, x)
    model.eval().to(torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    traced = torch.jit.trace(model, x[:1].to(torch.float16, memory_format=torch.channels_last))  # type: ignore[no-untyped-call]
    traced.save(folder / f"{name}.pt")
    torch.jit.optimize_for_inference(traced).save(folder / f"{name}.optimized.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for name in args.networks:
            save(name, args.folder, args.device)


if __name__ == "__main__":
    main()
