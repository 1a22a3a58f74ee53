"""`tch-msd train`, and `apply` on what it made."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

TCH_MSD = Path(os.environ.get("TCH_OPS_EXAMPLES", "target/release"), "tch-msd").resolve()
SMALL = ["--depth", "5", "--patch", "24", "--batch", "4"]


@pytest.fixture
def clean(tmp_path, monkeypatch):
    """Smooth blobs, saved with and without noise."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    volume = gaussian_filter(random.normal(size=(16, 48, 56)), 2.5)
    volume = 30000 + 3000 * volume / volume.std()
    tifffile.imwrite("clean.tif", volume.astype("uint16"))
    tifffile.imwrite("noisy.tif", random.normal(volume, 2000).astype("uint16"))
    return volume


def run(*arguments, fails=None):
    done = subprocess.run([TCH_MSD, *arguments], capture_output=True, text=True)
    assert done.returncode == (0 if fails is None else 1) and (fails or "") in done.stderr, done.stderr
    assert "Warning:" not in done.stderr
    return done.stdout


def applied(network="net.safetensors", source="noisy.tif"):
    run("apply", network, source, "out.tif")
    return tifffile.imread("out.tif")


@pytest.mark.parametrize("form, most", [([], 800), (["--slab", "5"], 600), (["--3d", "--patch", "12"], 600)])
def test_it_learns_to_denoise(form, most, clean):
    """The noise is 2000."""
    small = SMALL[:2] if "--3d" in form else SMALL
    assert "RMS error" in run("train", "net.safetensors", "noisy.tif", "clean.tif", "--steps", "300", *small, *form)
    assert np.std(applied() - clean) < most
    table = np.genfromtxt("net.loss.csv", delimiter=",", names=True)
    assert list(table["step"]) == [100, 200, 300] and table["validation_rms_error"][-1] < 1.3 * most
    assert Image.open("net.preview.png").width in (3 * 24, 3 * 12)
    run("apply", "net.safetensors", "noisy.tif", "wrong.tif", "--dilations", "2", fails="trained with the dilations")


def test_a_few_strokes_teach_a_segmentation(clean):
    truth = np.where(clean > 30000, 300, 7).astype("uint16")
    strokes = np.zeros_like(truth)
    strokes[[3, 8, 12], ::3] = truth[[3, 8, 12], ::3]
    tifffile.imwrite("strokes.tif", strokes)
    run("train", "net.safetensors", "noisy.tif", "strokes.tif", "--segment", "--unlabelled=0", "--steps=200", *SMALL)
    labels = applied()
    assert labels.dtype == np.uint16 and set(np.unique(labels)) == {7, 300} and np.mean(labels == truth) > 0.88


def test_held_out_and_nan_targets_teach_nothing(clean):
    target = clean.astype("float32")
    target[:, :, :20] = np.nan
    losses = []
    for offset in [0, 9000]:
        target[[4, 14]] += offset
        tifffile.imwrite("target.tif", target)
        run("train", "net.safetensors", "noisy.tif", "target.tif", "--steps=20", "--restart", "--cpu", *SMALL)
        losses.append(np.genfromtxt("net.loss.csv", delimiter=",", names=True))
    assert losses[0]["training_loss"] == losses[1]["training_loss"]
    assert losses[0]["validation_loss"] < losses[1]["validation_loss"] / 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_to_the_same_network(stop, clean):
    options = ["noisy.tif", "clean.tif", "--steps", "500", "--cpu", *SMALL]
    run("train", "whole.safetensors", *options)
    with subprocess.Popen([TCH_MSD, "train", "net.safetensors", *options], stdout=subprocess.PIPE, text=True) as child:
        next(line for line in child.stdout if line.startswith("step 100"))
        child.send_signal(stop)
        assert child.wait() == (130 if stop == signal.SIGINT else -stop)
    run("train", "net.safetensors", *options, "--seed", "1", fails="a run with seed 0, and this one has seed 1")
    assert "resuming after step" in run("train", "net.safetensors", *options)
    for ending in ["safetensors", "loss.csv"]:
        assert Path(f"net.{ending}").read_bytes() == Path(f"whole.{ending}").read_bytes()


def test_bad_pairs_are_named_and_lose_nothing(clean):
    tifffile.imwrite("short.tif", clean[:5].astype("uint16"))
    tifffile.imwrite("narrow.tif", clean[..., :9].astype("uint16"))
    tifffile.imwrite("holes.tif", np.where(clean > 38000, np.nan, clean))
    Path("old.safetensors").write_text("earlier")
    before = set(Path().iterdir())
    run("train", "net.safetensors", "noisy.tif", "short.tif", fails="short.tif has 5")
    run("train", "net.safetensors", "noisy.tif", "narrow.tif", fails="narrow.tif is 9 x 48")
    run("train", "net.safetensors", "holes.tif", "clean.tif", fails="holes.tif holds NaN")
    run("train", "net.safetensors", "noisy.tif", "clean.tif", "--segment", fails="no labels")
    run("train", "net.safetensors", "noisy.tif", "clean.tif", "noisy.tif", fails="needs a target")
    run("train", "noisy.tif", "clean.tif", "net.safetensors", fails="checkpoint comes first")
    run("train", "old.safetensors", "noisy.tif", "clean.tif", fails="--restart")
    assert set(Path().iterdir()) == before and Path("old.safetensors").read_text() == "earlier"


def test_the_stored_checkpoint_still_applies(tmp_path):
    expected = np.load("tests/fixtures/tch_msd_v1.npz")
    tifffile.imwrite(tmp_path / "in.tif", expected["x"], photometric="minisblack")
    run("apply", "tests/fixtures/tch_msd_v1.safetensors", tmp_path / "in.tif", tmp_path / "out.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), expected["y"], strict=True)
