"""The conversion script and the examples, run as users run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

EXAMPLES = Path(os.environ.get("TCH_OPS_EXAMPLES", "target/release/examples"))


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def convert(*arguments):
    return run(sys.executable, "scripts/convert_checkpoint.py", *arguments)


def assert_fails(result, text):
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and text in result.stderr, result.stderr


@pytest.mark.parametrize("key, prefix, zipped", [("state_dict", "", False), ("net", "module.", True), (None, "", True)])
def test_a_checkpoint_saved_on_a_gpu_converts(key, prefix, zipped, tmp_path, monkeypatch):
    shared = torch.randn(3, 4)
    weights = {"a": shared, "b.module.c": shared.T}
    stored = {prefix + name: value for name, value in weights.items()}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    stored = {"epoch": 3, key: stored} if key else stored
    torch.save(stored, tmp_path / "net.torch", _use_new_zipfile_serialization=zipped)
    assert convert(tmp_path / "net.torch").returncode == 0
    torch.testing.assert_close(load_file(tmp_path / "net.safetensors"), weights, rtol=0, atol=0)


def test_a_bad_checkpoint_gets_one_line_and_loses_nothing(tmp_path):
    source, target = tmp_path / "in.pt", tmp_path / "out.safetensors"
    target.write_text("earlier")
    torch.save(torch.nn.Linear(1, 1), source)
    assert_fails(convert(source, target), "plain weights")
    assert_fails(convert(source, source), "would replace it")
    assert target.read_text() == "earlier"


def adder(path, dimensions):
    """Gives twice each value, plus the positive part of the one before it along the first spatial axis."""
    weight = torch.zeros(1, 1, *[3] * dimensions)
    weight[(0, 0, 0, *[1] * (dimensions - 1))] = 1
    block = {"msd_block.weight0": weight, "msd_block.bias": torch.zeros(1)}
    last = {"weight": torch.tensor([[[2.0], [1.0]]]), "bias": torch.zeros(1)}
    save_file(block | {f"final_layer.linear.{name}": value for name, value in last.items()}, path)
    return lambda x: 2 * x + np.concatenate([x[:1], x[:-1]]).clip(0)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_msd_apply_keeps_floats_unscaled_and_slices_in_order(dimensions, tmp_path):
    expected = adder(tmp_path / "net.safetensors", dimensions)
    volume = np.random.default_rng(0).normal(0, 5000, (11, 6, 7)).astype(np.float32)
    (tmp_path / "in").mkdir()
    for index, values in enumerate(volume):
        Image.fromarray(values).save(tmp_path / f"in/slice{index}.tif")
    result = run(EXAMPLES / "msd_apply", tmp_path / "net.safetensors", tmp_path / "in", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    got = np.stack([Image.open(tmp_path / f"out/slice{index}.tif") for index in range(11)])
    np.testing.assert_allclose(got, expected(volume) if dimensions == 3 else list(map(expected, volume)), atol=1e-2)


def test_msd_apply_takes_a_picture_and_names_what_is_wrong(tmp_path):
    net, picture, out = tmp_path / "net.safetensors", tmp_path / "in.png", tmp_path / "out.png"
    expected = adder(net, 2)
    values = np.arange(42, dtype=np.uint8).reshape(6, 7)
    Image.fromarray(values).save(picture)
    assert run(EXAMPLES / "msd_apply", net, picture, out).returncode == 0
    np.testing.assert_array_equal(Image.open(out), expected(values))
    assert_fails(run(EXAMPLES / "msd_apply", net, picture, picture), "is the input")
    assert_fails(run(EXAMPLES / "msd_apply", picture, picture, out), "cannot load")
    assert_fails(run(EXAMPLES / "msd_apply", net, tmp_path / "absent.tif", out), "absent.tif")
    Image.new("RGB", (4, 4), "red").save(picture)
    assert_fails(run(EXAMPLES / "msd_apply", net, picture, out), "takes 1 channels")


def test_denoise_beats_a_gaussian_blur(device, tmp_path):
    options = ["--steps", 300, "--depth", 10, "--output", tmp_path / "out.png", "--model", tmp_path / "out.pt"]
    result = run(EXAMPLES / "denoise", *options, *["--cpu"] * (device == "cpu"))
    assert result.returncode == 0 and f"device: {device}" in result.stdout.lower(), result.stdout + result.stderr
    noisy, blurred, denoised = map(float, re.findall(r"([\d.]+) dB", result.stdout))
    assert noisy < blurred < denoised


@pytest.mark.parametrize("name, mode", [("in.jpg", "RGB"), ("in.tif", "I;16"), ("in.png", "RGBA")])
def test_denoise_takes_the_users_picture(name, mode, tmp_path):
    options = ["--steps", 2, "--depth", 2, "--output", tmp_path / "out.png", "--model", tmp_path / "out.pt"]
    assert_fails(run(EXAMPLES / "denoise", tmp_path / name, *options), "cannot read")
    (tmp_path / name).write_text("no picture")
    assert_fails(run(EXAMPLES / "denoise", tmp_path / name, *options), "cannot read")
    Image.new(mode, (64, 20)).save(tmp_path / name)
    assert run(EXAMPLES / "denoise", tmp_path / name, *options).returncode == 0
    assert Image.open(tmp_path / "out.png").size == (48, 20)
    x = torch.rand(1, 1 if mode == "I;16" else 3, 9, 11)
    assert torch.jit.load(tmp_path / "out.pt")(x).shape == x.shape
