"""Loads the Rust library, which registers `torch.ops.tch_ops`."""

import json
from pathlib import Path

import torch

PATH = Path(__file__).with_name("libtch_ops.so")


def _describe(release: str, cuda: str | None) -> str:
    return f"PyTorch {release} with CUDA {cuda}" if cuda else f"PyTorch {release} without CUDA"


def load() -> str:
    """Returns the package's version."""
    built = json.loads(PATH.with_name("_build.json").read_text())
    release, cuda = ".".join(torch.__version__.split(".")[:2]), (torch.version.cuda or "").split(".")[0]
    # The loader would only name a symbol or a library that it misses.
    if release != built["torch"] or built["cuda"] not in (None, cuda):
        raise ImportError(
            f"this tch_ops was built for {_describe(built['torch'], built['cuda'])}, but "
            f"{_describe(torch.__version__, torch.version.cuda)} is installed. Install that PyTorch, or build tch_ops "
            "for yours with `pip install --no-build-isolation`"
        )
    torch.ops.load_library(PATH)  # type: ignore[no-untyped-call]
    return str(built["version"])
