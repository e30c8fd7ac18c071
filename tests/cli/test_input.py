"""Files as people keep them give what clean ones do."""

import argparse
import shutil
import struct
import zlib

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from fxquant.cli.data import Examples, open_data
from fxquant.cli.images import Preprocessing, read_image
from fxquant.cli.labels import read_labels
from fxquant.cli.options import ConfigOptions, ImageOptions
from fxquant.cli.settings import read_config
from fxquant.cli.weights import load_weights
from fxquant.errors import CalibrationError, CheckpointError, ConfigError
from tests.helpers import Residual, snr

ROWS, COLUMNS = np.mgrid[:24, :40]
GREY = (ROWS * 5 + COLUMNS * 3).astype(np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)


def preprocessing(defaults=None, **flags):
    return Preprocessing.choose(defaults or {}, ImageOptions(**flags))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("a.PNG", Image.fromarray(GREY).save, GREY[..., None]),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY[..., None]),
        ("a.tif", Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY[..., None]),
        (
            "a.png",
            Image.fromarray(COLOUR).quantize(9).save,
            np.array(Image.fromarray(COLOUR).quantize(9).convert("RGB")),
        ),
        ("a.png", Image.fromarray(COLOUR).convert("RGBA").save, COLOUR),
        ("a.bmp", Image.fromarray(COLOUR).save, COLOUR),
        ("a.JPG", lambda path: Image.fromarray(COLOUR).convert("CMYK").save(path, quality=100), COLOUR),
        ("a.jpeg", rotated, COLOUR),
        ("a.png", rotated, COLOUR),
        ("a.pgm", Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY[..., None]),
        ("a.png", lambda path: Image.fromarray(COLOUR).save(path, exif=b"Exif\0\0damaged!"), COLOUR),
        ("a.tif", Image.fromarray(np.dstack([COLOUR, GREY])).save, COLOUR),
    ],
)
def test_kinds_of_image(name, save, expected, tmp_path):
    save(tmp_path / name)
    image = read_image(tmp_path / name)
    assert image.shape == COLOUR.shape and np.abs(image.astype(int) - expected).max() <= 3


@pytest.mark.parametrize("damage", ["empty", "cut.jpg", "cut.png", "huge"])
def test_a_damaged_or_absurd_image_is_named(damage, tmp_path):
    path = tmp_path / (damage if "." in damage else "bad.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + data[24:29]
    huge = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    path.write_bytes({"empty": b"", "huge": huge}.get(damage, data[: len(data) * 2 // 3]))
    with pytest.raises(CalibrationError, match=path.name):
        read_image(path)


def test_float_pixels_are_not_clipped_silently(tmp_path):
    Image.fromarray(GREY / np.float32(255)).save(tmp_path / "a.tif")
    with pytest.raises(CalibrationError, match="float pixels"):
        read_image(tmp_path / "a.tif")


def test_clutter_depth_and_case_change_nothing(project, tmp_path):
    def batches(folder):
        return [list(part) for part in open_data(folder, ImageOptions(size="16"), Residual(), {}).split(8, 8)]

    deep = shutil.copytree(project / "photos", tmp_path / "été 2024" / "all")
    for file in list(deep.iterdir()):
        file.rename(file.with_suffix(".PNG")).with_name(f"._{file.name}").write_bytes(b"\0\5")
    for name in (".DS_Store", "Thumbs.db", "notes.txt"):
        (deep / name).write_text("x")
    (deep / "loop").symlink_to(tmp_path)
    torch.testing.assert_close(batches(tmp_path), batches(project / "photos"), rtol=0, atol=0)
    (tmp_path / "none").mkdir()
    with pytest.raises(CalibrationError, match="no images"):
        batches(tmp_path / "none")


def test_preprocessing_is_timms_and_any_size_fits():
    config = timm.models.get_pretrained_cfg("resnet18.a1_in1k").to_dict()
    image = Image.fromarray(COLOUR).resize((500, 375), Image.BICUBIC)
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(config))(image)
    assert snr(theirs, preprocessing(config)(np.array(image))) > 40
    boxed = preprocessing(size="80x80", letterbox=True)(COLOUR)
    assert (boxed[:, :16] == 114 / 255).all() and (boxed[:, -16:] == 114 / 255).all() and boxed[0, 16, 0] == 0
    for shape in ((1, 1, 3), (2, 90_000, 3)):
        assert preprocessing(size="1x28x32", mean="0.1", std="0.3")(np.zeros(shape, np.uint8)).shape == (1, 28, 32)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": state, "state_dict_ema": {k: 0 * v for k, v in state.items()}, "epoch": 3},
        lambda state: {"model": {f"module.{k}": v for k, v in state.items()}, "args": argparse.Namespace(lr=1)},
        lambda state: {f"_orig_mod.module.{k}": v for k, v in state.items()},
        None,
    ],
)
def test_kinds_of_checkpoint(wrap, tmp_path):
    state, model = Residual().state_dict(), Residual()
    path = tmp_path / ("net.pth" if wrap else "net.SafeTensors")
    torch.save(wrap(state), path) if wrap else safetensors.torch.save_file(state, path)
    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_pickled_module_is_not_run(tmp_path):
    torch.save(Residual(), tmp_path / "net.pt")
    with pytest.raises(CheckpointError, match="state_dict"):
        load_weights(Residual(), tmp_path / "net.pt")


@pytest.mark.parametrize(
    "text",
    [
        "a/1.jpg,3\nb/1.jpg,4\n2.jpg,5",
        "a/1.jpg 3\nb/1.jpg 4\n2.jpg 5",
        "0,1\na/1.jpg,3.000000000000000000e+00\nb/1.jpg,4E+00\n2.jpg,5",
        "label;score;file\n3;0,5;a/1.jpg\n4;1,5;b/1.jpg\n5;0,25;2.jpg",
        "filename,fold,category\na/1.jpg,0,3\nb/1.jpg,1,4\n2.jpg,2,5",
        ",image_id,num_classes,ClassId,path\n0,7,9,3,a/1.jpg\n1,8,9,4,b/1.jpg\n2,9,9,5,2.jpg",
        '\ufeffMy labels\r\nLabel;File\r\n3;"a\\1.JPG"\r\n4.0;b\\1.jpg\r\n5;x/2.jpg\r\n;\r\n',
    ],
)
def test_labels(text, tmp_path):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    files = [tmp_path / name for name in ("a/1.jpg", "b/1.jpg", "b/2.jpg")]
    assert read_labels(str(tmp_path / "labels.csv"), tmp_path, files) == [3, 4, 5]
    with pytest.raises(ConfigError, match="no label for"):
        read_labels(str(tmp_path / "labels.csv"), tmp_path, [tmp_path / "3.jpg"])
    (tmp_path / "labels.csv").write_text("a/1.jpg;3\nb/1.jpg;1.000")
    with pytest.raises(ConfigError, match="no class index"):
        read_labels(str(tmp_path / "labels.csv"), tmp_path, files)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,fold,species\na/1.jpg,0,3\nb/1.jpg,1,4", "unclear which"),
        ("file,target_width,y\na/1.jpg,8,3\nb/1.jpg,8,4", "unclear which"),
        ("a/1.jpg,0,3\nb/1.jpg,1,4", "unclear which"),
        ("file,label\na/1.jpg,3,7\nb/1.jpg,4", "unclear which"),
        ("file,label,class\na/1.jpg,0,3\nb/1.jpg,1,4", "Several columns"),
        ("left,right,label\na/1.jpg,2.jpg,3\nb/1.jpg,3.jpg,4", "name images"),
        ("file,fold,label\na/1.jpg,0,\nb/1.jpg,1,", "no class index"),
        ("a/1.jpg,n/a\nb/1.jpg,4", "n/a.*no class index"),
        ("a/1.jpg,2.5e0\nb/1.jpg,4", "no class index"),
        ("id,label\n1,3\n2,4", "with its suffix"),
        ("Labels,,\nfold,file,species\n0,a/1.jpg,3\n1,b/1.jpg,4", "unclear which"),
        ("1.jpg,3", "fits both"),
        ("a/1.jpg,3", "no label for"),
    ],
)
def test_ambiguous_labels_are_refused(text, message, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_labels(str(tmp_path / "labels.csv"), tmp_path, [tmp_path / "a/1.jpg", tmp_path / "b/1.jpg"])


def test_labels_must_fit_the_output():
    examples = Examples(torch.ones, range(3), [1, 2, 3])
    examples.check_labels({"logits": torch.zeros(2, 4)}, True)
    examples.check_labels(torch.zeros(2, 3, 8, 8), False)
    with pytest.raises(ConfigError, match="from 0 to 2, not 1 to 3"):
        examples.check_labels(torch.zeros(2, 3), False)
    with pytest.raises(ConfigError, match="--labels needs class scores"):
        examples.check_labels(torch.zeros(2, 4, 8, 8), True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extra_quantizer_dict: {exclude_attention: no}", "True or False"),
        ("layers: {}\nlayers: {}", "duplicate"),
        ("layers: {fc: {exclude: no}}", "True, False or a reason"),
        ("layer: {}", "'layers'"),
    ],
)
def test_an_ambiguous_config_is_named(text, message, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"config.yaml.*{message}"):
        read_config(ConfigOptions(config=tmp_path / "config.yaml"))
