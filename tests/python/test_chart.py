"""The README's chart."""

import re
import sys
from pathlib import Path

from test_checkpoints import assert_fails, run


def texts(chart):
    return re.findall(r">([^<>]+)</text>", chart.read_text())


def test_the_chart_shows_the_documented_figures(tmp_path):
    assert run(sys.executable, "scripts/draw_chart.py", "docs/performance.md", tmp_path / "chart.svg").returncode == 0
    assert {"resnet50", "torch.compile"} <= set(texts(tmp_path / "chart.svg"))
    assert texts(tmp_path / "chart.svg") == texts(Path("docs/speed.svg"))


def test_a_page_without_the_table_is_an_error(tmp_path):
    assert_fails(run(sys.executable, "scripts/draw_chart.py", "README.md", tmp_path / "chart.svg"), "no table")
