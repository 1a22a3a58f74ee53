"""`tch-msd apply` and `msd_apply` on stacks as tifffile and Pillow write them."""

import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from safetensors.torch import save_file

import tch_ops

TCH_MSD = Path(os.environ.get("TCH_OPS_EXAMPLES", "target/release"), "tch-msd")
MSD_APPLY = Path(os.environ.get("TCH_OPS_EXAMPLES", "target/release/examples"), "msd_apply")
VOLUME = np.random.default_rng(0).integers(0, 120, (12, 20, 28))
BYTES, WORDS = VOLUME.astype("uint8"), (VOLUME * 500).astype("uint16")


def mixer(path, matrix=((1,),)):
    """A network that multiplies the channels by a matrix."""
    outputs, inputs = np.shape(matrix)
    tensors = {"msd_block.weight0": torch.zeros(1, inputs, 3, 3), "msd_block.bias": torch.zeros(1)}
    weight = torch.cat([torch.tensor(np.array(matrix)).float(), torch.zeros(outputs, 1)], 1)[..., None]
    save_file(tensors | {"final_layer.linear.weight": weight, "final_layer.linear.bias": torch.zeros(outputs)}, path)
    return path


@pytest.fixture
def apply(tmp_path):
    def run(source, *options, network=None, program=(TCH_MSD, "apply"), output="out.tif", fails=None):
        network, before = network or mixer(tmp_path / "net.safetensors"), set(tmp_path.rglob("*"))
        command = map(str, [*program, network, source, tmp_path / output, *options])
        done = subprocess.run(list(command), capture_output=True, text=True, timeout=120)
        if fails is None:
            assert done.returncode == 0, done.stderr
            return tmp_path / output
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
        assert all(part in done.stderr for part in fails), done.stderr
        assert set(tmp_path.rglob("*")) - {network} == before - {network}

    return run


def saved(data, **options):
    return lambda path: tifffile.imwrite(path, data, **options)


def page_by_page(path):
    with tifffile.TiffWriter(path) as file:
        for plane in WORDS:
            file.write(plane)
            file.write(BYTES[0, ::4, ::4], subfiletype=1)


def with_pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(WORDS, subifds=1, tile=(16, 16), metadata={"axes": "ZYX"})
        file.write(WORDS[:, ::2, ::2], subfiletype=1)


def by_pillow(path):
    first, *rest = map(Image.fromarray, BYTES)
    first.save(path, "tiff", save_all=True, append_images=rest, compression="tiff_lzw")


RAMP = np.tile(np.arange(256, dtype="uint16") * 257, (3, 1))
SIGNED_BY_IMAGEJ = {"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0}
FORMS = {
    **{kind: (saved((VOLUME - 60).astype(kind)), VOLUME - 60) for kind in ["i1", "i2", "i4", "i8", "f2", "f4", "f8"]},
    "u2": (saved(WORDS), WORDS),
    "u4": (saved(VOLUME.astype("u4") << 25), VOLUME << 25),
    "u8": (saved(VOLUME.astype("u8")), VOLUME),
    "bits": (saved(VOLUME > 60, photometric="minisblack"), VOLUME > 60),
    **{name: (saved(WORDS, compression=name), WORDS) for name in ["lzw", "zlib", "zstd", "packbits"]},
    "predictor": (saved(WORDS, compression="zlib", predictor=True, byteorder=">"), WORDS),
    "float predictor": (saved(VOLUME.astype("f4"), compression="zlib", predictor=True, tile=(16, 16)), VOLUME),
    "tiles": (saved(WORDS, tile=(16, 16), compression="lzw"), WORDS),
    "flat tiles": (saved(WORDS * 0, tile=(16, 16), compression="lzw", byteorder=">", bigtiff=True), WORDS * 0),
    "tiles of bits": (saved(VOLUME > 60, tile=(16, 16), photometric="minisblack"), VOLUME > 60),
    "tiles of planes": (
        saved(np.stack([BYTES] * 3, 1), tile=(16, 16), photometric="rgb", planarconfig="separate"),
        BYTES,
    ),
    "strips": (saved(WORDS, rowsperstrip=3), WORDS),
    "big and big-endian": (saved(WORDS, bigtiff=True, byteorder=">"), WORDS),
    "one header": (saved(WORDS, imagej=True, truncate=True, byteorder=">", metadata={"axes": "ZYX"}), WORDS),
    "one header by tifffile": (saved(WORDS, truncate=True), WORDS),
    "ImageJ's form with no axes given": (saved(WORDS, imagej=True), WORDS),
    "signed by ImageJ": (saved((VOLUME + 32708).astype("u2"), imagej=True, metadata=SIGNED_BY_IMAGEJ), VOLUME - 60),
    "lookup table": (saved(BYTES, imagej=True, colormap=RAMP[:, ::-1], metadata={"axes": "ZYX"}), BYTES),
    "grey palette": (saved(255 - BYTES, colormap=RAMP[:, ::-1]), BYTES),
    "colour palette": (saved(BYTES, colormap=RAMP * np.array([[1], [0], [0]], "u2")), BYTES),
    "white is zero": (saved(255 - BYTES, photometric="miniswhite"), BYTES),
    "grey as RGB": (saved(np.stack([BYTES] * 3, -1), photometric="rgb"), BYTES),
    "grey as planes": (saved(np.stack([BYTES] * 3, 1), photometric="rgb", planarconfig="separate"), BYTES),
    "grey with alpha": (saved(np.stack([BYTES, ~BYTES], -1), photometric="minisblack", extrasamples=[2]), BYTES),
    "Latin-1 text": (saved(WORDS, description=b"5 \xb5m", metadata=None), WORDS),
    "thumbnails": (page_by_page, WORDS),
    "pyramid": (with_pyramid, WORDS),
    "Pillow": (by_pillow, BYTES),
}
# tifffile writes these through imagecodecs, which a machine that runs a pack may lack.
NEED_IMAGECODECS = {"lzw", "zstd", "packbits", "float predictor", "tiles", "flat tiles"}


def pages(path):
    with tifffile.TiffFile(path) as file:
        return np.stack([page.asarray() for page in file.pages])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_values(form, apply, tmp_path):
    if form in NEED_IMAGECODECS:
        pytest.importorskip("imagecodecs")
    save, expected = FORMS[form]
    save(tmp_path / "in.tif")
    np.testing.assert_array_equal(pages(apply(tmp_path / "in.tif", "--unscaled")), expected)


def test_the_example_scales_integers(apply, tmp_path):
    FORMS["one header"][0](tmp_path / "in.tif")
    np.testing.assert_allclose(pages(apply(tmp_path / "in.tif", program=[MSD_APPLY])), WORDS / 65535, rtol=1e-6)


def test_jpeg_colours_are_rgb(apply, tmp_path):
    pytest.importorskip("imagecodecs")
    smooth = np.stack(np.meshgrid(np.arange(32) * 2, np.arange(32) * 3) + (np.full((32, 32), 200),), -1).astype("u1")
    tifffile.imwrite(tmp_path / "in.tif", smooth, compression="jpeg")
    result = apply(tmp_path / "in.tif", "--unscaled", network=mixer(tmp_path / "rgb.safetensors", np.eye(3)))
    np.testing.assert_allclose(tifffile.imread(result), tifffile.imread(tmp_path / "in.tif"), atol=4)


@pytest.mark.parametrize("outputs", [1, 2, 4])
@pytest.mark.parametrize(
    "axes, options, metadata",
    [
        ("TZCYX", {"imagej": True}, {"spacing": 0.5, "unit": "um"}),
        ("TCZYX", {"ome": True}, {"PhysicalSizeZ": 0.5, "PhysicalSizeZUnit": "µm"}),
        ("CTZYX", {}, {"spacing": 0.5}),
    ],
)
def test_a_hyperstack_keeps_its_axes_and_voxel_size(axes, options, metadata, outputs, apply, tmp_path):
    data = np.moveaxis(WORDS.reshape(2, 2, 3, 20, 28), 0, axes.index("C"))
    metadata = {"axes": axes, **metadata}
    tifffile.imwrite(
        tmp_path / "in.tif", data, photometric="minisblack", resolution=(4, 5), metadata=metadata, **options
    )
    apply(tmp_path / "in.tif", fails=["takes 1 channels", "has 2"])
    matrix = np.arange(2 * outputs).reshape(outputs, 2) + 1
    with tifffile.TiffFile(apply(tmp_path / "in.tif", "--unscaled", network=mixer(tmp_path / "m", matrix))) as file:
        expected = np.moveaxis(np.tensordot(matrix, data, (1, axes.index("C"))), 0, axes.index("C"))
        np.testing.assert_array_equal(file.asarray(), expected.squeeze())
        assert file.series[0].axes == (axes if outputs > 1 else axes.replace("C", ""))
        assert file.pages[0].resolution == (4, 5)
        if file.is_ome:
            kept = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        else:
            kept = file.imagej_metadata or file.shaped_metadata[0]
        assert all(kept[key] == value for key, value in metadata.items() if key != "axes")


def test_a_folder_leaves_its_stray_files_out(apply, tmp_path):
    folder = tmp_path / "scan"
    (folder / "logs").mkdir(parents=True)
    for index, plane in enumerate(WORDS):
        tifffile.imwrite(folder / f"rec_{index}.TIF", plane)
    for name in ["._rec_0.TIF", "Thumbs.db", "rec.log"]:
        (folder / name).write_bytes(bytes(100))
    Image.new("RGB", (8, 8), "red").save(folder / "preview.png")
    tifffile.imwrite(folder / "rec_spr.tif", BYTES[0, :5])
    result = apply(folder, "--unscaled", output="new/out")
    assert len(list(result.iterdir())) == 12
    np.testing.assert_array_equal([tifffile.imread(result / f"rec_{index}.TIF") for index in range(12)], WORDS)
    (folder / "rec_7.TIF").write_bytes((folder / "rec_7.TIF").read_bytes()[:-9])
    apply(folder, output="again", fails=["rec_7.TIF", "cut short"])


def overwritten(path, tag, value):
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags[tag].overwrite(value)


def zeroed_pixels(path):
    with tifffile.TiffFile(path) as file:
        start = file.pages[-1].dataoffsets[0]
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(40))


def looped(path):
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, 10 + 12 * struct.unpack_from("<H", data, 8)[0], 8)
    path.write_bytes(data)


@pytest.mark.parametrize(
    "form, spoil, cause",
    [
        ("u2", lambda path: os.truncate(path, 0), "no TIFF"),
        ("u2", lambda path: os.truncate(path, 5000), "cut short"),
        ("u2", lambda path: os.truncate(path, path.stat().st_size - 200), "cut short"),
        ("one header", lambda path: os.truncate(path, path.stat().st_size - 2), "cut short"),
        ("one header", lambda path: overwritten(path, 270, "ImageJ=1.5\nimages=9000000000000\n"), "cut short"),
        ("u2", lambda path: overwritten(path, 256, 2**31), "more than"),
        ("zlib", lambda path: overwritten(path, 256, 2**31), "more than"),
        ("zlib", zeroed_pixels, "damaged"),
        ("u2", looped, "damaged"),
        ("u2", saved(WORDS, compression="lzma"), "compression"),
        ("u2", saved(np.moveaxis(BYTES[:3], 0, -1)), "has 3"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(form, spoil, cause, apply, tmp_path):
    FORMS[form][0](tmp_path / "in.tif")
    spoil(tmp_path / "in.tif")
    apply(tmp_path / "in.tif", fails=["in.tif", cause])


@pytest.mark.parametrize("shape, memory", [((2, 150, 170), 0.0005), ((40, 50, 45), 0.003)], ids=["2D", "3D"])
def test_tiles_give_the_whole_result(shape, memory, apply, tmp_path):
    torch.manual_seed(0)
    dimensions = 2 if shape[0] == 2 else 3
    network = tch_ops.nn.MsdNetwork(1, 1, depth=3, dilations=[1, 3, 2], dimensions=dimensions).requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_()
    save_file(network.state_dict(), tmp_path / "random.safetensors")
    x = torch.randn(shape)
    tifffile.imwrite(tmp_path / "in.tif", x.numpy())
    options = [tmp_path / "in.tif", "--dilations=1,3,2", "--memory"]
    expected = network(x[:, None] if dimensions == 2 else x[None, None]).view(shape)
    got = pages(apply(*options, memory, network=tmp_path / "random.safetensors"))
    np.testing.assert_allclose(got, expected, atol=1e-5 * expected.abs().max().item())
    apply(*options, memory / 100, network=tmp_path / "random.safetensors", output="no.tif", fails=["reaches 6 pixels"])
