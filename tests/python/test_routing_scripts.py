"""The scripts that measure and fit the rule, without a GPU."""

import contextlib
import gzip
import itertools
import json
import os
import random
import subprocess
import sys

import pytest
import routing
import torch

sys.path.insert(0, "scripts/routing")
import fit  # noqa: E402
import layers  # noqa: E402
import measure  # noqa: E402
import retime  # noqa: E402
import samples  # noqa: E402
import time_compiled  # noqa: E402
import time_networks  # noqa: E402


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(measure, "BATCHES", [2])
    torch.ops.tch_ops._route_cpu()
    collector = layers.Collector()
    norms = torch.nn.BatchNorm2d(4), torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(5)
    network = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 5, groups=4), *norms, torch.nn.Linear(5, 3)).to("meta")
    with collector:
        network(torch.empty(2, 4, 9, 9, device="meta"))
    assert {layer.kind() for layer in collector.layers} == {
        "depthwise",
        "batch norm",
        "layer norm",
        "group norm",
        "linear",
    }

    def timer(step):
        step()
        return {"always": 1.0, "off": 3.0}[torch.ops.tch_ops.acceleration()]

    others = [min(layers.other_depthwise_layers(*form), key=lambda layer: layer.image) for form in layers.FORMS]
    kinds = [[layer] for layer in sorted(collector.layers) + others]
    endless = measure.measurements(kinds, "", "cpu", timer, contextlib.nullcontext)
    rows = [*itertools.islice(endless, 200)]
    endless.close()
    return rows


def test_each_pass_of_a_layer_is_timed_on_both_sides(measured):
    assert {(row["family"], row["pass"]) for row in measured} >= {
        *itertools.product(
            [f"depthwise-{form}" for form in ["1d", "2d", "3d", "transposed"]], ["forward", "dgrad", "wgrad"]
        ),
        *itertools.product(["batch-norm-train", "layer-norm", "group-norm"], ["forward", "backward"]),
        ("batch-norm-eval", "forward"),
        ("gemm-vector", "forward"),
    }
    assert all((row["ours"], row["libtorch"]) == (1, 3) for row in measured)
    assert {row["features"]["batch"] for row in measured if "nhwc" in row["features"]} == {2}
    depthwise = [row for row in measured if row["family"] == "depthwise-2d"]
    assert {(row["pass"], row["features"]["is_plain"]) for row in depthwise} == {
        *itertools.product(["forward", "dgrad", "wgrad"], [0, 1])
    }
    assert {name for row in measured for name in row["features"]} >= fit.BOUNDED


def test_a_pass_is_rebuilt_from_its_row_and_keeps_libtorchs_time(measured):
    with routing.mode("always"):
        again = [retime.retimed(row, "cpu", lambda _: 2.0) for row in measured]
    assert again == [row | {"ours": 2.0} for row in measured]


@pytest.mark.parametrize("setting", time_networks.SETTINGS.values())
def test_a_networks_step_shows_a_wrong_layer_in_a_block_that_starts_at_zero(setting):
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm2d(4)
    torch.nn.init.zeros_(norm.weight)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), norm, torch.nn.Dropout())
    time_networks.enliven(model, torch.randn(8, 3, 9, 9))
    job = time_networks.Job(model, 9, setting)
    assert job.step().dtype == setting.dtype and job.error() < 1e-2
    job.model[0].weight.data.neg_()
    assert job.error() > 1


@pytest.mark.parametrize(("setting", "passes"), [("train-f32", 3), ("infer-f16", 1)])
def test_each_pass_that_a_setting_runs_is_autotuned_out_of_turn(setting, passes, monkeypatch):
    monkeypatch.setattr(torch._C, "_select_conv_backend", lambda *_: "Cudnn")
    layer, asides = layers.Layer((8, 5, 5), (4, 8, 3, 3), window=((1, 1),) * 3), []

    @contextlib.contextmanager
    def aside():
        with torch.profiler.profile(acc_events=True) as profile:
            yield
        asides.append({event.name for event in profile.events()})

    time_networks.autotune(layer, time_networks.SETTINGS[setting], aside)
    assert len(asides) == passes and "aten::convolution" in asides[0]
    assert all("ConvolutionBackward0" in names for names in asides[1:])


def test_the_networks_table_has_means_and_marks_wrong_results():
    off = {"error": 0.01, "loop": 3000, "graph": 2000}
    rows = [
        {"network": name, "setting": "train-f32", "off": off, "auto": {"error": error, "loop": 3000, "graph": graph}}
        for name, error, graph in [("b", float("nan"), 2000), ("a", 0.03, 500)]
    ]
    assert time_networks.table(rows).splitlines()[2:] == [
        "| a | 2.00 → 0.50, 4.00x (1.00x) |",
        "| b | WRONG |",
        "| Geometric mean | 2.00x (1.00x) |",
    ]


def negates(module, _):
    return lambda *inputs: [-output for output in module(*inputs)]


@pytest.mark.parametrize(("backend", "ratio"), [("aot_eager", "1.50x"), (negates, "WRONG")])
def test_each_backend_is_checked_and_timed(backend, ratio, monkeypatch):
    monkeypatch.setattr(time_compiled, "BACKENDS", ("eager", backend))
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    job, times = time_networks.Job(model, 9, time_networks.SETTINGS["train-bf16"]), [2000, 3000, 8000]

    def timer(step):
        step()
        return times.pop()

    assert time_compiled.compare(job, timer) == ["8.000", "3.000", "2.000", ratio]


TAKING_TURNS = """
import ctypes, sys, time
from pathlib import Path
sys.path.insert(0, "scripts/routing")
from turns import Turns, run_workers

def work(worker):
    turns = Turns(Path(sys.argv[1]))
    for _ in range(5):
        with turns.aside():
            time.sleep(0.01)
            ctypes.CDLL(None).cudnnBackendExecute(None, None, None)
            print(worker, file=turns.file)
            time.sleep(0.05)
        print(worker, file=turns.file)
    turns.give_up()

if __name__ == "__main__":
    run_workers(2, work)
"""


@pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="needs cuDNN")
def test_a_turn_starts_when_cudnn_runs_a_plan(tmp_path):
    (tmp_path / "main.py").write_text(TAKING_TURNS)
    subprocess.run([sys.executable, tmp_path / "main.py", tmp_path / "log"], check=True, timeout=300)
    lines = (tmp_path / "log").read_text().split()
    assert lines[::2] == lines[1::2] and sorted(lines) == ["0"] * 10 + ["1"] * 10


def invented_samples(count, seed):
    """We lose on small inputs and at stride 2, gain a little on middling ones, and much on large ones."""
    draw = random.Random(seed)
    for index in range(count):
        features = {
            "inputs": int(10 ** draw.uniform(2, 8)),
            "stride": draw.choice([1, 2]),
            "width": draw.randint(1, 99),
        }
        speedup = 0.5 if features["stride"] == 2 or features["inputs"] < 1e4 else 1.2 if features["inputs"] < 1e6 else 3
        yield fit.Sample(str(index), features, speedup * draw.uniform(0.98, 1.02), 1000)


def test_the_rule_finds_the_borders_and_does_not_reach_beyond_its_samples():
    rule = fit.fit([*invented_samples(600, 0)])

    def margins(inputs, stride):
        sample = fit.Sample("", {"inputs": inputs, "stride": stride, "width": 7}, 1, 1000)
        return {str(region).split()[0] for region in rule if region.holds(sample)}

    assert [margins(inputs, 1) for inputs in (5, 8000, 12_000, 800_000)] == [set(), set(), {"narrow"}, {"narrow"}]
    assert "wide" in margins(1_200_000, 1) and "wide" in margins(10**10, 1)
    assert margins(10**7, 2) == margins(10**7, 3) == set()


def test_a_narrow_stretch_of_wins_among_losses_is_not_trusted(monkeypatch):
    samples = [
        fit.Sample(str(step), {"inputs": int(1000 * 1.1**step)}, 1.2 if 20 <= step < 26 or step >= 50 else 0.5, 1000)
        for step in range(80)
    ]

    def taken():
        rule = fit.fit(samples)
        return [any(region.holds(samples[step]) for region in rule) for step in (10, 23, 70)]

    assert taken() == [False, False, True]
    monkeypatch.setattr(fit, "QUANTILE", 1)
    assert taken() == [False, True, True]


def test_a_width_of_groups_that_wins_between_two_that_lose_is_taken_alone():
    def layer(width, step, groups=4):
        features = {"inputs": int(1000 * 1.1**step), "groups": groups, "channels": width, "filters": width}
        return fit.Sample(f"{width} {step}", features, 4 if width == 24 else 0.6, 1000)

    losses = [layer(width, step) for width in (16, 32) for step in range(80)]
    rule = fit.fit(losses + [layer(24, step) for step in range(0, 80, 10)])
    layers = [layer(24, 35), layer(24, 75, 9), layer(24, 35, 1), layer(16, 35), layer(28, 35), layer(32, 35)]
    assert [any(region.holds(own) for region in rule) for own in layers] == [True, True] + [False] * 4


@pytest.mark.parametrize(("microseconds", "is_routed"), [(4, False), (400, True)])
def test_a_lead_of_under_a_microsecond_is_left_alone(microseconds, is_routed):
    samples = [fit.Sample(str(size), {"inputs": size}, 1.1, microseconds) for size in range(1, 30)]
    assert bool(fit.fit(samples)) == is_routed


def test_each_ending_costs_libtorch_a_launch_and_a_pass_unless_it_was_timed():
    def row(layer, name, bias, ours, family="conv-direct"):
        features = {"bias": bias, "outputs": 1_075_000, "bytes": 2, "tensor_cores": 1, "is_plain": 1}
        return {"layer": layer, "family": family, "pass": name, "ours": ours, "libtorch": 8, "features": features}

    rows = [row("a", "forward", 0, 10), row("b", "forward", 1, 10), row("c", "forward", 0, 10, "gemm-wgmma")]
    rows += [row("b", "dgrad", 0, 1), row("a", "dgrad", 0, 4), row("a", "wgrad", 0, 40, "conv-halo")]
    groups = samples.by_family_and_pass(rows)
    assert [name for name in groups if name.startswith("fused")] == ["fused-conv-direct forward"]
    got = {
        (sample.layer, sample.features["endings"], sample.features["trains"]): sample.speedup
        for sample in groups["fused-conv-direct forward"]
    }
    assert got == {("a", 1, 0): 1.1, ("a", 2, 0): 1.4, ("a", 1, 1): 0.5, ("b", 1, 0): 0.8, ("b", 2, 0): 1.1}


def test_a_rewritten_model_takes_small_losses_for_its_gains():
    layers = [fit.Sample(str(size), {"inputs": size}, [0.9, 1.3, 1.3][size % 3], 1000) for size in range(1, 90)]
    assert not fit.fit(layers)
    rule = fit.fit(layers, fit.LENIENT)
    assert all(any(region.holds(layer) for region in rule) for layer in layers[::10])


@pytest.mark.parametrize(("name", "pack"), [("times.jsonl", bytes), ("times.jsonl.gz", gzip.compress)])
def test_the_file_has_a_line_for_each_region(name, pack, tmp_path):
    row = {"family": "f", "pass": "dgrad", "card": "A card", "ours": 1000}
    lines = [
        json.dumps(row | {"layer": s.layer, "features": s.features, "libtorch": 1000 * s.speedup})
        for s in invented_samples(300, 1)
    ]
    (tmp_path / name).write_bytes(pack("\n".join(lines).encode()))
    command = [sys.executable, fit.__file__, tmp_path / name, "--output", tmp_path / "rule.txt"]
    assert "f dgrad" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    words = [line.split("#")[0].split() for line in (tmp_path / "rule.txt").read_text().splitlines()]
    assert [(line[:3], line[3][-2:], line[4:]) for line in words if line] == [
        (["f", "dgrad", margin], "..", ["stride=1"]) for margin in ["wide", "narrow"]
    ]


def test_the_rule_does_not_depend_on_the_cpus_vector_units(tmp_path):
    with gzip.open("scripts/routing/times.jsonl.gz", "rt") as file:
        lines = [
            line for line in file if (row := json.loads(line))["family"] == "conv-halo" and row["pass"] == "forward"
        ]
    (tmp_path / "times.jsonl").write_text("".join(lines))

    def rule(disabled):
        command = [sys.executable, fit.__file__, tmp_path / "times.jsonl", "--output", tmp_path / "rule.txt"]
        subprocess.run(command, env=os.environ | {"NPY_DISABLE_CPU_FEATURES": disabled}, check=True)
        return (tmp_path / "rule.txt").read_text()

    everything = rule("")
    assert "conv-halo forward" in everything and everything == rule("X86_V4 AVX512_ICL AVX512_SPR")
