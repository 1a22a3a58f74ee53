"""Fails if a folder of src or csrc uses one that comes after it in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ORDERS = {
    "src": [
        "error",
        "sys",
        "dispatch",
        "autograd",
        "cuda",
        "testing",
        "optim",
        "tensor",
        "expression",
        "kernels",
        "ops",
        "nn",
        "accelerate",
    ],
    "csrc": ["abi", "bridge", "ptx", "common", "epilogue", "kernels"],
}
# What lib.rs exports from the first folder and from the operators' one.
ERRORS = {"Error", "Result"}


def used_folders(root: str, text: str) -> Iterator[str]:
    if root == "csrc":
        yield from re.findall(r'#include "(\w+)/', text)
        return
    code = re.sub(r"//.*", "", text)
    for path in re.findall(r"crate::(\{[^}]*\}|\w+)", code):
        for name in re.findall(r"\w+", path):
            yield "error" if name in ERRORS else name if name in ORDERS[root] else "ops"


def faults(top: Path) -> Iterator[str]:
    for root, order in ORDERS.items():
        for rank, folder in enumerate(order):
            for path in sorted((top / root / folder).rglob("*.*")):
                for used in sorted(set(used_folders(root, path.read_text())) - set(order[: rank + 1])):
                    yield f"{path.relative_to(top)} uses {used}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
