"""Times each pass of real layers on libtorch's kernels and on ours, for fit.py. Needs a GPU, timm and torchvision.

The layers are drawn from published networks, with other batch sizes, image sizes, types and layouts at random. A time
is the median of graph replays from an emptied L2, with cuDNN autotuned. Each pass adds a line of JSON to the file.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten, ours = torch.ops.aten, torch.ops.tch_ops
Step = Callable[[], object]

# Names of timm's, or after `tv:` of torchvision's.
NETWORKS = """resnet18 resnet50d wide_resnet50_2 seresnext26d_32x4d resnext101_32x8d res2net50_26w_4s regnetx_008
regnety_032 regnetz_b16 densenet169 dla34 hrnet_w18_small inception_v4 legacy_xception vgg11_bn cspresnet50
ese_vovnet39b repvgg_a2 mobilenetv2_100 mobilenetv3_small_100 mobilenetv4_conv_small mobilenetv4_conv_large
efficientnet_b2 efficientnetv2_rw_s mnasnet_100 mixnet_l ghostnet_100 rexnet_100 fastvit_t8 mobileone_s1 edgenext_small
convnext_nano convnextv2_base inception_next_small convmixer_768_32 focalnet_tiny_srf mobilevit_s nasnetalarge
vit_small_patch16_224 tv:shufflenet_v2_x1_0 tv:squeezenet1_1 tv:googlenet tv:lraspp_mobilenet_v3_large
tv:deeplabv3_resnet50"""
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
MOST_ELEMENTS, MOST_PRODUCTS = 1 << 28, 1 << 37


@dataclass(frozen=True, order=True)
class Layer:
    """A convolution, or without a weight a batch norm."""

    image: tuple[int, ...]
    weight: tuple[int, ...] = ()
    has_bias: bool = False
    window: tuple[tuple[int, ...], ...] = ()
    groups: int = 1

    def kind(self) -> str:
        if not self.weight:
            return "batch norm"
        if self.groups > 1:
            is_plain = self.weight[2:] == (3, 3) and max(self.window[2]) == 1
            return "grouped" if self.weight[1] > 1 else "depthwise 3x3" if is_plain else "depthwise"
        return "stem" if self.image[0] <= 4 else "pointwise" if self.weight[2:] == (1, 1) else "dense"

    def resized(self, factor: float) -> "Layer":
        """A map stays at least as large as a window that fitted it without padding."""
        least = self.weight[2:] or (1, 1)
        sides = (max(round(side * factor), min(side, reach)) for side, reach in zip(self.image[1:], least, strict=True))
        return replace(self, image=(self.image[0], *sides))


class Collector(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: set[Layer] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.convolution.default and args[0].dim() == 4 and not args[6]:
            window = tuple(map(tuple, args[3:6]))
            self.layers.add(Layer(tuple(args[0].shape[1:]), tuple(args[1].shape), args[2] is not None, window, args[8]))
        elif "batch_norm" in str(func) and args[0].dim() == 4:
            self.layers.add(Layer(tuple(args[0].shape[1:])))
        return func(*args, **(kwargs or {}))


def layers_by_kind(names: list[str]) -> list[list[Layer]]:
    import timm
    import torchvision

    collector, kinds = Collector(), defaultdict(list)
    for name in names:
        if name.startswith("tv:"):
            options = (
                {"weights_backbone": None}
                if name[3:] in torchvision.models.list_models(torchvision.models.segmentation)
                else {}
            )
            model = torchvision.models.get_model(name[3:], **options)
        else:
            model = timm.create_model(name)
        model.to("meta").eval()
        with collector:
            model(torch.empty(2, 3, 224, 224, device="meta"))
    for layer in sorted(collector.layers):
        kinds[layer.kind()].append(layer)
    return list(kinds.values())


def conv_steps(layer: Layer, x: torch.Tensor, layout: torch.memory_format) -> Iterator[Step]:
    weight = torch.randn(layer.weight, dtype=x.dtype, device=x.device).to(memory_format=layout)
    bias = weight.new_ones(len(weight)) if layer.has_bias else None
    window = (*layer.window, False, [0, 0], layer.groups)
    grad = torch.randn_like(aten.convolution(x, weight, bias, *window))
    yield lambda: aten.convolution(x, weight, bias, *window)
    yield lambda: aten.convolution_backward(grad, x, weight, None, *window, [True, False, False])
    yield lambda: aten.convolution_backward(grad, x, weight, [len(weight)], *window, [False, True, layer.has_bias])


def batch_norm_steps(x: torch.Tensor, dtype: torch.dtype, training: bool) -> Iterator[Step]:
    weight, bias, mean, var = (torch.rand(x.shape[1], dtype=dtype, device=x.device) + 0.5 for _ in range(4))

    def forward() -> Any:
        return torch._batch_norm_impl_index(x, weight, bias, mean, var, training, 0.1, 1e-5, True)

    yield forward
    y, *saved, reserve, backend = forward()
    grad = torch.randn_like(y)
    arguments = backend, x, grad, weight, mean, var, *saved, training, 1e-5, [True] * 3, reserve
    yield lambda: aten._batch_norm_impl_index_backward(*arguments)


def microseconds(step: Step, larger_than_l2: torch.Tensor) -> float:
    step()
    graph, times = torch.cuda.CUDAGraph(), list[float]()
    # Unlike torch.cuda.graph, this neither collects garbage nor empties the allocator's cache, which take long.
    graph.capture_begin()
    step()
    graph.capture_end()
    while len(times) < 3 or (len(times) < 15 and sum(times) < 5e3):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        larger_than_l2.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def compare(step: Step, timer: Callable[[Step], float]) -> dict[str, Any] | None:
    """None if we have no kernel for it."""
    ours.reset_acceleration_report()
    ours.set_acceleration("always")
    step()
    layer, name, server, _, _, problem = ours._acceleration_rows().splitlines()[0].split("\t")
    own = timer(step) if server == "tch-ops" else None
    ours.set_acceleration("off")
    if own is None:
        return None
    family, *features = problem.split()
    values = {key: int(value) for key, value in (feature.split("=") for feature in features)}
    return {"layer": layer, "family": family, "pass": name, "features": values, "ours": own, "libtorch": timer(step)}


def draw_steps(layer: Layer, draw: random.Random, device: str) -> Iterator[Step]:
    layer, batch = layer.resized(draw.choice([1, 1, 1, 0.5, 8 / 7, 299 / 224, 12 / 7, 16 / 7])), draw.choice(BATCHES)
    dtype, is_nhwc, tf32 = draw.choice(SETTINGS)
    elements = batch * math.prod(layer.image)
    outputs = elements // layer.image[0] * layer.weight[0] // math.prod(layer.window[0]) if layer.weight else elements
    if max(elements, outputs) > MOST_ELEMENTS or outputs * math.prod(layer.weight[1:]) > MOST_PRODUCTS:
        return
    layout = torch.channels_last if is_nhwc else torch.contiguous_format
    x = torch.randn(batch, *layer.image, dtype=dtype, device=device).to(memory_format=layout)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32):
        if layer.weight:
            yield from conv_steps(layer, x, layout)
        else:
            training = draw.random() < 0.6 and elements > layer.image[0]
            yield from batch_norm_steps(x, draw.choice([torch.float32, torch.float32, dtype]), training)


def measurements(kinds: list[list[Layer]], seed: int, device: str, timer: Callable[[Step], float]) -> Iterator[Any]:
    """For ever. Each kind gets the same time, so those that cuDNN need not autotune get far more samples."""
    draws, spent = [random.Random(f"{seed} {kind}") for kind in range(len(kinds))], [0.0] * len(kinds)
    while True:
        kind, start = spent.index(min(spent)), time.monotonic()
        for step in draw_steps(draws[kind].choice(kinds[kind]), draws[kind], device):
            if row := compare(step, timer):
                yield row
        spent[kind] += time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libtch_ops.so")
    parser.add_argument("output", type=Path, help="lines are appended")
    parser.add_argument("--seconds", type=float, default=400)
    parser.add_argument("--seed", type=int, default=0, help="take another for each run")
    parser.add_argument("--networks", nargs="+", default=NETWORKS.split())
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    torch.ops.load_library(args.library)  # type: ignore[no-untyped-call]
    kinds, card = layers_by_kind(args.networks), torch.cuda.get_device_name()
    with args.output.open("a", buffering=1) as file, torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        larger_than_l2 = torch.zeros(1 << 26, device="cuda")
        for row in measurements(kinds, args.seed, "cuda", lambda step: microseconds(step, larger_than_l2)):
            print(json.dumps(row | {"card": card}), file=file)
            if time.monotonic() > deadline:
                return
            # Each graph leaves a pool behind.
            if torch.cuda.memory_reserved() > 24 << 30:
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
