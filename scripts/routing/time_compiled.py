"""Times whole networks in eager PyTorch, under torch.compile, and under its backend tch_ops.

Needs a GPU, timm, torchvision and the installed package. The settings and the method are those of time_networks.py.
Compiling takes minutes for each row of the table.
"""

import argparse
import itertools
from collections.abc import Callable

import torch
from layers import create_network
from measure import Step, gpu_timer
from save_networks import NETWORKS
from time_networks import SETTINGS, Job, enliven, image_side, is_right

BACKENDS = "inductor", "tch_ops"
HEADER = "| Network | Setting | Eager ms | Inductor ms | Ours ms | Against Inductor |\n|---|---|--:|--:|--:|--:|"


def compare(job: Job, timer: Callable[[Step], float]) -> list[str]:
    """The times of eager PyTorch and of each backend, and the ratio of the backends'."""
    model, eager_error, times, errors = job.model, job.error(), [timer(job.step)], []
    for backend in BACKENDS:
        torch.compiler.reset()
        job.model = torch.compile(model, dynamic=False, backend=backend)  # type: ignore[assignment]
        errors.append(job.error())
        times.append(timer(job.step))
    ratio = f"{times[1] / times[2]:.2f}x" if all(is_right(error, eager_error) for error in errors) else "WRONG"
    return [*(f"{time / 1e3:.3f}" for time in times), ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["train-bf16", "infer-f16"])
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    timer = gpu_timer(budget=1e5)
    print(HEADER)
    for setting, name in itertools.product(args.settings, args.networks):
        side, model = image_side(name), create_network(name).cuda()
        with torch.device("cuda"):
            enliven(model, torch.randn(8, 3, side, side))
            job = Job(model, side, SETTINGS[setting])
        print(f"| {' | '.join([name, setting, *compare(job, timer)])} |", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
