"""Fits the rule of the mode `auto` to the files of measure.py, and writes it. Needs scikit-learn.

For each family and pass, a forest guesses cautiously at the speed-up of the samples, and of *probes* that lie between
them. The rule is a few boxes that cover what it expects to gain, in which no sample loses. The script prints how such
a rule does on layers that were held out from its fit.
"""

import argparse
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from samples import FUSED, Sample, by_family_and_pass, read
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeRegressor


@dataclass(frozen=True)
class Margin:
    """What a region must have."""

    least_measured: float
    least_guessed: float
    # What it adds to the regions before it, as a weighted sum of the logarithms of its guesses.
    least_gain: float


NARROW = Margin(1.0, 1.04, 4)
# Such a region also holds on other cards.
WIDE = Margin(1.5, 1.5, 50)
# For the layers of a rewritten model, where only the sum of their times counts.
LENIENT = Margin(0.6, 0.75, 6)
FEWEST_SAMPLES = 6
# The share of a region's points whose guess may be too low.
MOST_DOUBTED = 0.05
# Speed can fall off a cliff along these, so a region ends where its samples do.
BOUNDED = {"bytes", "tensor_cores", "nhwc", "is_plain", "cudnn", "kernel_height", "kernel_width", "stride", "dilation"}
# A tile is mostly empty below some size along these, so a region starts where its samples do.
BOUNDED_BELOW = {"m", "n", "k"}
# Nor does a region reach below the smallest layers that were measured.
FLOORED = {"inputs", "alignment"}
# The share of a forest's trees that may expect less of a layer than the cautious guess does.
QUANTILE = 0.15
# A fit adds this to our time: between runs, a short pass's lead moves by about as many microseconds.
JITTER = 0.7
# How many probes there are for each sample, and as how many a sample counts.
PROBES, SAMPLE_WEIGHT = 20, 4
# One tree's boxes leave holes, which move with each fit. Others' fill them.
TREES = 5
FOLDS = 5
# A family whose rule gains less on held-out layers is left to libtorch: its few regions would be luck.
LEAST_HELD_OUT = 1.05
HEADER = """# Where the mode `auto` takes our kernels. `scripts/routing/fit.py` writes this file.
# A line is: family, passes, margin, and a range for each feature that matters. The routes define the features.
"""

Ranges = dict[str, tuple[int | None, int | None]]

# NumPy's own round differently with AVX-512, and the last bit decides between a tree's equally good splits.
log, log1p = map(np.vectorize, (math.log, math.log1p))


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


def probes(points: np.ndarray, names: list[str]) -> np.ndarray:
    """Each lies on the way from one sample to another. They show the corners of a box in which nothing was measured."""
    draw, count = np.random.default_rng(0), PROBES * len(points)
    first, second = draw.integers(len(points), size=(2, count))
    # libtorch has other kernels for each layout, so a gain in one says nothing of the other.
    layouts = points[:, names.index("nhwc")] if "nhwc" in names else np.zeros(len(points))
    for layout in np.unique(layouts):
        is_own = layouts[first] == layout
        second[is_own] = draw.choice(np.flatnonzero(layouts == layout), is_own.sum())
    way, start, end = draw.uniform(0, 0.5, (count, 1)), points[first], points[second]
    has_few_values = [len(np.unique(column)) <= 8 for column in points.T]
    either = np.where(draw.uniform(size=start.shape) < way, end, start)
    return np.asarray(np.where(has_few_values, either, start + way * (end - start)))


class Evidence:
    """The samples and then their probes, in logarithms: those put a threshold at the geometric mean of two sizes."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples, self.names = samples, list(samples[0].features)
        self.values = np.array([[sample.features[name] for name in self.names] for sample in samples])
        self.measured = log([sample.speedup / (1 + JITTER / sample.microseconds) for sample in samples])
        points = log1p(self.values)
        self.points = np.vstack([points, probes(points, self.names)]).astype(np.float32)
        self.weights = np.where(np.arange(len(self.points)) < len(samples), SAMPLE_WEIGHT, 1)
        # A tree that has not seen a sample judges it by its neighbours.
        forest = ExtraTreesRegressor(bootstrap=True, random_state=0).fit(points, self.measured)
        self.cautious = np.quantile([tree.predict(self.points) for tree in forest.estimators_], QUANTILE, axis=0)
        self.cautious[: len(samples)] = np.minimum(self.cautious[: len(samples)], self.measured)

    def hull(self, inside: np.ndarray, ranges: Ranges) -> tuple[np.ndarray, Ranges]:
        """What remains of a node that ends where its samples do."""
        own, ranges = inside[inside < len(self.samples)], dict(ranges)
        for index, name in enumerate(self.names):
            if name in BOUNDED | BOUNDED_BELOW:
                values, points = self.values[own, index], self.points[own, index]
                high = ranges.get(name, (None, None))[1]
                inside = inside[self.points[inside, index] >= points.min()]
                if name in BOUNDED:
                    high, inside = int(values.max()), inside[self.points[inside, index] <= points.max()]
                ranges[name] = int(values.min()), high
        return inside, ranges

    def boxes(self, margin: Margin, seed: int) -> Iterator[tuple[np.ndarray, Ranges]]:
        """The largest nodes of a random tree that keep the margin, with the indices of their points."""
        # Only the neighbourhood of the border matters.
        target = np.clip(self.cautious - math.log(margin.least_guessed), -0.15, 0.15)
        regressor = DecisionTreeRegressor(min_samples_leaf=PROBES, max_features=0.5, random_state=seed)
        tree = regressor.fit(self.points, target, self.weights).tree_

        def visit(node: int, inside: np.ndarray, ranges: Ranges) -> Iterator[tuple[np.ndarray, Ranges]]:
            own = inside[inside < len(self.samples)]
            if len(own) < FEWEST_SAMPLES:
                return
            if self.measured[own].min() >= math.log(margin.least_measured):
                box = self.hull(inside, ranges)
                if np.mean(target[box[0]] < 0) <= MOST_DOUBTED:
                    yield box
                    return
            if tree.children_left[node] >= 0:
                name, last = self.names[tree.feature[node]], int(math.expm1(tree.threshold[node]))
                is_left = self.points[inside, tree.feature[node]] <= np.float32(math.log1p(last + 0.5))
                low, high = ranges.get(name, (None, None))
                yield from visit(tree.children_left[node], inside[is_left], ranges | {name: (low, last)})
                yield from visit(tree.children_right[node], inside[~is_left], ranges | {name: (last + 1, high)})

        lows = zip(self.names, self.values.min(0), strict=True)
        yield from visit(0, np.arange(len(target)), {name: (int(low), None) for name, low in lows if name in FLOORED})


def cover(samples: list[Sample], narrow: Margin) -> list[Region]:
    """Takes the box that adds most to those before it, until none adds enough."""
    if len(samples) < FEWEST_SAMPLES:
        return []
    evidence, regions = Evidence(samples), []
    is_open = np.ones(len(evidence.points), bool)
    for margin in WIDE, narrow:
        boxes = [box for seed in range(TREES) for box in evidence.boxes(margin, seed)]
        excess = evidence.cautious - math.log(min(margin.least_guessed, 1))
        gains = evidence.weights * np.where(evidence.cautious >= math.log(margin.least_guessed), excess, -1)
        while boxes:
            added = [math.fsum(gains[inside[is_open[inside]]]) for inside, _ in boxes]
            if max(added) < margin.least_gain:
                break
            inside, ranges = boxes.pop(added.index(max(added)))
            is_open[inside] = False
            regions.append(Region(ranges, [samples[i].speedup for i in inside if i < len(samples)], margin == WIDE))
    return regions


def fit(samples: list[Sample], narrow: Margin = NARROW) -> list[Region]:
    """cuDNN is several times slower on groups whose width is no power of two.

    Guesses from the widths around them hide that, so each such width also gets regions of its own.
    """
    regions, by_width = cover(samples, narrow), defaultdict(list)
    for sample in samples:
        features = sample.features
        if "filters" in features and features["groups"] > 1 and features["channels"].bit_count() > 1:
            by_width[features["channels"], features["filters"]].append(sample)
    for (channels, filters), own in by_width.items():
        groups = min(sample.features["groups"] for sample in own)
        for region in cover(own, narrow):
            fewest, most = region.ranges.get("groups", (None, None))
            bounds = {"groups": (fewest or groups, most), "channels": (channels,) * 2, "filters": (filters,) * 2}
            regions.append(replace(region, ranges=region.ranges | bounds))
    return regions


def held_out_speedups(samples: list[Sample], narrow: Margin) -> Iterator[float]:
    for fold in range(FOLDS):
        is_held = [zlib.crc32(sample.layer.encode()) % FOLDS == fold for sample in samples]
        rule = fit([sample for sample, held in zip(samples, is_held, strict=True) if not held], narrow)
        for sample in (sample for sample, held in zip(samples, is_held, strict=True) if held):
            yield sample.speedup if any(region.holds(sample) for region in rule) else 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="+", type=Path, help="they may be compressed")
    parser.add_argument("--output", type=Path, default=Path("src/accelerate/rule.txt"))
    args = parser.parse_args()
    rows = read(args.measurements)

    lines = [f"# Fitted to {len(rows)} passes on: {', '.join(sorted({row['card'] for row in rows}))}."]
    print(f"{'held out':<34}{'layers':>7}{'mean':>7}{'ideal':>7}{'worst':>7}{'under 0.95':>11}")
    for name, samples in sorted(by_family_and_pass(rows).items()):
        narrow = LENIENT if name.startswith(FUSED) else NARROW
        held = list(held_out_speedups(samples, narrow))
        mean, ideal = map(statistics.geometric_mean, (held, [max(sample.speedup, 1) for sample in samples]))
        if mean >= LEAST_HELD_OUT:
            lines += [f"{name} {region}" for region in fit(samples, narrow)]
        else:
            held, mean = [1.0] * len(held), 1.0
        print(f"{name:<34}{len(held):>7}{mean:>7.2f}{ideal:>7.2f}{min(held):>7.2f}{sum(s < 0.95 for s in held):>11}")
    args.output.write_text(HEADER + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
