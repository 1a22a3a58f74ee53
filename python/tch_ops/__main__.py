"""Runs an unchanged script accelerated. With no script, prints the versions, the cards and the kernels."""

import argparse
import multiprocessing
import os
import platform
import runpy
import sys
from pathlib import Path
from typing import Any, get_args

import torch

import tch_ops


class _ModeForChildren:
    """A spawned process unpickles its parent's configuration, and with it this, which sets its mode."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tch_ops.set_acceleration, (tch_ops.acceleration(),)


def _describe() -> str:
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    lines = [
        f"tch-ops {tch_ops.__version__}",
        f"PyTorch {torch.__version__}, Python {platform.python_version()}",
        f"kernels: {torch.ops.tch_ops._kernels()}",
        *(f"card: {card.name}, compute capability {card.major}.{card.minor}" for card in cards),
        *["card: none"] * (not cards),
        f"for RepLKNet: LARGE_KERNEL_CONV_IMPL={tch_ops.LARGE_KERNEL_CONV_IMPL}",
    ]
    return "\n".join(lines)


def _main() -> None:
    parser = argparse.ArgumentParser("python -m tch_ops", description=__doc__, allow_abbrev=False)
    parser.add_argument("--mode", choices=get_args(tch_ops.Mode), default="auto", help="default: %(default)s")
    parser.add_argument("--report", action="store_true", help="at the end, print who served each layer to stderr")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    args = parser.parse_args()
    if not args.command:
        return print(_describe())
    script = args.command[0]
    if not (args.is_module or os.path.exists(script)):
        parser.error(f"there is no file {script}")
    try:
        tch_ops.set_acceleration(args.mode)
    except RuntimeError as error:
        parser.error(str(error))
    multiprocessing.current_process()._config["tch_ops"] = _ModeForChildren()  # type: ignore[attr-defined]

    sys.argv = args.command
    try:
        if args.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            if not getattr(sys.flags, "safe_path", False):
                sys.path[0] = str(Path(script).resolve().parent)
            # Absolute, as Python's own `__file__` is, so that it holds after a change of folder.
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    finally:
        if args.report:
            print(tch_ops.acceleration_report(), file=sys.stderr)


if __name__ == "__main__":
    _main()
