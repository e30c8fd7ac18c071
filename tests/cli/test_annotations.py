"""Labels land on the pixels that they mark, and their classes on the model's."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval import mask as run_lengths
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.ops import masks_to_boxes

from fxquant.cli.annotations import open_annotations
from fxquant.cli.annotations.folders import match
from fxquant.cli.data import image_examples
from fxquant.cli.images import Preprocessing
from fxquant.cli.options import ImageOptions
from fxquant.errors import ConfigError

PREPARE = Preprocessing.choose({}, ImageOptions(size="40x80"))


def box_of(mask):
    return masks_to_boxes(torch.as_tensor(mask)[None])[0].float() + torch.tensor([0, 0, 1, 1])


def coco(folder, objects, categories=((1, "a"),), **image):
    content = {
        "images": [{"id": 7, "file_name": "a.png"} | image],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [8, 4, 16, 8]} | each for each in objects],
        "categories": [{"id": key, "name": name} for key, name in categories],
    }
    (folder / "a.json").write_text(json.dumps(content))
    return folder / "a.json"


def read(source, files, prepare=PREPARE, names=None, classes=None, pixels=False):
    labels = open_annotations(source, files, names or {}, classes, pixels)
    return next(iter(image_examples(files, prepare, labels)))


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "set" / "images"
    for name in ("images", "labels"):
        folder.with_name(name).mkdir(parents=True)
    for name in "abc":
        Image.new("RGB", (80, 40)).save(folder / f"{name}.png")
    return sorted(folder.iterdir())


@pytest.fixture
def labels(files):
    return files[0].parent.with_name("labels")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 8), st.integers(50, 99), st.integers(110, 200), st.sampled_from(["crop", "pad", "stretch"]))
def test_every_format_marks_the_bright_pixels(orientation, height, width, fit):
    stored = np.zeros((height, width), np.uint8)
    stored[height // 5 : height * 3 // 5, width * 2 // 5 : width * 9 // 10] = 1
    prepare = Preprocessing.choose({"crop_pct": 0.9}, ImageOptions(size="64x96", letterbox=fit == "pad"))
    prepare, exif = replace(prepare, stretch=fit == "stretch"), Image.Exif()
    exif[0x0112] = orientation
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name, "set", "all", "labels"), Path(name, "a.png")
        folder.mkdir(parents=True)
        Image.fromarray(255 * stored).save(file, exif=exif)
        upright = np.array(ImageOps.exif_transpose(Image.open(file))) // 255
        left, top, right, bottom = (box_of(upright) / torch.tensor(upright.shape[::-1] * 2)).tolist()
        box = f"0 {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"
        (folder / "a.txt").write_text(f"{box}\n0 {left} {top} {right} {top} {right} {bottom} {left} {bottom}")
        images, (target,) = read(folder, [file], prepare)
        boxes, masks = list(target["boxes"]), []
        for marked in [upright, stored][: 1 + (orientation > 4)]:  # The size tells which was labelled.
            left, top, right, bottom = box_of(marked).tolist()
            counts = run_lengths.encode(np.asfortranarray(marked))
            shapes = [
                [[left, top, right, top, right, bottom, left, bottom]],
                counts | {"counts": counts["counts"].decode()},
            ]
            objects = [{"bbox": [left, top, right - left, bottom - top], "segmentation": each} for each in shapes]
            source = coco(folder, objects, width=marked.shape[1], height=marked.shape[0])
            found = read(source, [file], prepare, classes=1)[1][0]
            Image.fromarray(marked).save(folder / "a.png")
            masks += [read(folder, [file], prepare, pixels=True)[1][0]["pixel_labels"] == 1]
            boxes, masks = boxes + list(found["boxes"]), masks + [run_lengths.decode(x) for x in found["masks"]]
    bright, window = box_of(images[0, 0] > 0.5), torch.tensor(target["window"]).float()
    for each in boxes + [box_of(mask) for mask in masks]:
        assert (each.clamp(window[:2].repeat(2), window[2:].repeat(2)) - bright).abs().max() <= 1


def test_yolo_rows_as_people_keep_them(files, labels, caplog):
    rows = ["\ufeff1 0.2 0.2 0.2 0.2", "", "1.0\t.2 2e-1 0.2 0.2 ", "0 0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.6 0"]
    (labels / "A.TXT").write_bytes("\r\n".join(rows).encode())
    (labels / "b.txt").write_text("")
    targets = read(labels, files)[1]
    assert [each["labels"].tolist() for each in targets] == [[1, 0], [], []] and "1 of 3 images" in caplog.text
    torch.testing.assert_close(targets[0]["boxes"], torch.tensor([[8.0, 4, 24, 12], [20, 10, 60, 30]]))
    (labels.parent / "data.YAML").write_text("names: [Cafe\u0301, big_dog]", "utf-8")
    names = {0: "N/A", 1: "big dog", 2: "N/A", 3: "caf\xe9"}
    assert read(labels, files, names=names, classes=4)[1][0]["labels"].tolist() == [1, 3]


@pytest.mark.parametrize(
    "row",
    [
        "0 20 20 10 10",
        "0 0,5 0,5 0,1 0,1",
        "cat .5 .5 .1 .1",
        "0 .5 .5 .1 .1 .9",
        "0 .5 .5",
        "0.5 .5 .5 .1 .1",
        "3 0 0 1 1",
    ],
)
def test_a_wrong_row_is_named(row, files, labels):
    (labels / "a.txt").write_text(f"0 .5 .5 .1 .1\n{row}")
    with pytest.raises(ConfigError, match=r"Line 2 of .*a\.txt|a\.txt' has the class 3"):
        read(labels, files, classes=3)


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (None, 3, 2),
        (None, 6, 5),
        (["Stop_Sign", "car"], 2, 0),
        (["person", "car", "halt"], 3, 2),
        (None, 80, "does not name its 80 classes"),
        (["car", "person", "halt"], 3, "such as .'stop sign'"),
        (["x", "y", "z"], 3, "such as .'stop sign'"),
    ],
)
def test_category_ids_are_not_indices(names, classes, expected, files, labels):
    source = coco(labels, [{"category_id": 5, "iscrowd": 1}], [(5, "stop sign"), (1, "person"), (3, "car")])
    options = {"names": dict(enumerate(names or ())), "classes": classes}
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            read(source, files, **options)
    else:
        first, second, _ = read(source, files, **options)[1]
        assert (first["labels"].item(), first["iscrowd"].item()) == (expected, True) and "boxes" not in second


@pytest.mark.parametrize(
    ("entry", "image", "message"),
    [
        ({}, {"width": 50, "height": 50}, "is for an image of 50x50"),
        ({}, {"file_name": "z.png"}, "labels no image"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, {}, "in pixels"),
        ({"bbox": None}, {}, "in pixels"),
        ({"segmentation": {"size": [40, 80], "counts": [5.0, "9"]}}, {}, "do not add up"),
        ({"image_id": 8}, {}, "not listed"),
        ({"category_id": 2}, {}, "category 2"),
    ],
)
def test_a_wrong_json_is_named(entry, image, message, files, labels):
    with pytest.raises(ConfigError, match=message):
        read(coco(labels, [entry], **image), files, classes=1)


def test_masks_in_white_with_a_palette_and_in_colour(files, labels):
    def values(classes):
        return read(labels, files, classes=classes, pixels=True)[1][0]["pixel_labels"].unique().tolist()

    white = np.tri(40, 80, dtype=np.uint8) * 255
    Image.fromarray(white).convert("RGB").save(labels / "a.png")
    assert (values(2), values(3)) == ([0, 1], [0, 255])
    Image.fromarray(white // 255).save(labels / "b.png")
    assert values(2) == [0, 255]
    indexed = Image.fromarray(white // 51).convert("P")
    indexed.putpalette(bytes(range(256)) * 3)
    indexed.save(labels / "a.png")
    assert values(6) == [0, 5]
    with pytest.raises(ConfigError, match="has the value 5"):
        values(5)
    indexed.convert("RGB").save(labels / "a.png")
    with pytest.raises(ConfigError, match="has colours"):
        values(6)


def test_folders_part_images_of_one_name():
    def positions(images, entries):
        return match([Path("/set/images", each) for each in images], entries, Path("labels"), "")

    entries = ["/set/labels/train/1.txt", "/set/labels/val/1.txt", "/set/labels/train/2.txt"]
    assert positions(["val/1.jpg", "val/2.jpg", "train/1.jpg"], entries) == [1, None, 0]
    assert positions(["val/1.jpg", "val/2.jpg"], ["C:\\photos\\1.JPG", "C:\\photos\\1.png", "2.png"]) == [0, 2]
    with pytest.raises(ConfigError, match="fits both"):
        positions(["train/1.jpg", "val/1.jpg"], ["1.txt"])
    with pytest.raises(ConfigError, match="several labels"):
        positions(["1.jpg"], ["a/1.txt", "b/1.txt"])
