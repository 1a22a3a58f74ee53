"""The example that trains in Python and runs in Rust."""

import sys

import numpy as np
import pytest
import torch
from conftest import LIBRARY
from PIL import Image
from test_checkpoints import EXAMPLES, assert_fails, run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "sharpener.pt"
    result = run(sys.executable, "examples/from_python/export.py", path, "--library", LIBRARY)
    assert result.returncode == 0, result.stderr
    return path


def test_rust_gives_the_picture_that_python_does(model, device, tmp_path):
    picture, out = tmp_path / "in.png", tmp_path / "out.png"
    pixels = torch.randint(96, 160, (19, 24, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(picture)
    assert run(EXAMPLES / "from_python", model, picture, out, *["--cpu"] * (device == "cpu")).returncode == 0
    expected = torch.jit.load(model)(pixels.permute(2, 0, 1)[None] / 255)[0].detach().permute(1, 2, 0).clamp(0, 1) * 255
    np.testing.assert_allclose(np.asarray(Image.open(out)), expected, rtol=0, atol=0.51)
    assert not np.array_equal(np.asarray(Image.open(out)), pixels)


def test_a_file_that_is_no_model_is_named(tmp_path):
    picture = tmp_path / "in.png"
    Image.new("L", (5, 4)).save(picture)
    assert_fails(run(EXAMPLES / "from_python", picture, picture, tmp_path / "out.png"), f"cannot load {picture}")
