"""Non-maximum suppression that is appended to an export."""

import importlib.util

import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import batched_nms, box_convert

import fxquant
from fxquant import NMS
from fxquant.errors import ConfigError
from fxquant.runtime.nms import AppendNmsPass, before_nms
from tests.helpers import calibrated, cbr, export, lively, run


def expected_detections(boxes, scores, extras, nms):
    result = torch.zeros(len(boxes), nms.max_detections, 6 + extras.shape[2])
    for index, corners in enumerate(box_convert(boxes, nms.box_format or "cxcywh", "xyxy")):
        best, labels = scores[index].max(1)
        rows = torch.cat([corners, best[:, None], labels[:, None], extras[index]], 1)[best > nms.score_threshold]
        kept = batched_nms(rows[:, :4], rows[:, 4], rows[:, 5].long() * (not nms.agnostic), nms.iou_threshold)
        result[index, : len(kept)] = rows[kept[: nms.max_detections]]
    return result


def passing_on(**shapes):
    """A graph whose outputs are its inputs, with all sizes dynamic but the channels."""
    inputs = [ir.val(f"{name}_in", ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    outputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    nodes = [ir.node("Identity", [x], outputs=[y]) for x, y in zip(inputs, outputs, strict=True)]
    return ir.Model(ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 13}, name="graph"), ir_version=8)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 60), st.integers(1, 4), st.integers(0, 2)),
    options=st.fixed_dictionaries(
        {
            "score_threshold": st.sampled_from([0, 0.25, 0.9, 1]),
            "iou_threshold": st.sampled_from([0, 0.2, 0.45, 1]),
            "max_detections": st.integers(1, 80),
            "agnostic": st.booleans(),
        }
    ),
    box_format=st.sampled_from([None, "xyxy", "cxcywh"]),
    as_loop=st.booleans(),
)
def test_it_equals_torchvision(sizes, options, box_format, as_loop):
    batch, count, classes, extra = sizes
    torch.manual_seed(count)
    boxes = box_convert(torch.rand(batch, count, 4) * 20 + 4, "cxcywh", box_format or "cxcywh")
    scores, extras = torch.rand(batch, count, classes), torch.randn(batch, count, extra)
    if box_format:
        nms = NMS(classes=classes, boxes="boxes", scores="scores", box_format=box_format, **options)
        model = passing_on(boxes=["n", "a", 4], scores=["n", "a", classes + extra])
        feed = {"boxes_in": boxes, "scores_in": torch.cat([scores, extras], 2)}
    else:
        nms, model = NMS(classes=classes, **options), passing_on(head=["n", 4 + classes + extra, "a"])
        feed = {"head_in": torch.cat([boxes, scores, extras], 2).mT.contiguous()}
    proto = ir.to_proto(AppendNmsPass(nms, as_loop)(model).model)
    onnx.checker.check_model(proto, full_check=True)
    (found,) = fxquant.create_runner(proto).run({name: x.numpy() for name, x in feed.items()}).values()
    torch.testing.assert_close(torch.from_numpy(found), expected_detections(boxes, scores, extras, nms))


def test_the_loop_is_written_without_a_warning(caplog):
    AppendNmsPass(NMS(), as_loop=True)(passing_on(head=["n", 6, "a"]))
    assert not [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


class Head(nn.Module):
    """It gives YOLO's layout with three classes and two extras, and a second output."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = cbr(3, 32), nn.Conv2d(32, 9, 1)

    def forward(self, x):
        features = self.stem(x)
        y = self.conv(features).flatten(2)
        return torch.cat([y[:, :4].sigmoid() * 16, y[:, 4:7].sigmoid(), y[:, 7:]], 1), features


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    x, nms = torch.randn(2, 3, 8, 8), NMS(classes=3, score_threshold=0.5, iou_threshold=0.7, max_detections=20)
    model = calibrated(lively(Head()))
    options = {"dynamic_axes": {"x": [0]}, "nms": nms, "metadata": {"task": "segment"}, "proof": True, "fp16": True}
    return model, x, nms, export(model, tmp_path_factory.mktemp("nms"), x, **options)


def test_each_file_has_it_and_the_checks_say_what_they_cover(exported):
    model, x, nms, result = exported
    for path in (result.onnx, result.deploy_model):
        (detections, features), (head, _) = run(path, x), run(before_nms(path), x)
        expected = expected_detections(*head.mT.split([4, 3, 2], 2), nms)
        torch.testing.assert_close(detections, expected)
        assert expected[:, 0, 4].all() and features.shape == (2, 32, 8, 8)
        assert {each.key: each.value for each in onnx.load(path).metadata_props}["task"] == "segment"
    for verification in (result.verification, fxquant.verify(model, result, x)):
        assert verification.tensors >= 3 and "appended NMS" in str(verification)
    proof = fxquant.prove(result, "onnxruntime", route="qdq")
    assert proof.routes[0].status == "match" and "without the NMS" in str(proof)
    with pytest.raises(ConfigError, match="without its NMS"):
        fxquant.prove(result, out=result.onnx.parent)


def test_the_report_does_not_count_the_thresholds_of_nms_as_a_loss(exported, tmp_path):
    model, x, _, result = exported
    summary = fxquant.report(fxquant.to_float(model), model, [x], tmp_path / "page.html", exported=result, task="none")
    assert summary.figures["snr_db"] > 25 and "uncompared" not in summary.figures
    assert "before its NMS" in str(summary)


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
def test_tensorrt_builds_it(exported, tmp_path):
    report = fxquant.build_engine(exported[-1].onnx, tmp_path / "net.engine", library="tensorrt_rtx")
    assert any(layer.weighted for layer in report.int8_layers)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Give classes"),
        ({"classes": 6}, "its shape is"),
        ({"boxes": "box", "scores": "head", "box_format": "xyxy"}, "box"),
        ({"boxes": "head", "scores": "head"}, "box_format"),
        ({"iou_threshold": 45}, "from 0 to 1"),
        ({"max_detections": 5000}, "3839"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, cause):
    head = Head()(torch.randn(1, 3, 8, 8))[0].detach().numpy()
    with pytest.raises(ConfigError, match=cause):
        NMS(**settings).check({"head": head})
