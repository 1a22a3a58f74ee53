#!/usr/bin/env python3
"""Draws the README's chart from the table that `cargo bench --bench models` prints."""

import argparse
import sys
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

SERIES = {"Ratio": ("Step by step", "#1f77b4"), "Graph ratio": ("Both as CUDA graphs", "#ff9f40")}


def read_models(text: str) -> list[dict[str, str]]:
    lines = dropwhile(lambda line: not line.startswith("| Model |"), text.splitlines())
    table = [[cell.strip() for cell in line.strip("|").split("|")] for line in takewhile(lambda s: s[:1] == "|", lines)]
    if len(table) < 3 or not SERIES.keys() <= set(table[0]):
        raise ValueError("it has no table of the models benchmark")
    return [dict(zip(table[0], row, strict=True)) for row in table[2:]]


def draw(models: list[dict[str, str]]) -> Figure:
    models = sorted(models, key=lambda model: float(model["Ratio"].removesuffix("x")))
    figure = Figure(figsize=(8, 0.8 + 0.5 * len(models)), layout="constrained")
    axes = figure.subplots()
    for offset, (column, (label, colour)) in zip((0.2, -0.2), SERIES.items(), strict=True):
        widths = [float(model[column].removesuffix("x")) - 1 for model in models]
        bars = axes.barh([i + offset for i in range(len(models))], widths, 0.4, left=1, label=label, color=colour)
        axes.bar_label(bars, [model[column] for model in models], padding=3, fontsize=9)
    axes.set_yticks(range(len(models)), [f"{model['Model']}\n{model['Input']}" for model in models], fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.margins(x=0.1)
    axes.set_xlabel("Speed of a training step, against tch's layers")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the benchmark's output, or a page that holds it")
    parser.add_argument("chart", type=Path, help="an SVG file")
    args = parser.parse_args()
    # Text stays text, and the same table gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tch-ops"})
    try:
        draw(read_models(args.table.read_text())).savefig(args.chart, metadata={"Date": None})
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot draw {args.table}: {error}")


if __name__ == "__main__":
    main()
