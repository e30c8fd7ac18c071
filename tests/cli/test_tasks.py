"""A detector and a segmenter from the command line, with label files."""

import json

import pytest
from PIL import Image

from tests.detectors import class_maps, squares

NETS = """from tests.detectors import Segmenter, Yolo
def argmax(outputs, size):
    return outputs["out"].argmax(1)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pictures of twice the model's size, which a letterbox of 64 pads, and their labels in each form."""
    folder, (images, targets) = tmp_path_factory.mktemp("detection") / "set", squares(10)
    for name in ("images", "labels", "masks"):
        (folder / name).mkdir(parents=True)
    (folder / "nets.py").write_text(NETS)
    images = images.repeat_interleave(2, 2).repeat_interleave(2, 3)
    content = {"images": [], "annotations": [], "categories": [{"id": n, "name": name} for n, name in CATEGORIES]}
    for n, (image, mask, target) in enumerate(zip(images, class_maps(images), targets, strict=True)):
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(folder / "images" / f"{n}.png")
        Image.fromarray(mask.byte().numpy()).save(folder / "masks" / f"{n}.png")
        x, y = (2 * target["boxes"][0, :2]).tolist()
        (folder / "labels" / f"{n}.txt").write_text(f"{n % 3} {(x + 8) / 128} {(y + 8) / 64} 0.125 0.25")
        content["images"].append({"id": n, "file_name": f"{n}.png", "width": 128, "height": 64})
        content["annotations"].append({"image_id": n, "category_id": CATEGORIES[n % 3][0], "bbox": [x, y, 16, 16]})
    del content["images"][0], content["annotations"][0]
    (folder / "coco.json").write_text(json.dumps(content))
    return folder


CATEGORIES = [(9, "Red"), (4, "green"), (1, "<b>blue</b>")]


def flags(data, labels):
    return "--data", data / "images", "--size", 64, "--letterbox", "--labels", data / labels


def test_a_detector(cli, data, tmp_path):
    model, settings = data / "nets.py:Yolo", ("--backend", "onnxruntime", "--batch", 1, "--out", tmp_path)
    done = cli("quantize", model, *flags(data, "labels"), *settings, "--json")
    assert (done["task"], done["examples"], done["float_boxes"], done["kept_boxes"]) == ("yolo", 2, 2, 100)
    assert done["float_map"] == done["quantized_map"] == pytest.approx(100)
    timed = cli("bench", model, tmp_path / "model.onnx", *flags(data, "coco.json"), "--json")
    assert "9 of 10 images" in timed["notes"][1]
    assert (timed["examples"], timed["labelled_examples"]) == (10, 9) and timed["quantized_map"] == pytest.approx(100)


def test_a_segmenter_by_a_function(cli, data, tmp_path):
    settings = "--task", data / "nets.py:argmax", "--backend", "onnxruntime", "--batch", 1, "--out", tmp_path
    done = cli("quantize", data / "nets.py:Segmenter", *flags(data, "masks"), *settings, "--json")
    assert (done["task"], done["float_miou"], done["quantized_miou"], done["pixel_agreement"]) == (
        "argmax",
        100,
        100,
        100,
    )


@pytest.mark.parametrize(
    ("model", "labels", "more", "message"),
    [
        ("Segmenter", "masks", (), "Say how to read them with --task"),
        ("Segmenter", "coco.json", ("--task", "semantic"), "folder of PNG masks"),
        ("Segmenter", "labels", ("--task", "yolo"), "are not that"),
        ("Yolo", "masks", (), "labels no image"),
        ("Yolo", "missing", (), "There is no file or folder"),
        ("Yolo", "labels", ("--data", "photos", "--labels", "labels.csv"), "is none of these"),
        ("Yolo", "labels", ("--task", "yollo"), "Did you mean 'yolo'"),
        ("Yolo", "labels", ("--task", "net.py:make"), "decode(outputs"),
        ("Yolo", "labels", ("--confidence", 25), "from 0.001 to 1"),
        ("Yolo", "labels", ("--names", "labels.csv"), "names 21 classes, and the model has 3"),
        ("Yolo", "labels", ("--stretch",), "exclude each other"),
    ],
)
def test_a_mistake_stops_it_before_the_work(cli, data, model, labels, more, message, tmp_path):
    output = cli("quantize", data / f"nets.py:{model}", *flags(data, labels), *more, "--out", tmp_path, code=1)
    assert message in output and not list(tmp_path.iterdir())
