"""Fits the rule of the mode `auto` to the files of measure.py, and writes it. Needs scikit-learn.

Each family and pass gets a regression tree of the speed-up. The rule takes the largest nodes in which we gain on
average and lose nowhere, not even by a cautious guess from similar layers. It prints how such a rule does on layers
that were held out from its fit.
"""

import argparse
import fileinput
import json
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeRegressor

FEWEST_SAMPLES = 6
# In a region, no sample's cautious guess is below the first, nor the measured geometric mean below the second.
LEAST, LEAST_MEAN = 1.04, 1.05
# The least speed-up of any sample in a region that also holds on other cards.
WIDE = 1.5
# Speed can fall off a cliff along these, so a region ends where its samples do.
BOUNDED = {"bytes", "tensor_cores", "nhwc", "is_plain", "cudnn", "kernel_height", "kernel_width", "stride", "dilation"}
# A tile is mostly empty below some size along these, so a region starts where its samples do.
BOUNDED_BELOW = {"m", "n", "k"}
# The share of a forest's trees that may expect less of a layer than the cautious guess does.
QUANTILE = 0.15
# The cautious guess adds this to our time: between runs, a short pass's lead moves by about as many microseconds.
JITTER = 0.7
FOLDS = 5
# A family whose rule gains less on held-out layers is left to libtorch: its few regions would be luck.
LEAST_HELD_OUT = 1.05
HEADER = """# Where the mode `auto` takes our kernels. `scripts/routing/fit.py` writes this file.
# A line is: family, passes, margin, and a range for each feature that matters. The routes define the features.
"""

Ranges = dict[str, tuple[int | None, int | None]]

# NumPy's own round differently with AVX-512, and the last bit decides between a tree's equally good splits.
exp, log, log1p = map(np.vectorize, (math.exp, math.log, math.log1p))


@dataclass(frozen=True)
class Sample:
    layer: str
    features: dict[str, int]
    speedup: float
    microseconds: float


@dataclass(frozen=True)
class Region:
    ranges: Ranges
    speedups: list[float]
    is_wide: bool

    def holds(self, sample: Sample) -> bool:
        return all(
            (low is None or low <= sample.features[name]) and (high is None or sample.features[name] <= high)
            for name, (low, high) in self.ranges.items()
        )

    def __str__(self) -> str:
        ends = {name: ["" if end is None else str(end) for end in pair] for name, pair in self.ranges.items()}
        ranges = " ".join(f"{name}={low if low == high else f'{low}..{high}'}" for name, (low, high) in ends.items())
        worst, mean = min(self.speedups), statistics.geometric_mean(self.speedups)
        margin = "wide" if self.is_wide else "narrow"
        return f"{margin} {ranges}  # {len(self.speedups)} layers: {mean:.2f}x, worst {worst:.2f}x"


def columns_of(samples: list[Sample]) -> tuple[list[str], np.ndarray, np.ndarray]:
    names = list(samples[0].features)
    values = np.array([[sample.features[name] for name in names] for sample in samples])
    return names, values, np.array([sample.speedup for sample in samples])


def guesses(samples: list[Sample]) -> np.ndarray:
    """A row of speed-ups for each tree. A tree that has not seen a sample judges it by its neighbours."""
    _, values, speedups = columns_of(samples)
    logarithms = log1p(values)
    forest = ExtraTreesRegressor(bootstrap=True, random_state=0).fit(logarithms, log(speedups))
    return np.stack([exp(tree.predict(logarithms)) for tree in forest.estimators_])


def regions(samples: list[Sample], cautious: np.ndarray, least: float) -> Iterator[Region]:
    """Those in which no sample's `cautious` speed-up is below `least`."""
    names, values, speedups = columns_of(samples)
    # Only the neighbourhood of the border matters, and logarithms put a threshold at the geometric mean of two sizes.
    target = np.clip(log(cautious / least), -0.15, 0.15)
    tree = DecisionTreeRegressor(min_samples_leaf=FEWEST_SAMPLES, random_state=0).fit(log1p(values), target).tree_

    def visit(node: int, inside: np.ndarray, ranges: Ranges) -> Iterator[Region]:
        own = speedups[inside]
        if own.size and cautious[inside].min() >= least and statistics.geometric_mean(own) >= LEAST_MEAN:
            hull: Ranges = {
                name: (int(column.min()), int(column.max()) if name in BOUNDED else ranges.get(name, (None, None))[1])
                for name, column in zip(names, values[inside].T, strict=True)
                if name in BOUNDED | BOUNDED_BELOW
            }
            yield Region(ranges | hull, own.tolist(), cautious[inside].min() >= WIDE)
        elif tree.children_left[node] >= 0:
            name, last = names[tree.feature[node]], int(math.expm1(tree.threshold[node]))
            is_left, (low, high) = values[:, tree.feature[node]] <= last, ranges.get(name, (None, None))
            yield from visit(tree.children_left[node], inside & is_left, ranges | {name: (low, last)})
            yield from visit(tree.children_right[node], inside & ~is_left, ranges | {name: (last + 1, high)})

    # Nor does a region reach below the smallest layers that were measured.
    floor: Ranges = {
        name: (int(low), None)
        for name, low in zip(names, values.min(0), strict=True)
        if name in ("inputs", "alignment")
    }
    yield from visit(0, np.ones(len(samples), bool), floor)


def fit(samples: list[Sample]) -> list[Region]:
    if len(samples) < FEWEST_SAMPLES:
        return []
    # libtorch has other kernels for each layout, so a gain in one says nothing of the other.
    if len(layouts := {sample.features.get("nhwc") for sample in samples}) > 1:
        parts = ([sample for sample in samples if sample.features["nhwc"] == nhwc] for nhwc in range(len(layouts)))
        return [region for part in parts for region in fit(part)]
    # This keeps a region away from the layers that lose, since the border lies anywhere between two samples.
    cautious = np.minimum(np.quantile(guesses(samples), QUANTILE, axis=0), [sample.speedup for sample in samples])
    cautious /= [1 + JITTER / sample.microseconds for sample in samples]
    narrow = (region for region in regions(samples, cautious, LEAST) if not region.is_wide)
    return [*regions(samples, cautious, WIDE), *narrow]


def held_out_speedups(samples: list[Sample]) -> Iterator[float]:
    for fold in range(FOLDS):
        is_held = [zlib.crc32(sample.layer.encode()) % FOLDS == fold for sample in samples]
        rule = fit([sample for sample, held in zip(samples, is_held, strict=True) if not held])
        for sample in (sample for sample, held in zip(samples, is_held, strict=True) if held):
            yield sample.speedup if any(region.holds(sample) for region in rule) else 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="+", type=Path, help="they may be compressed")
    parser.add_argument("--output", type=Path, default=Path("src/accelerate/rule.txt"))
    args = parser.parse_args()
    with fileinput.input(args.measurements, openhook=fileinput.hook_compressed) as file:
        rows = [json.loads(line) for line in file]
    groups = defaultdict(list)
    for row in rows:
        groups[f"{row['family']} {row['pass']}"].append(
            Sample(row["layer"], row["features"], row["libtorch"] / row["ours"], row["ours"])
        )

    lines = [f"# Fitted to {len(rows)} passes on: {', '.join(sorted({row['card'] for row in rows}))}."]
    print(f"{'held out':<30}{'layers':>7}{'mean':>7}{'ideal':>7}{'worst':>7}{'under 0.95':>11}")
    for name, samples in sorted(groups.items()):
        held = list(held_out_speedups(samples))
        mean, ideal = map(statistics.geometric_mean, (held, [max(sample.speedup, 1) for sample in samples]))
        if mean >= LEAST_HELD_OUT:
            lines += [f"{name} {region}" for region in fit(samples)]
        else:
            held, mean = [1.0] * len(held), 1.0
        print(f"{name:<30}{len(held):>7}{mean:>7.2f}{ideal:>7.2f}{min(held):>7.2f}{sum(s < 0.95 for s in held):>11}")
    args.output.write_text(HEADER + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
