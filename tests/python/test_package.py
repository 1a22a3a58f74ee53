"""Importing the package, its modes, and `python -m tch_ops`."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch

import tch_ops


def python(*arguments, **options):
    settings = {name: value for name, value in os.environ.items() if name not in ("LD_LIBRARY_PATH", "LIBTORCH")}
    settings |= options.pop("env", {})
    return subprocess.run([sys.executable, *arguments], env=settings, capture_output=True, text=True, **options)


def test_importing_is_silent_and_starts_nothing():
    check = "assert tch_ops.acceleration() == 'off' and not torch.cuda.is_initialized()"
    check += " and not any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))"
    result = python("-c", f"import sys, tch_ops, torch; {check} and 'torch._dynamo' not in sys.modules")
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_package_pins_its_torch():
    release = torch.__version__.rsplit(".", 1)[0]
    assert importlib.metadata.requires("tch-ops") == [f"torch=={release}.*"]
    assert importlib.metadata.version("tch-ops") == tch_ops.__version__ and f"+torch{release}" in tch_ops.__version__


@pytest.mark.parametrize(
    "change, named",
    [
        ("torch.__version__ = '2.9.1'", "PyTorch 2.9.1"),
        ("torch.version.cuda = '11.8'", "with CUDA 11.8"),
        ("torch.version.cuda = None", "without CUDA"),
    ],
)
def test_another_torch_gets_one_message(change, named):
    last = python("-c", f"import torch; {change}; import tch_ops").stderr.splitlines()[-1]
    assert last.startswith("ImportError: this tch_ops was built for PyTorch 2.") and named in last


def test_a_block_restores_the_mode_and_fills_the_report(device):
    torch.ops.tch_ops._route_cpu()
    tch_ops.reset_acceleration_report()
    with pytest.raises(KeyError), tch_ops.accelerated("always"):
        assert tch_ops.accelerated()(tch_ops.acceleration)() == "auto"
        torch.nn.Conv2d(2, 3, 1, device=device)(torch.ones(1, 2, 4, 4, device=device))
        raise KeyError
    assert tch_ops.acceleration() == "off"
    report = tch_ops.acceleration_report()
    assert [(row.layer, row.pass_name, row.is_ours, row.calls) for row in report.rows] == [
        ("conv f32 nchw 1x2x4x4, weight 3x2x1x1", "forward", True, 1)
    ]
    assert str(report).startswith("tch-ops served 1 of 1 passes\n")


SCRIPT = """
import sys, torch, neighbour

def show(rank):
    print(torch.ops.tch_ops.acceleration(), flush=True)

if __name__ == "__main__":
    print(sys.argv[1:])
    show(0)
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(show)
    sys.exit(3)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_a_script_gets_its_arguments_neighbours_and_exit_status(script):
    result = python("-m", "tch_ops", script, "--report", "--", "-h", "spawn")
    assert (result.returncode, result.stdout, result.stderr) == (
        3,
        "['--report', '--', '-h', 'spawn']\nauto\nauto\n",
        "",
    )


def test_a_module_runs_and_the_report_comes_last(script):
    result = python("-m", "tch_ops", "--report", "--mode", "always", "-m", "train", "x", cwd=script.parent)
    assert (result.returncode, result.stdout) == (3, "['x']\nalways\n") and "no convolution" in result.stderr


def test_the_environment_overrides_the_command(script):
    assert python("-m", "tch_ops", script, env={"TCH_OPS_ACCELERATION": "off"}).stdout == "[]\noff\n"
    result = python("-m", "tch_ops", script, env={"TCH_OPS_ACCELERATION": "no"})
    assert (
        result.returncode == 2 and "must be off, auto or always" in result.stderr and "Traceback" not in result.stderr
    )


def test_without_a_script_it_describes_itself():
    text = python("-m", "tch_ops").stdout
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    assert all(part in text for part in [tch_ops.__version__, torch.__version__, "9.0a", f"card: {card}"]), text
    assert "there is no file absent.py" in python("-m", "tch_ops", "absent.py").stderr
