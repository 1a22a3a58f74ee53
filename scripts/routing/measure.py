"""Times each pass of real layers on libtorch's kernels and on ours, for fit.py. Needs a GPU, timm, torchvision and cc.

The layers are drawn from layers.py, with other batch sizes, image sizes, types and layouts at random. A time
is the median of graph replays from an emptied L2, with cuDNN autotuned. Each pass adds a line of JSON to the file.
"""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from layers import NETWORKS, Layer, layers_by_kind
from turns import Turns, run_workers

aten, ours = torch.ops.aten, torch.ops.tch_ops
Step = Callable[[], object]
# Lets other processes use the GPU meanwhile.
Aside = Callable[[], AbstractContextManager[None]]

BATCHES = [1, 1, 1, 2, 4, 8, 16, 32, 32, 64, 64, 128, 256]
# The type, whether it is channels-last, and whether TF32 is allowed. The usual ones are listed more often.
SETTINGS = [
    *3 * [(torch.bfloat16, True, True), (torch.float16, True, True)],
    *5 * [(torch.float32, False, True)],
    (torch.bfloat16, False, True),
    (torch.float16, False, True),
    (torch.float32, True, True),
    (torch.float32, False, False),
]
# Of the depthwise and grouped layers. Networks such as MixNet give each part of the channels a kernel size of its own.
SLICED_SHARE = 0.3
MOST_ELEMENTS, MOST_PRODUCTS = 1 << 27, 1 << 36
# libtorch would take seconds for more.
MOST_DEPTHWISE_PRODUCTS = 1 << 32


def is_cudnn(*convolution_arguments: Any) -> bool:
    return "Cudnn" in str(torch._C._select_conv_backend(*convolution_arguments))


def layout_of(image: tuple[int, ...], is_nhwc: bool) -> torch.memory_format:
    layouts = {3: torch.channels_last, 4: torch.channels_last_3d} if is_nhwc else {}
    return layouts.get(len(image), torch.contiguous_format)


def as_slice(image: torch.Tensor) -> torch.Tensor:
    """The same values as some channels of a wider image, as `split` leaves an input and `cat` a gradient."""
    return torch.cat([image] * 3, 1).chunk(3, 1)[1]


def conv_steps(
    layer: Layer, x: torch.Tensor, layout: torch.memory_format, is_sliced: bool, aside: Aside
) -> Iterator[Step]:
    x = as_slice(x) if is_sliced else x
    weight = torch.randn(layer.weight, dtype=x.dtype, device=x.device).to(memory_format=layout)
    filters = layer.weight[1] * layer.groups if layer.is_transposed else layer.weight[0]
    bias = weight.new_ones(filters) if layer.has_bias else None
    window = layer.convolution_arguments()
    needs_tuning = is_cudnn(x, weight, bias, *window)

    def autotuned(step: Step) -> Step:
        if needs_tuning:
            with aside():
                step()
        return step

    yield autotuned(lambda: aten.convolution(x, weight, bias, *window))
    grad = torch.randn_like(aten.convolution(x, weight, bias, *window))
    grad = as_slice(grad) if is_sliced else grad
    for mask in [True, False, False], [False, True, layer.has_bias]:
        yield autotuned(partial(aten.convolution_backward, grad, x, weight, [filters], *window, mask))


@contextmanager
def matmul_tf32(is_allowed: bool) -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, is_allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def linear_steps(layer: Layer, x: torch.Tensor, tf32: bool) -> Iterator[Step]:
    heads = [len(x)] if layer.groups > 1 else []
    tokens = x.movedim(1, -1).reshape(*heads, -1, x.shape[1])
    weight = torch.randn(*heads, *layer.weight, dtype=x.dtype, device=x.device)
    grad = tokens @ weight.mT
    with matmul_tf32(tf32):
        product = partial(torch.addmm, weight.new_ones(len(weight))) if layer.has_bias else torch.matmul
        yield partial(product, tokens, weight.mT)
        yield partial(torch.matmul, grad, weight)
        yield partial(torch.matmul, grad.mT, tokens)


def batch_norm_steps(x: torch.Tensor, dtype: torch.dtype, training: bool) -> Iterator[Step]:
    weight, bias, mean, var = (torch.rand(x.shape[1], dtype=dtype, device=x.device) + 0.5 for _ in range(4))

    def forward() -> Any:
        return torch._batch_norm_impl_index(x, weight, bias, mean, var, training, 0.1, 1e-5, True)

    yield forward
    y, *saved, reserve, backend = forward()
    grad = torch.randn_like(y)
    arguments = backend, x, grad, weight, mean, var, *saved, training, 1e-5, [True] * 3, reserve
    yield lambda: aten._batch_norm_impl_index_backward(*arguments)


def layer_norm_steps(x: torch.Tensor) -> Iterator[Step]:
    weight, bias = (x.new_ones(x.shape[-1]) for _ in range(2))
    forward = partial(aten.native_layer_norm, x, weight.shape, weight, bias, 1e-5)
    yield forward
    y, *saved = forward()
    yield partial(
        aten.native_layer_norm_backward, torch.randn_like(y), x, weight.shape, *saved, weight, bias, [True] * 3
    )


def group_norm_steps(x: torch.Tensor, groups: int) -> Iterator[Step]:
    weight, bias = (x.new_ones(x.shape[1]) for _ in range(2))
    sizes = *x.flatten(2).shape, groups
    forward = partial(aten.native_group_norm, x, weight, bias, *sizes, 1e-5)
    yield forward
    y, *saved = forward()
    yield partial(aten.native_group_norm_backward, torch.randn_like(y), x, *saved, weight, *sizes, [True] * 3)


def microseconds(step: Step, larger_than_l2: torch.Tensor, budget: float) -> float:
    step()
    graph, times = torch.cuda.CUDAGraph(), list[float]()
    # Unlike torch.cuda.graph, this neither collects garbage nor empties the allocator's cache, which take long.
    graph.capture_begin()
    step()
    graph.capture_end()
    while len(times) < 9 and sum(times) < budget:
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        larger_than_l2.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def gpu_timer(budget: float = 3e3) -> Callable[[Step], float]:
    """Leaves the default stream, which cannot capture."""
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return partial(microseconds, larger_than_l2=torch.zeros(1 << 26, device="cuda"), budget=budget)


def drop_graph_pools() -> None:
    """Each graph leaves one behind."""
    if torch.cuda.memory_reserved() > 3 << 30:
        torch.cuda.empty_cache()


def time_ours(step: Step, timer: Callable[[Step], float]) -> dict[str, Any] | None:
    """Under the mode `always`. None if we have no kernel for it."""
    ours.reset_acceleration_report()
    step()
    layer, name, server, _, _, problem = ours._acceleration_rows().splitlines()[0].split("\t")
    if server != "tch-ops":
        return None
    family, *features = problem.split()
    values = {key: int(value) for key, value in (feature.split("=") for feature in features)}
    return {"layer": layer, "family": family, "pass": name, "features": values, "ours": timer(step)}


def compare(step: Step, timer: Callable[[Step], float]) -> dict[str, Any] | None:
    ours.set_acceleration("always")
    row = time_ours(step, timer)
    ours.set_acceleration("off")
    return row and row | {"libtorch": timer(step)}


def draw_steps(layer: Layer, draw: random.Random, device: str, aside: Aside) -> Iterator[Step]:
    layer, batch = layer.resized(draw.choice([1, 1, 1, 0.5, 8 / 7, 299 / 224, 12 / 7, 16 / 7])), draw.choice(BATCHES)
    dtype, is_nhwc, tf32 = draw.choice(SETTINGS)
    batch *= layer.groups if layer.kind() == "linear" else 1
    elements = batch * math.prod(layer.image)
    stride = math.prod(layer.window[0]) if layer.window else 1
    windows = elements // layer.image[0] // (1 if layer.is_transposed else stride)
    outputs = elements * layer.weight[1] * stride if layer.is_transposed else windows * sum(layer.weight[:1])
    most_products = MOST_DEPTHWISE_PRODUCTS if layer.groups == layer.image[0] else MOST_PRODUCTS
    if max(elements, outputs) > MOST_ELEMENTS or windows * math.prod(layer.weight) > most_products:
        return
    # cuDNN is at its best there, so few samples would pay.
    if layer.kind() in ("dense", "pointwise") and is_nhwc and dtype.itemsize == 2 and draw.random() < 0.75:
        return
    layout = layout_of(layer.image, is_nhwc)
    x = torch.randn(batch, *layer.image, dtype=dtype, device=device).to(memory_format=layout)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32):
        if layer.window:
            yield from conv_steps(layer, x, layout, layer.groups > 1 and draw.random() < SLICED_SHARE, aside)
        elif layer.weight:
            # Unlike cuDNN's, cuBLAS's switch is off unless a program sets it.
            yield from linear_steps(layer, x, tf32 and draw.random() < 0.4)
        elif layer.norm == "group":
            yield from group_norm_steps(x.contiguous(), layer.groups)
        elif layer.norm == "layer":
            # Some networks pass a permuted image, and most their tokens.
            tokens = x.movedim(1, -1)
            yield from layer_norm_steps(tokens if draw.random() < 0.4 else tokens.contiguous())
        else:
            training = draw.random() < 0.6 and elements > layer.image[0]
            yield from batch_norm_steps(x, draw.choice([torch.float32, torch.float32, dtype]), training)


def measurements(
    kinds: list[list[Layer]], seed: str, device: str, timer: Callable[[Step], float], aside: Aside
) -> Iterator[Any]:
    """Takes the kinds in turn, for ever."""
    draw = random.Random(seed)
    for layers in itertools.cycle(kinds):
        with suppress(torch.OutOfMemoryError):
            for step in draw_steps(draw.choice(layers), draw, device, aside):
                if row := compare(step, timer):
                    yield row


def work(args: argparse.Namespace, kinds: list[list[Layer]], worker: int) -> None:
    torch.ops.load_library(args.library)  # type: ignore[no-untyped-call]
    torch.cuda.set_per_process_memory_fraction(0.9 / args.workers)
    card, turns = torch.cuda.get_device_name(), Turns(args.output)
    timer = gpu_timer()
    deadline = time.monotonic() + args.seconds
    with turns.file:
        for row in measurements(kinds, f"{args.seed} {worker}", "cuda", timer, turns.aside):
            print(json.dumps(row | {"card": card}), file=turns.file)
            if time.monotonic() > deadline:
                return
            drop_graph_pools()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libtch_ops.so")
    parser.add_argument("output", type=Path, help="lines are appended")
    parser.add_argument("--seconds", type=float, default=400)
    parser.add_argument("--seed", type=int, default=0, help="take another for each run")
    parser.add_argument("--workers", type=int, default=min(12, os.cpu_count() or 1), help="each needs 6 GB of the GPU")
    parser.add_argument("--networks", nargs="+", default=NETWORKS.split())
    args = parser.parse_args()
    run_workers(args.workers, partial(work, args, layers_by_kind(args.networks)))


if __name__ == "__main__":
    main()
