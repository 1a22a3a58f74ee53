"""Hatchling's hooks: they build the Rust library for the PyTorch of the build environment, and pin that."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import torch
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parent.parent
RELEASE = ".".join(torch.__version__.split(".")[:2])
TCH_OF_RELEASE = {"2.11": "0.24.0", "2.13": "0.26.0", "2.15": "0.27.0"}


def cuda_major() -> str | None:
    """A chosen nvcc may be of another CUDA than this PyTorch, whose C++ interface is the same in all its builds."""
    if torch.version.cuda is None or "NVCC" not in os.environ:
        return torch.version.cuda and torch.version.cuda.split(".")[0]
    banner = subprocess.run([os.environ["NVCC"], "--version"], capture_output=True, text=True, check=True).stdout
    return str(re.findall(r"release (\d+)", banner)[0])


def workspace_for(tch: str) -> Path:
    """The checkout if it is locked at this tch. Otherwise links to it, beside a lock file of their own."""
    if f'name = "tch"\nversion = "{tch}"' in (ROOT / "Cargo.lock").read_text():
        return ROOT
    stage = ROOT / "target" / f"source-{tch}"
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    for entry in ROOT.iterdir():
        if entry.name not in ("target", "Cargo.lock"):
            (stage / entry.name).symlink_to(entry)
    shutil.copy(ROOT / "Cargo.lock", stage)
    subprocess.run(["cargo", "update", "tch", "--precise", tch], cwd=stage, check=True)
    return stage


def build_library() -> Path:
    if shutil.which("cargo") is None:
        raise SystemExit("tch-ops: building needs Rust (https://rustup.rs) and g++, and cargo is not on PATH")
    if RELEASE not in TCH_OF_RELEASE:
        raise SystemExit(f"tch-ops supports PyTorch {', '.join(TCH_OF_RELEASE)}, not {torch.__version__}")
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
    settings = {"TCH_OPS_REQUIRE_NVCC": "1" if cuda_major() else "0"} | os.environ
    settings.pop("LIBTORCH_USE_PYTORCH", None)
    settings |= {"LIBTORCH": str(Path(torch.__file__).parent), "CARGO_TARGET_DIR": str(target)}
    subprocess.run(
        ["cargo", "build", "--release", "--package=tch-ops", "--lib"],
        cwd=workspace_for(TCH_OF_RELEASE[RELEASE]),
        env=settings,
        check=True,
    )
    return target / "release/libtch_ops.so"


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        version = re.findall(r'name = "tch-ops"\nversion = "(.*)"', (ROOT / "Cargo.lock").read_text())[0]
        flavour = f"cu{major}" if (major := cuda_major()) else "cpu"
        metadata["version"] = f"{version}+torch{RELEASE}.{flavour}"
        metadata["dependencies"] = [f"torch=={RELEASE}.*"]


class Library(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library, is_editable = build_library(), version == "editable"
        folder = ROOT / "python/tch_ops" if is_editable else library.parent / "wheel"
        folder.mkdir(exist_ok=True)
        copy, record = folder / library.name, folder / "_build.json"
        record.write_text(json.dumps({"version": self.metadata.version, "torch": RELEASE, "cuda": cuda_major()}))
        copy.unlink(missing_ok=True)
        if is_editable:
            # It follows later builds by cargo.
            copy.symlink_to(library)
        else:
            subprocess.run(["strip", "--strip-unneeded", "-o", copy, library], check=True)
            build_data["force_include"] |= {str(path): f"tch_ops/{path.name}" for path in (copy, record)}
        # The library uses nothing of Python's, so one wheel serves all its releases.
        build_data |= {"pure_python": False, "tag": "py3-none-" + sysconfig.get_platform().replace("-", "_")}
