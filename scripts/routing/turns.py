"""Processes that take turns on one GPU, so that each one's timings are its own.

Autotuning a convolution costs the host up to a second, most of it for building cuDNN's plans. That part needs no turn.
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch


def run_workers(count: int, work: Callable[[int], None]) -> None:
    """Calls `work` with each number below `count`, each in a process that can make `Turns`."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/turns.so"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        os.environ["LD_PRELOAD"] = library
        with multiprocessing.get_context("spawn").Pool(count) as pool:
            pool.map(work, range(count), 1)


@contextlib.contextmanager
def untimed(path: Path) -> Iterator[None]:
    """For work that may share the GPU, before `Turns` is made. Nobody has a turn meanwhile."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()


class Turns:
    """Waits for the first turn. The processes that share a GPU name the same file."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("a", buffering=1)
        ctypes.c_int.in_dll(ctypes.CDLL(None), "turns_file").value = self.file.fileno()
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def give_up(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        fcntl.flock(self.file, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Lets the others run, until the end or until cuDNN needs the GPU."""
        self.give_up()
        try:
            yield
        finally:
            fcntl.flock(self.file, fcntl.LOCK_EX)
