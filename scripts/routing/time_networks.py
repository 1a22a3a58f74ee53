"""Times whole networks with and without the one line. Needs a GPU, timm, torchvision and cc.

The default networks are not among those that the rule is fitted to. Each result adds a line of JSON to the file, and
the table at the end is of all its lines. docs/performance.md describes the method.
"""

import argparse
import copy
import itertools
import json
import multiprocessing
import statistics
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from layers import Layer, create_network, layers_of
from measure import Aside, Step, is_cudnn, microseconds
from turns import Turns, run_workers, untimed

NETWORKS = """resnet50 resnext50_32x4d regnety_016 densenet121 inception_v3 mobilenetv3_large_100 efficientnet_b0
mobilenetv4_conv_medium mixnet_m convnext_tiny inception_next_tiny tv:deeplabv3_mobilenet_v3_large"""
# After that, a process takes another for dead.
LONGEST_TUNING_SECONDS = 1800


@dataclass(frozen=True)
class Setting:
    batch: int
    dtype: torch.dtype
    layout: torch.memory_format
    trains: bool

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype).contiguous(memory_format=self.layout)


SETTINGS = {
    "train-bf16": Setting(64, torch.bfloat16, torch.channels_last, True),
    "train-f32": Setting(32, torch.float32, torch.contiguous_format, True),
    "infer-f16": Setting(1, torch.float16, torch.channels_last, False),
}


def image_side(name: str) -> int:
    return 384 if name.startswith("tv:") else 224


def output_of(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    y = model(x)
    return torch.as_tensor(y["out"] if isinstance(y, dict) else y)


@torch.no_grad()
def plain_output(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return output_of(model.float(), x.float())


def enliven(model: torch.nn.Module, x: torch.Tensor) -> None:
    """An untrained network scales whole blocks by zero and has no statistics, which would hide a wrong layer."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and not name.endswith("bias") and parameter.abs().max() < 1e-4:
            parameter.data.uniform_(0.1, 0.3)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain_output(model.train(), x)


class Job:
    """One network in one setting, on the default device. Training keeps f32 weights."""

    def __init__(self, model: torch.nn.Module, side: int, setting: Setting) -> None:
        self.setting, self.x = setting, setting.randn(setting.batch, 3, side, side)
        self.model = copy.deepcopy(model).to(torch.float32 if setting.trains else setting.dtype)
        self.model.to(memory_format=setting.layout)  # type: ignore[call-overload]
        self.model.train(setting.trains).requires_grad_(setting.trains)
        self.exact = plain_output(copy.deepcopy(self.model), self.x)

    def step(self) -> torch.Tensor:
        is_mixed = self.setting.dtype == torch.bfloat16
        with torch.autocast(self.x.device.type, torch.bfloat16, is_mixed, cache_enabled=False):
            y = output_of(self.model, self.x)
        if self.setting.trains:
            torch.autograd.grad(y.float().square().mean(), list(self.model.parameters()), allow_unused=True)
        return y.detach()

    def error(self) -> float:
        return float((self.step().float() - self.exact).norm() / self.exact.norm())


def is_right(error: float, libtorch_error: float) -> bool:
    """Depth amplifies rounding, so what counts is the error beyond libtorch's own."""
    return error < 3 * libtorch_error + 2e-2


def autotune(layer: Layer, setting: Setting, aside: Aside) -> None:
    """Builds cuDNN's plans out of turn. libtorch keeps them for each thread, so the gradients go through autograd."""
    x = setting.randn(setting.batch, *layer.image).requires_grad_()
    weight = torch.randn(layer.weight, dtype=setting.dtype).to(memory_format=setting.layout).requires_grad_()
    arguments = x, weight, None, *layer.convolution_arguments()
    if not is_cudnn(*arguments):
        return
    with aside():
        y = torch.ops.aten.convolution(*arguments)
    grad = torch.randn_like(y)
    for leaf in (x, weight) if setting.trains else ():
        with aside():
            torch.autograd.grad(y, leaf, grad, retain_graph=True)


def loop_microseconds(step: Step, steps: int = 4) -> float:
    """The best of several short loops, since the host is noisy."""
    times = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / steps * 1e6


def time_job(job: Job, mode: str) -> dict[str, float]:
    torch.ops.tch_ops.set_acceleration(mode)
    error, loop = job.error(), loop_microseconds(job.step)
    graph = microseconds(job.step, torch.zeros(1 << 26, device="cuda"), budget=1e5)
    torch.ops.tch_ops.set_acceleration("off")
    return {"error": error, "loop": loop, "graph": graph}


def work(args: argparse.Namespace, all_are_tuned: threading.Barrier, worker: int) -> None:
    torch.ops.load_library(args.library)  # type: ignore[no-untyped-call]
    name = args.networks[worker]
    side, model = image_side(name), create_network(name)
    layers = [layer for layer in sorted(layers_of(name, side)) if layer.window]
    with untimed(args.output), torch.device("cuda"):
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
        enliven(model.cuda(), torch.randn(8, 3, side, side))
        jobs = {setting: Job(model, side, SETTINGS[setting]) for setting in args.settings}
        torch.cuda.empty_cache()
    torch.backends.cudnn.benchmark, turns = True, Turns(args.output)
    with turns.file:
        with torch.device("cuda"):
            for job, layer in itertools.product(jobs.values(), layers):
                autotune(layer, job.setting, turns.aside)
        torch.cuda.empty_cache()
        # A plain loop is bound by the host, which must be idle by then.
        with turns.aside():
            all_are_tuned.wait()
        for setting, job in jobs.items():
            times = {mode: time_job(job, mode) for mode in ("off", "auto")}
            print(json.dumps({"network": name, "setting": setting} | times), file=turns.file)
            torch.cuda.empty_cache()


def table(rows: list[dict[str, Any]]) -> str:
    """A cell has the two times as graphs, their ratio, and the ratio of the loops."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    ratios = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["network"]):
        off, auto = row["off"], row["auto"]
        graph, loop = (off[how] / auto[how] for how in ("graph", "loop"))
        ratios[row["setting"]].append((graph, loop))
        cell = f"{off['graph'] / 1e3:.2f} → {auto['graph'] / 1e3:.2f}, {graph:.2f}x ({loop:.2f}x)"
        cells[row["network"]][row["setting"]] = cell if is_right(auto["error"], off["error"]) else "WRONG"
    for setting, pairs in ratios.items():
        graph, loop = map(statistics.geometric_mean, zip(*pairs, strict=True))
        cells["Geometric mean"][setting] = f"{graph:.2f}x ({loop:.2f}x)"
    settings = [setting for setting in SETTINGS if setting in ratios]
    lines = [["Network", *settings], ["---", *["--:"] * len(settings)]]
    lines += [[network, *(row.get(setting, "-") for setting in settings)] for network, row in cells.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libtch_ops.so")
    parser.add_argument("output", type=Path, help="lines are appended")
    parser.add_argument("--networks", nargs="+", default=NETWORKS.split(), help="each gets a process")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    with multiprocessing.Manager() as manager:
        all_are_tuned = manager.Barrier(len(args.networks), timeout=LONGEST_TUNING_SECONDS)
        run_workers(len(args.networks), partial(work, args, all_are_tuned))
    print(table([json.loads(line) for line in args.output.read_text().splitlines()]))


if __name__ == "__main__":
    main()
