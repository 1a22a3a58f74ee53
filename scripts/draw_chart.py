#!/usr/bin/env python3
"""Draws the README's chart from the manual's table of eager PyTorch, torch.compile and our backend."""

import argparse
import sys
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

SERIES = {
    "Eager ms": ("Eager PyTorch", "#b0b7bf"),
    "Inductor ms": ("torch.compile", "#1f77b4"),
    "Ours ms": ('torch.compile(backend="tch_ops")', "#ff9f40"),
}
PANELS = {"train-bf16": "A training step, batch 64, bf16", "infer-f16": "Inference, batch 1, f16"}


def read_times(text: str) -> list[dict[str, str]]:
    lines = dropwhile(lambda line: not all(f"| {column} |" in line for column in SERIES), text.splitlines())
    table = [[cell.strip() for cell in line.strip("|").split("|")] for line in takewhile(lambda s: s[:1] == "|", lines)]
    if len(table) < 3:
        raise ValueError("it has no table of torch.compile's times")
    return [dict(zip(table[0], row, strict=True)) for row in table[2:] if "-" not in row]


def draw(times: list[dict[str, str]]) -> Figure:
    figure = Figure(figsize=(9, 1.4 + 0.35 * len(times)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (setting, title) in zip(panels, PANELS.items(), strict=True):
        rows = [row for row in times if row["Setting"] == setting]
        for offset, (column, (label, colour)) in zip((0.27, 0, -0.27), SERIES.items(), strict=True):
            places = [offset - i for i in range(len(rows))]
            bars = axes.barh(places, [float(row[column]) for row in rows], 0.27, label=label, color=colour)
            axes.bar_label(bars, [row[column] for row in rows], padding=3, fontsize=9)
        axes.set_yticks([-i for i in range(len(rows))], [row["Network"] for row in rows], fontsize=9)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("ms")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a page that holds it")
    parser.add_argument("chart", type=Path, help="an SVG file")
    args = parser.parse_args()
    # Text stays text, and the same table gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tch-ops"})
    try:
        draw(read_times(args.table.read_text())).savefig(args.chart, metadata={"Date": None})
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot draw {args.table}: {error}")


if __name__ == "__main__":
    main()
