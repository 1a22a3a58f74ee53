"""The derain example against SPANet in plain PyTorch."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from test_checkpoints import EXAMPLES, assert_fails, run

DIRECTIONS = {"up": (2, True), "right": (3, False), "down": (2, False), "left": (3, True)}


def random_weights():
    shapes = {
        "conv_in.0": (32, 3, 3),
        "conv_out.0": (3, 32, 3),
        "SAM1.conv_in": (32, 32, 3),
        "SAM1.conv_out": (1, 32, 1),
    }
    shapes |= {f"SAM1.conv{i}": (32, 128, 3) for i in (2, 3)}
    shapes |= {f"res_block{i}.group1.conv{j}": (32, 32, k) for i in range(1, 18) for j, k in enumerate([1, 3, 1], 1)}
    weights = {f"{name}.weight": torch.randn(o, c, k, k) / (c**0.5 * k) for name, (o, c, k) in shapes.items()}
    for name in (f"SAM1.irnn{i}.{direction}_weight" for i in (1, 2) for direction in DIRECTIONS):
        weights |= {f"{name}.weight": torch.rand(32, 1, 1, 1) - 0.5, f"{name}.bias": torch.randn(32)}
    return weights


def spanet(weights, x):
    def conv(x, name, dilation=1):
        return torch.conv2d(x, weights[f"{name}.weight"].double(), padding="same", dilation=dilation)

    def scan(x, name, axis, reverse):
        weight, bias = (weights[f"{name}.{part}"].view(-1, 1) for part in ("weight", "bias"))
        first, *lines = x.unbind(axis)[:: -1 if reverse else 1]
        states = [first.relu()]
        states.extend((weight * states[-1] + bias + line).relu() for line in lines)
        return torch.stack(states[:: -1 if reverse else 1], axis)

    def irnn(x, name):
        return torch.cat([scan(x, f"{name}.{direction}_weight", *way) for direction, way in DIRECTIONS.items()], 1)

    z, mask = conv(x, "conv_in.0").relu(), 1
    for i in range(1, 18):
        if i in (4, 7, 10, 13):
            mask = conv(irnn(conv(z, "SAM1.conv_in"), "SAM1.irnn1"), "SAM1.conv2")
            mask = conv(conv(irnn(mask, "SAM1.irnn2"), "SAM1.conv3").relu(), "SAM1.conv_out").sigmoid()
        name = f"res_block{i}.group1.conv"
        change = conv(conv(conv(z, f"{name}1").relu(), f"{name}2", 2).relu(), f"{name}3")
        z = (change * (mask if i <= 15 else 1) + z).relu()
    return conv(z, "conv_out.0")


def test_derain_matches_plain_pytorch(device, tmp_path):
    net, picture, out = tmp_path / "net.safetensors", tmp_path / "in.png", tmp_path / "out.npy"
    weights, pixels = random_weights(), torch.randint(256, (19, 24, 3), dtype=torch.uint8)
    save_file(weights, net)
    Image.fromarray(pixels.numpy()).save(picture)
    assert run(EXAMPLES / "derain", net, picture, out, *["--cpu"] * (device == "cpu")).returncode == 0
    expected = spanet(weights, pixels.permute(2, 0, 1).flip(0)[None].double() / 255)[0].flip(0)
    np.testing.assert_allclose(np.load(out), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def test_derain_takes_a_grey_picture_and_names_what_is_wrong(tmp_path):
    net, picture, out = tmp_path / "net.safetensors", tmp_path / "in.png", tmp_path / "out.png"
    weights = random_weights()
    save_file(weights, net)
    Image.new("L", (5, 4)).save(picture)
    assert run(EXAMPLES / "derain", net, picture, out).returncode == 0
    assert Image.open(out).size == (5, 4)
    assert_fails(run(EXAMPLES / "derain", net, picture, picture), "is the input")
    assert_fails(run(EXAMPLES / "derain", net, picture, tmp_path / "out.txt"), "must end in")
    save_file(weights | {"SAM1.conv2.weight": torch.ones(1)}, net)
    assert_fails(run(EXAMPLES / "derain", net, picture, out), "`SAM1.conv2.weight` is [1]")
    del weights["conv_in.0.weight"]
    save_file(weights, net)
    assert_fails(run(EXAMPLES / "derain", net, picture, out), "no tensor `conv_in.0.weight`")
