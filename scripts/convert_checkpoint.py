#!/usr/bin/env python3
"""Converts a PyTorch checkpoint to safetensors, which tch loads.

It reads the zip and the older format, saved on any device, and runs no code from the file. The weights may lie
under `state_dict` or `net`; a `module.` prefix is removed.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file


def read_weights(source: Path) -> dict[str, torch.Tensor]:
    try:
        stored = torch.load(source, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:  # a broken pickle can raise anything
        raise ValueError(f"it is no PyTorch checkpoint of plain weights ({type(error).__name__})") from error
    while isinstance(stored, Mapping):
        inner = next((stored[key] for key in ("state_dict", "net") if isinstance(stored.get(key), Mapping)), None)
        if inner is None:
            break
        stored = inner
    if not isinstance(stored, Mapping) or not any(map(torch.is_tensor, stored.values())):
        raise ValueError("it has no tensors at its top, or under `state_dict` or `net`")

    weights: dict[str, torch.Tensor] = {}
    for key, value in stored.items():
        name = str(key).removeprefix("module.")
        if not torch.is_tensor(value):
            print(f"leaving out `{key}`, which is no tensor", file=sys.stderr)
        elif name in weights:
            raise ValueError(f"it has both `{name}` and `module.{name}`")
        else:
            # safetensors takes neither views nor shared memory.
            weights[name] = value.detach().clone(memory_format=torch.contiguous_format)
    return weights


def convert(source: Path, target: Path) -> int:
    """Returns the number of tensors. The target is replaced whole or not at all."""
    if target.exists() and target.samefile(source):
        raise ValueError("the result would replace it")
    weights = read_weights(source)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        save_file(weights, Path(folder, "weights"))
        os.replace(Path(folder, "weights"), target)
    return len(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="default: the same name, ending in .safetensors")
    args = parser.parse_args()
    target = args.output or args.checkpoint.with_suffix(".safetensors")
    try:
        print(f"wrote {convert(args.checkpoint, target)} tensors to {target}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot convert {args.checkpoint} to {target}: {error}")


if __name__ == "__main__":
    main()
