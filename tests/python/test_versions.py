"""The choice of libtorch, and a wrong one. Nothing here installs any."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import LIBRARY

SCRIPT = Path("scripts/with-torch").resolve()


@pytest.fixture
def with_libtorch_2_15(tmp_path):
    (tmp_path / "lib").mkdir()
    (headers := tmp_path / "include/torch/headeronly").mkdir(parents=True)
    (headers / "version.h").write_text("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 15\n")
    (tmp_path / "src").mkdir()

    def run(locked, *arguments, **settings):
        (tmp_path / "Cargo.lock").write_text(f'[[package]]\nname = "tch"\nversion = "{locked}"\n')
        settings = {"PATH": os.environ["PATH"], "LIBTORCH": str(tmp_path)} | settings
        result = subprocess.run(
            [SCRIPT, *arguments, "echo", "ran"], cwd=tmp_path / "src", env=settings, capture_output=True, text=True
        )
        return result.returncode, (result.stdout + result.stderr).strip()

    return run


def test_the_nearest_lock_file_or_the_flag_chooses(with_libtorch_2_15):
    assert with_libtorch_2_15("0.27.0") == (0, "ran")
    assert with_libtorch_2_15("0.24.0", "--tch", "0.27") == (0, "ran")


def test_a_mismatch_is_one_line(with_libtorch_2_15):
    code, message = with_libtorch_2_15("0.24.0")
    assert code == 1 and "\n" not in message and "tch 0.24.0 needs libtorch 2.11.0, but LIBTORCH is 2.15" in message
    assert with_libtorch_2_15("0.24.0", LIBTORCH_BYPASS_VERSION_CHECK="1") == (0, "ran")


def test_an_unknown_tch_is_named(with_libtorch_2_15):
    assert with_libtorch_2_15("0.19.0") == (1, "with-torch: tch 0.19.0 is not supported; take 0.24, 0.26 or 0.27")


def test_running_with_another_release_names_both_and_registers_nothing(tmp_path):
    stub, source = tmp_path / "other.so", 'extern "C" long aoti_torch_abi_version() { return 0x0263L << 48; }'
    subprocess.run(["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", stub], input=source, text=True, check=True)
    load = f"import torch; torch.ops.load_library({LIBRARY!r}); assert not hasattr(torch.ops.tch_ops, 'relu')"
    settings = os.environ | {"LD_PRELOAD": str(stub)}
    result = subprocess.run([sys.executable, "-c", load], env=settings, capture_output=True, text=True, check=True)
    assert "tch-ops was built for libtorch 2." in result.stderr and "but 2.99 is loaded" in result.stderr
