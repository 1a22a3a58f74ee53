"""Times our side of measure.py's passes again, after a change to a kernel. Needs a GPU of the same model.

libtorch's times are kept, which spares cuDNN's autotuning. A pass that we no longer have a kernel for is dropped.
"""

import argparse
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import measure
import torch
from layers import Layer
from measure import Step
from samples import Row, read

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Where each pass comes among its layer's steps.
POSITIONS = {"forward": 0, "backward": 1, "dgrad": 1, "wgrad": 2}


def sizes_after(words: str, row: Row, default: tuple[int, ...] = ()) -> tuple[int, ...]:
    """From the layer's name in the report, as in `weight 8x1x3x3`."""
    found = re.search(rf"(?:{words}) ([\dx]+)", row["layer"])
    return tuple(map(int, found[1].split("x"))) if found else default


def product_step(row: Row, randn: Callable[..., torch.Tensor]) -> Step:
    def matrix(shape: tuple[int, ...], is_row_major: bool) -> torch.Tensor:
        return randn(shape) if is_row_major else randn(*shape[:-2], shape[-1], shape[-2]).mT

    a = matrix(sizes_after("|".join(DTYPES), row), row["features"]["a_k_major"])
    b = matrix(sizes_after("by", row), not row["features"]["b_k_major"])
    return (
        partial(torch.addmm, b.new_ones(b.shape[-1]), a, b) if row["features"]["bias"] else partial(torch.matmul, a, b)
    )


def convolution(row: Row, image: tuple[int, ...]) -> Layer:
    defaults, rank = {"stride": 1, "padding": 0, "dilation": 1}, len(image) - 1
    window = tuple(sizes_after(name, row, (default,) * rank) for name, default in defaults.items())
    (groups,), is_transposed = sizes_after("groups", row, (1,)), row["layer"].startswith("conv-transpose")
    return Layer(image, sizes_after("weight", row), bool(row["features"]["bias"]), window, groups, is_transposed)


def layer_steps(row: Row, device: str) -> Iterator[Step]:
    (operator, dtype, *_), features = row["layer"].split(), row["features"]
    randn = partial(torch.randn, dtype=DTYPES[dtype], device=device)
    if operator == "gemm":
        return iter([product_step(row, randn)])
    shape = sizes_after("nchw|nhwc", row)
    layout = measure.layout_of(shape[1:], " nhwc " in row["layer"])
    x = randn(shape).to(memory_format=layout)
    match operator:
        case "batch-norm":
            parameters = torch.float32 if features["cudnn"] else x.dtype
            return measure.batch_norm_steps(x, parameters, "evaluation" not in row["layer"])
        case "layer-norm":
            return measure.layer_norm_steps(x if features["is_plain"] else x.movedim(-1, 1).contiguous().movedim(1, -1))
        case "group-norm":
            return measure.group_norm_steps(x, features["rows"] // len(x))
    return measure.conv_steps(convolution(row, shape[1:]), x, layout, not features["is_plain"], nullcontext)


def retimed(row: Row, device: str, timer: Callable[[Step], float]) -> Row | None:
    """Under the mode `always`. The family and the features are the present kernel's."""
    tf32 = bool(row["features"].get("tensor_cores"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32), measure.matmul_tf32(tf32):
        step = next(itertools.islice(layer_steps(row, device), POSITIONS[row["pass"]], None))
        own = measure.time_ours(step, timer)
    return own and row | own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libtch_ops.so")
    parser.add_argument("measurements", type=Path, help="they may be compressed")
    parser.add_argument("output", type=Path, help="must not exist")
    args = parser.parse_args()
    rows, card = read([args.measurements]), torch.cuda.get_device_name()
    if others := {row["card"] for row in rows} - {card}:
        parser.error(f"libtorch was timed on {', '.join(sorted(others))}, and this is {card}: run measure.py")
    torch.ops.load_library(args.library)  # type: ignore[no-untyped-call]
    measure.ours.set_acceleration("always")
    timer = measure.gpu_timer()
    with args.output.open("x", buffering=1) as file:
        for row in rows:
            if own := retimed(row, "cuda", timer):
                print(json.dumps(own), file=file)
            measure.drop_graph_pools()


if __name__ == "__main__":
    main()
