"""Outputs are read as boxes or masks only where that is sure, and the figures are those worked out by hand."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torchvision
import transformers
from faster_coco_eval import COCO, COCOeval_faster
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxquant.analysis.comparison import Comparison
from fxquant.analysis.deployment import Deployment
from fxquant.errors import ConfigError
from tests.detectors import Segmenter, Yolo, class_maps, squares

PLAIN = nn.Identity()
BLANK = torch.zeros(1, 3, 100, 200)


def compared(model, batch, exact, quantized=None, **options):
    comparison = Comparison(model, **options)
    comparison.add(batch, exact, exact if quantized is None else quantized)
    return comparison


def rows(*boxes):
    return torch.tensor([[*boxes, [0.0] * 6]])


def dicts(*boxes):
    table = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 6)
    return [{"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}]


@pytest.mark.parametrize(("form", "task"), [(rows, "end-to-end"), (dicts, "torchvision")])
def test_kept_lost_and_new_boxes(form, task):
    exact = form([0, 0, 100, 50, 0.9, 0], [0, 60, 20, 80, 0.8, 1], [50, 60, 70, 80, 0.51, 2], [9, 9, 20, 20, 0.1, 3])
    # The first has an IoU of 0.77, the second has changed its class, and the third has fallen below the threshold.
    other = form([0, 0, 77, 50, 0.9, 0], [0, 60, 20, 80, 0.8, 4], [50, 60, 70, 80, 0.49, 2], [torch.nan] * 4 + [1, 0])
    comparison = compared(PLAIN, BLANK, exact, other, confidence=0.5)
    figures = comparison.figures()
    assert (figures["task"], figures["examples"], figures["float_boxes"], figures["new_boxes"]) == (task, 1, 3, 1)
    assert figures["kept_boxes"] == pytest.approx(200 / 3) and "agreement" not in figures
    assert figures["map_vs_float"] == pytest.approx((60 + 0 + 100) / 3)
    kinds = [sorted(box.kind for box in panel.boxes) for panel in comparison.pictures[0].panels]
    assert kinds == [["", "", "lost"], ["", "", *["float"] * 3, "new"]]
    assert "recognized" in comparison.notes()[0] and "snr_db" not in figures


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**31))
def test_the_map_is_that_of_one_evaluation_of_everything(seed):
    generator, comparison = np.random.default_rng(seed), Comparison(PLAIN, "torchvision")
    truth, results = [], []
    for image in range(5):
        count = int(generator.integers(image == 0, 6))
        corners = generator.uniform(10, 40, (count, 2, 2)).cumsum(1).reshape(-1, 4)
        classes, crowds = generator.integers(0, 3, count), (generator.random(count) < 0.2) & (image > 0)
        found = np.tile(corners, (2, 1)) + generator.uniform(-3, 3, (2 * count, 4))
        table = np.c_[found, generator.uniform(0.01, 1, 2 * count), np.r_[classes, generator.integers(0, 4, count)]]
        target = {"boxes": corners, "labels": classes, "iscrowd": crowds}
        comparison.add((BLANK, [target]), dicts(*table.tolist()), dicts())
        for entries, each in ((truth, np.c_[corners, crowds, classes]), (results, table)):
            for x, y, right, bottom, value, label in each.tolist():
                entry = {"image_id": image, "category_id": int(label), "bbox": [x, y, right - x, bottom - y]}
                extra = {"iscrowd": int(value), "area": 99, "id": len(truth) + 1} if entries is truth else {}
                entries.append(entry | (extra or {"score": value}))
    numbered = [{"id": n} for n in range(5)]
    labels = COCO({"images": numbered, "categories": numbered, "annotations": truth})
    evaluator = COCOeval_faster(labels, labels.loadRes(results), "bbox")
    evaluator.run()
    figures = comparison.figures()
    assert [figures["float_map"], figures["float_map50"]] == pytest.approx(100 * evaluator.stats[:2])
    assert figures["quantized_map"] == 0 and figures["labelled_examples"] == 5


def test_yolo_in_a_tuple_against_a_file_with_or_without_nms():
    model, (images, targets) = Yolo(), squares(6)
    output = model(images)
    figures = compared(model, (images, targets), output, [output[0]]).figures()
    assert (figures["task"], figures["float_boxes"], figures["most_changed"]) == ("yolo", 6, [])
    assert figures["float_map"] == figures["quantized_map"] == figures["map_vs_float"] == pytest.approx(100)
    after_nms = torch.cat([rows([*each["boxes"][0], 0.9, each["labels"]]) for each in targets])
    comparison = compared(model, images, output, [after_nms])
    assert comparison.figures()["kept_boxes"] == 100 and "NMS of its own" in comparison.notes()[1]
    with pytest.raises(ConfigError, match="belong together"):
        compared(model, images, output, [output[0].mT])


def test_what_only_looks_like_a_task_is_not_one():
    model, (images, targets) = Yolo(), squares(2)
    y = model(images)[0]
    corners = torch.cat([y[:, :2] - y[:, 2:4] / 2, y[:, :2] + y[:, 2:4] / 2, y[:, 4:]], 1)
    with_angle, with_keypoints = (torch.cat([y, scale * y[:, 4:5]], 1) for scale in (1, 30))
    relative = rows([0.5, 0.5, 0.6, 0.6, 0.9, 1]).repeat(2, 1, 1)
    enlarged = torch.rand(2, 3, 64, 128)
    for output in (corners, with_angle, with_keypoints, y[..., :-1], relative, enlarged, {"out": enlarged}):
        assert "task" not in compared(model, images, output).figures()
    large = torch.cat([y[:, :2], y[:, 2:4] + 99, y[:, 4:]], 1)  # Each size is above its centre, as a corner would be.
    assert compared(model, images, large).figures()["task"] == "yolo"
    assert "'semantic'" in compared(model, images, enlarged).notes()[0]
    assert not compared(model, images, enlarged, task="none").notes()
    assert "labels were not used" in compared(model, (images, targets), with_keypoints).notes()[0]
    for task, output in (("yolo", with_angle), ("end-to-end", relative), ("detr", y), ("semantic", y[0])):
        with pytest.raises(ConfigError, match="are not that"):
            compared(model, images, output, task=task)
    with pytest.raises(ConfigError, match="Did you mean 'semantic'"):
        Comparison(model, "semantics")


@pytest.mark.parametrize(("task", "classes"), [("detr", 2), ("detr-sigmoid", 3)])
def test_detr_of_both_kinds(task, classes):
    model = nn.Identity()
    model.config = transformers.PretrainedConfig(num_labels=classes)
    logits = torch.tensor([[[-9, 5, -9], [-9, -9, -1]]]).float()
    boxes = torch.tensor([[[0.25, 0.5, 0.1, 0.2], [0.5, 0.5, 0.9, 0.9]]])
    output = transformers.models.detr.modeling_detr.DetrObjectDetectionOutput(logits=logits, pred_boxes=boxes)
    batch = BLANK, [{"boxes": [[40, 40, 60, 60]], "labels": [1]}]
    figures = compared(model, batch, output, [logits, boxes]).figures()
    assert (figures["task"], figures["float_boxes"]) == (task, 1) and figures["quantized_map"] == pytest.approx(100)
    plain = {"pred_logits": logits, "pred_boxes": boxes}
    assert "'detr' or 'detr-sigmoid'" in compared(PLAIN, batch, plain).notes()[0]
    assert compared(PLAIN, batch, plain, task=task).figures()["float_map"] == pytest.approx(100)


def test_detr_s_boxes_leave_out_what_the_pixel_mask_hides():
    class Padded(nn.Module):
        def forward(self, pixel_values, pixel_mask=None):
            return torch.tensor([[[9.0, 0]]]), torch.tensor([[[0.5, 0.5, 0.2, 0.2]]])

    inputs = {"pixel_values": BLANK, "pixel_mask": (torch.arange(200) < 100).expand(1, 100, 200)}
    batch = inputs, [{"boxes": [[40, 40, 60, 60]], "labels": [0]}]
    assert compared(Padded(), batch, Padded()(BLANK), task="detr").figures()["float_map"] == pytest.approx(100)


def test_a_function_s_masks_at_a_lower_resolution():
    def halves(width, size):
        masks = (torch.arange(50) < width).expand(1, 25, 50)
        yield dicts([0, 0, size[1], size[0], 0.9, 0])[0] | {"masks": masks}

    target = {"boxes": [[0, 0, 200, 100]], "labels": [0], "masks": torch.ones(1, 100, 200, dtype=torch.uint8)}
    figures = compared(PLAIN, (BLANK, [target]), torch.tensor(50), torch.tensor(39), task=halves).figures()
    assert figures["task"] == "halves" and figures["map_vs_float"] == figures["float_mask_map"] == pytest.approx(100)
    assert figures["mask_map_vs_float"] == figures["quantized_mask_map"] == pytest.approx(60)  # The IoU is 0.78.


@pytest.mark.parametrize(
    ("result", "target", "message"),
    [
        (dicts()[0], {}, "one result for each image"),
        (dicts() * 2, {}, "more results"),
        ([], {}, "fewer results"),
        ([{"boxes": torch.zeros(1, 4), "labels": [0]}], {}, "no 'scores'"),
        ([{"boxes": torch.zeros(1, 5), "labels": [0], "scores": [1]}], {}, r"boxes \[N, 4\]"),
        (torch.rand(1, 100, 200), {}, "class indices"),
        (dicts(), {"boxes": [[0.1, 0.1, 0.5, 0.5]], "labels": [0]}, "in the pixels"),
        (dicts(), {"boxes": [[50, 50, 10, 10]], "labels": [0]}, "x1, y1, x2, y2"),
        (dicts(), {"boxes": [[0, 0, 10, 10]], "labels": [-1]}, "class indices from 0"),
    ],
)
def test_a_wrong_result_or_target_is_named(result, target, message):
    with pytest.raises(ConfigError, match=message):
        compared(PLAIN, (BLANK, [target | {"name": "a"}]), BLANK, task=lambda outputs, size: result)


@pytest.mark.parametrize("form", [lambda x: 8 * x - 4, lambda x: {"logits": 0.2 + 0.6 * x}, lambda x: x[:, 0] - 0.5])
def test_one_channel_with_padding_and_ignored_pixels(form):
    columns = torch.arange(200).expand(1, 1, 100, 200)
    exact, other = (form((columns < width).float()) for width in (40, 50))
    labels = torch.where(columns < 30, 1, torch.where(columns < 40, 255, 0))[0, 0]
    batch = BLANK, [{"window": [0, 0, 100, 100], "pixel_labels": labels}]
    figures = compared(PLAIN, batch, exact, other, task="semantic").figures()
    assert (figures["pixel_agreement"], figures["float_miou"]) == (90, 100)
    assert figures["miou_vs_float"] == pytest.approx(50 * (40 / 50 + 50 / 60))
    assert figures["quantized_miou"] == pytest.approx(50 * (30 / 40 + 50 / 60))
    assert compared(PLAIN, (BLANK, (columns < 40).float()), exact, task="semantic").figures()["float_miou"] == 100
    with pytest.raises(ConfigError, match="Divide them by 255"):
        compared(PLAIN, (BLANK, 255 * (columns < 40)), exact, task="semantic").figures()


def test_a_segmenter_is_known_by_its_labels_or_its_library():
    model, images = Segmenter(), squares(3)[0]
    assert "task" not in compared(model, images, model(images)).figures()
    assert compared(model, (images, class_maps(images)), model(images)).figures()["float_miou"] > 94
    with pytest.raises(ConfigError, match="has the class 4, and the model has 4"):
        compared(model, (images, 2 * class_maps(images)), model(images), task="semantic")
    model = torchvision.models.segmentation.LRASPP(nn.Identity(), 1, 1, 4)
    assert compared(model, images, {"out": torch.randn(3, 4, 32, 64)}).figures()["task"] == "semantic"


def test_only_the_images_that_changed_most_are_kept_and_no_tensor():
    comparison, alive = Comparison(PLAIN), []
    for shift in (3, 1, 9, 0, 7, 5, 2, 8, 6):
        image, exact, other = BLANK.clone(), rows([0, 0, 99, 50, 1, 0]), rows([shift, 0, 99, 50, 1, 0])
        comparison.add((image, [{"name": str(shift)}]), exact, other)
        alive += [weakref.ref(each.untyped_storage()) for each in (image, exact, other)]
    del image, exact, other
    gc.collect()
    assert comparison.figures()["most_changed"] == list("987653") and not any(each() is not None for each in alive)


@pytest.mark.filterwarnings("ignore")
def test_a_file_with_outputs_for_each_of_two_images_serves_three(tmp_path):
    class Bright(nn.Module):
        def forward(self, images):
            found = [(image.amax(0) > 0.5).nonzero()[:1].flip(1).float() for image in images.unbind()]
            return [
                {"boxes": torch.cat([x, x + 8], 1), "scores": x[:, 0] * 0 + 1, "labels": x[:, 0] * 0} for x in found
            ]

    model, images = Bright(), squares(3)[0]
    torch.onnx.export(model, (images[:2],), tmp_path / "net.onnx", input_names=["images"], dynamo=False)
    outputs = Deployment(model, tmp_path / "net.onnx", "onnxruntime")(images, exact := model(images))
    figures = compared(model, images, exact, outputs).figures()
    assert (figures["float_boxes"], figures["kept_boxes"], figures["most_changed"]) == (3, 100, [])
