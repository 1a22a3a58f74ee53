"""The passes that measure.py timed, as fit.py takes them."""

import fileinput
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FUSED = "fused-"
# What one more elementwise pass costs libtorch. The first is about what a bias adds to its small layers.
LAUNCH_MICROSECONDS, BYTES_PER_MICROSECOND = 2.0, 4.3e6


@dataclass(frozen=True)
class Sample:
    layer: str
    features: dict[str, int]
    speedup: float
    microseconds: float


def fused(forward: Row, backward: list[Row]) -> Iterator[Sample]:
    """Estimates for a convolution with one or two `endings`: a bias, a residual or an activation.

    Each is a pass of its own in libtorch, and a part of our epilogue. One that `trains` has both gradients too.
    """
    features = dict(forward["features"])
    timed = features.pop("bias")
    each = LAUNCH_MICROSECONDS + 2 * features["outputs"] * features["bytes"] / BYTES_PER_MICROSECOND
    forms = [(1, [forward]), (2, [forward])]
    if len(backward) == 2:
        forms.append((1, [forward, *backward]))
    for endings, passes in forms:
        libtorch, ours = (sum(row[side] for row in passes) for side in ("libtorch", "ours"))
        own = features | {"endings": endings, "trains": int(len(passes) > 1)}
        yield Sample(forward["layer"], own, (libtorch + (endings - timed) * each) / ours, ours)


def read(paths: list[Path]) -> list[Row]:
    with fileinput.input(paths, openhook=fileinput.hook_compressed) as file:
        return [json.loads(line) for line in file]


def by_family_and_pass(rows: list[Row]) -> dict[str, list[Sample]]:
    groups, layers = defaultdict(list), defaultdict[tuple[str, int, int], dict[str, Row]](dict)
    for row in rows:
        sample = Sample(row["layer"], row["features"], row["libtorch"] / row["ours"], row["ours"])
        groups[f"{row['family']} {row['pass']}"].append(sample)
        if re.match(r"conv-|depthwise-\dd", row["family"]):
            layers[row["layer"], row["features"]["tensor_cores"], row["features"]["is_plain"]][row["pass"]] = row
    for passes in layers.values():
        if forward := passes.pop("forward", None):
            groups[f"{FUSED}{forward['family']} forward"].extend(fused(forward, [*passes.values()]))
    return groups
