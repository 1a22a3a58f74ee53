"""The build script, run as Cargo runs it, with stand-ins for libtorch and the compilers."""

import os
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

SCRIPTS = [
    path
    for path in Path("target/release/build").glob("tch-ops-*/build-script-build")
    if b"TCH_OPS_REQUIRE_NVCC" in path.read_bytes()
]
pytestmark = pytest.mark.skipif(not SCRIPTS, reason="needs a checkout that was built")

COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V{release}.1" && exit
case "$*" in *" -MF "*) ;; *) exit;; esac
echo "$0 $*" >>{root}/calls
mkdir {root}/running 2>/dev/null || echo parallel >>{root}/calls
sleep 0.01
rmdir {root}/running 2>/dev/null
for last; do :; done
: >"$last"
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def build(tmp_path):
    torch = tmp_path / "site/torch"
    write(torch / "include/torch/headeronly/version.h", "#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 11")
    write(torch / "lib/libtorch_cuda.so")
    write(torch / "lib/libc10_cuda.so", "ELF\0libcudart-d0da41ae.so.13\0")
    for release in ["12.8", "13.0"]:
        write(tmp_path / f"cuda-{release}/bin/nvcc", COMPILER.format(release=release, root=tmp_path))
        write(tmp_path / f"cuda-{release}/lib64/libcudart.so.{release[:2]}")
    write(tmp_path / "bin/g++-13", COMPILER.format(release="", root=tmp_path))
    write(tmp_path / "bin/ccache", f'#!/bin/sh\necho "ccache $1" >>{tmp_path}/calls\nexec "$@"')
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho 9.0; echo 8.6; echo 9.0")
    (tmp_path / "out").mkdir()

    def run(tokens=0, **settings):
        read, written = os.pipe()
        os.write(written, b"+" * tokens)
        environment = {
            **dict.fromkeys(["TARGET", "HOST"], "x86_64-unknown-linux-gnu"),
            "CARGO_CFG_TARGET_OS": "linux",
            "CARGO_MAKEFLAGS": f"-j --jobserver-auth={read},{written}",
            "NUM_JOBS": "8",
            "OUT_DIR": str(tmp_path / "out"),
            "DEP_TCH_LIBTORCH_LIB": str(torch / "lib"),
            "PATH": f"{tmp_path}/bin:{tmp_path}/cuda-13.0/bin:/usr/bin:/bin",
            "CXX": "g++-13",
            **settings,
        }
        script = max(SCRIPTS, key=os.path.getmtime)
        done = subprocess.run([script], env=environment, pass_fds=[read, written], capture_output=True, text=True)
        os.close(written)
        with os.fdopen(read, "rb") as pipe:
            assert len(pipe.read()) == tokens
        calls = tmp_path / "calls"
        return done.stdout + done.stderr, calls.read_text() if calls.exists() else ""

    return run


@pytest.mark.parametrize(
    ("cards", "codes"),
    [
        ("9.0", ["sm_90a"]),
        ("Hopper", ["sm_90a", "compute_90"]),
        ("9.0;9.0a 8.0", ["sm_80", "sm_90a"]),
        ("Turing;Ampere", ["sm_80", "sm_86", "compute_86"]),
        ("Pascal Volta+Tegra Ampere+Tegra", ["sm_87"]),
        ("native", ["sm_86", "sm_90a"]),
    ],
)
def test_pytorchs_spellings_of_cards(build, cards, codes):
    output, calls = build(TORCH_CUDA_ARCH_LIST=cards)
    assert "cargo::error" not in output
    kernels = [call.split() for call in calls.splitlines() if "/bin/nvcc " in call]
    assert {tuple(word.split("code=")[-1] for word in call if "gencode" in word) for call in kernels} == {tuple(codes)}
    assert ("skipping architecture 7.5" in output) == ("Turing" in cards)


def test_the_nvcc_of_libtorchs_cuda_is_preferred(build, tmp_path):
    output, _ = build(CUDA_HOME=str(tmp_path / "cuda-12.8"))
    assert "TCH_OPS_NVCC=13.0" in output
    output, _ = build(NVCC=str(tmp_path / "cuda-12.8/bin/nvcc"))
    assert "TCH_OPS_NVCC=12.8" in output and "two runtimes" in output


def test_a_build_without_kernels_is_an_error_on_request(build, tmp_path):
    (tmp_path / "site/torch/lib/libtorch_cuda.so").unlink()
    assert "cargo::error" not in build()[0]
    assert "cargo::error=TCH_OPS_REQUIRE_NVCC is set, but libtorch is" in build(TCH_OPS_REQUIRE_NVCC="1")[0]


def test_nvcc_gets_the_compiler_and_its_wrapper(build, tmp_path):
    _, calls = build(CXX="ccache g++-13")
    assert f"ccache {tmp_path}/cuda-13.0/bin/nvcc" in calls and "nvcc -ccbin g++-13 " in calls


@pytest.mark.parametrize("tokens", [0, 3])
def test_the_jobserver_limits_the_compilers(build, tokens):
    output, calls = build(tokens)
    assert "cargo::error" not in output and ("parallel" in calls) == (tokens > 0)


def test_another_system_gets_one_message(build):
    output, calls = build(CARGO_CFG_TARGET_OS="macos")
    assert output.count("cargo::error") == 1 and "only Linux, not macos" in output and not calls


def test_pips_math_headers_get_pips_runtime_headers_and_reach_no_other_file(build, tmp_path):
    write(tmp_path / "site/nvidia/cu13/include/cublas_v2.h")
    write(tmp_path / "cuda-12.8/include/cuda_runtime.h")
    _, calls = build(NVCC=f"{tmp_path}/cuda-12.8/bin/nvcc")
    (call,) = [line for line in calls.splitlines() if "cu13/include" in line]
    folders = [word for flag, word in pairwise(call.split()) if flag == "-isystem"]
    assert "collectives.cpp" in call
    assert folders[-2].endswith("cu13/include") and folders[-1].endswith("cuda-12.8/include")
