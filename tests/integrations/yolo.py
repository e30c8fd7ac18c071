"""Small YOLO models with lively outputs, and datasets for them."""

import os
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from ultralytics import YOLO
from ultralytics.nn import tasks

SIZE, NAMES = 64, {0: "red box", 1: "café's"}
QUIET = {"plots": False, "verbose": False}
slow = pytest.mark.skipif(not os.environ.get("FXQUANT_TEST_SLOW"), reason="set FXQUANT_TEST_SLOW=1 to run it")
_MODELS = {"detect": tasks.DetectionModel, "segment": tasks.SegmentationModel}
_MODELS |= {"pose": tasks.PoseModel, "obb": tasks.OBBModel}
_HEADS = {"detect": ["Detect", ["nc"]], "segment": ["Segment", ["nc", 4, 24]]}
_HEADS |= {"pose": ["Pose", ["nc", "kpt_shape"]], "obb": ["OBB", ["nc", 1]]}
_LAYERS = [
    [-1, 1, "Conv", [8, 5, 4]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "C2f", [16, True]],
    [-1, 1, "SPPF", [16, 3]],
    [[-1, 1], 1, "Concat", [1]],
]


def network(task="detect", yolo26=False):
    """Return a model of one level, whose BNs have the statistics of pictures like the dataset's."""
    head, arguments = _HEADS[task]
    head += "26" * (yolo26 and task != "detect")
    layout = {"nc": 2, "kpt_shape": [2, 3], "backbone": _LAYERS, "head": [[[-1], 1, head, arguments]]}
    model = _MODELS[task](layout | {"end2end": yolo26, "reg_max": 1 if yolo26 else 4}, verbose=False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(pictures(8))
        for name, layer in model.model[-1].named_modules():
            if name.endswith("cv3.0.2"):
                layer.weight.mul_(4), layer.bias.fill_(-2)
    model.names, model.task = NAMES, task
    return model.eval()


def checkpoint(path, task="detect", yolo26=False, model=None):
    torch.save({"model": model or network(task, yolo26).half(), "train_args": {"imgsz": SIZE}}, path)
    return path


def _picture(number):
    """Return an image with a rectangle in it, the class of that, and its corners as shares of the sides."""
    draw, size = random.Random(number), (80, 60)
    left, top = draw.uniform(0.05, 0.4), draw.uniform(0.05, 0.4)
    box = left, top, left + draw.uniform(0.3, 0.5), top + draw.uniform(0.3, 0.5)
    image = Image.fromarray(np.random.default_rng(number).integers(60, 160, (6, 8, 3), np.uint8)).resize(size)
    ImageDraw.Draw(image).rectangle([x * n for x, n in zip(box, size * 2, strict=True)], ("red", "cyan")[number % 2])
    return image, number % 2, box


def pictures(count):
    images = [np.array(_picture(100 + number)[0].resize((SIZE, SIZE))) for number in range(count)]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255


def dataset(folder, task="detect"):
    """Write 8 training and 4 validation images with labels for ``task``, and return the path of their data.yaml."""
    for number in range(12):
        image, kind, (left, top, right, bottom) = _picture(number)
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        values += [left, top, 2, right, bottom, 2] * (task == "pose")
        if task in ("segment", "obb"):
            values = [left, top, right, top, right, bottom, left, bottom]
        split = "train" if number < 8 else "val"
        for part in ("images", "labels"):
            (folder / part / split).mkdir(parents=True, exist_ok=True)
        image.save(folder / "images" / split / f"{number}.png")
        (folder / "labels" / split / f"{number}.txt").write_text(" ".join(map(str, [kind, *values])))
    text = f"train: images/train\nval: images/val\nnames: {list(NAMES.values())}\n"
    (folder / "data.yaml").write_text(text + "kpt_shape: [2, 3]\nflip_idx: [1, 0]\n" * (task == "pose"), "utf-8")
    return folder / "data.yaml"


def outputs(model, x, **options):
    """Return the raw predictions that Ultralytics gets from a checkpoint or an exported file."""
    yolo = YOLO(model)
    yolo.predict(x[:1], **QUIET, **options)
    with torch.inference_mode():
        found = yolo.predictor.model(x)
    while isinstance(found, list | tuple):
        found = found[0]
    return found


def scales(model):
    return {key: value.clone() for key, value in model.state_dict().items() if key.endswith("scale")}


def snr(exact, other):
    """Return the signal to noise of what differs among the images of a batch, so that a constant output fails."""
    return float(10 * torch.log10((exact - exact.mean(0)).square().sum() / (exact - other).square().sum()))
