"""From a checkpoint to files that Ultralytics runs."""

import json
import shutil

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner
from ultralytics import YOLO
from ultralytics.nn import modules, tasks
from ultralytics.nn.backends.base import BaseBackend

import fxquant
from fxquant.cli.app import app
from fxquant.integrations.ultralytics.checkpoints import open_model
from fxquant.integrations.ultralytics.datasets import evaluation_images, images_of, open_dataset, split_images
from fxquant.integrations.ultralytics.detections import task_for
from fxquant.integrations.ultralytics.modules import Layers, traceable
from fxquant.integrations.ultralytics.workflow import deployable
from fxquant.runtime.engine_header import header_for, without_header
from tests.integrations.yolo import NAMES, QUIET, SIZE, checkpoint, dataset, network, outputs, pictures, slow

TASKS = ["detect", "segment", "pose", "obb"]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        result = CliRunner().invoke(app, [*map(str, args), "--json"], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize(
    ("task", "yolo26", "options"),
    [
        ("segment", False, ["--backend", "onnxruntime"]),
        pytest.param("detect", True, ["--end2end", "--proof"], marks=slow),
        pytest.param("pose", True, ["--backend", "openvino", "--batch", 2], marks=slow),
        pytest.param("obb", False, [], marks=slow),
    ],
)
def test_ultralytics_predicts_and_validates_with_the_export(task, yolo26, options, cli, tmp_path):
    data, path, x = dataset(tmp_path, task), checkpoint(tmp_path / "best.pt", task, yolo26), pictures(2)
    figures = cli("quantize", "best.pt", "--data", "data.yaml", *options)
    assert (figures["calibration_examples"], figures["labelled_examples"]) == (8, 4)
    assert figures["verified"] and figures["kept_boxes"] > 85 and figures["float_boxes"] > 10
    exported = YOLO("out/model.onnx")
    assert (exported.task, exported.names, exported.overrides["imgsz"]) == (task, NAMES, SIZE)
    exact, ours = outputs(path, x, nms=False if "--end2end" in options else None), outputs("out/model.onnx", x)
    part = (..., 4) if "--end2end" in options else ...  # Of sorted boxes, only the scores stay in their places.
    assert exact.shape == ours.shape and (exact[part] - ours[part]).norm() < 0.1 * exact[part].norm()
    (result,) = exported.predict(tmp_path / "images/val/8.png", **QUIET)
    assert len(getattr(result, {"detect": "boxes", "segment": "masks", "pose": "keypoints", "obb": "obb"}[task]))
    assert exported.val(data=data, project=tmp_path, **QUIET).nt_per_class.sum() == 4
    if task == "segment":
        return
    assert not cli("verify", "best.pt", "out/model.onnx")["notes"]
    again = cli("bench", "best.pt", "out/model.onnx", "--data", "data.yaml")
    assert again["float_map"] == figures["float_map"] and again["float_boxes"] == figures["float_boxes"]
    if "--backend" not in options:
        cli("build", "out/model.onnx", "--compute-capability", "8.9")
        assert BaseBackend.read_metadata("out/model.engine")["names"] == str(NAMES)
        assert YOLO("out/model.engine").task == task


@slow
@pytest.mark.parametrize("task", ["segment", "pose"])
def test_ultralytics_reads_the_boxes_of_a_file_with_nms(task, cli, tmp_path):
    dataset(tmp_path, task), checkpoint(tmp_path / "best.pt", task)
    cli("quantize", "best.pt", "--data", "data.yaml", "--nms", "--no-fp16")
    simulated = YOLO("best.pt")
    simulated.model = fxquant.load(deployable(open_model("best.pt"), False), "out/model.safetensors")
    (ours,), (exact,) = (each.predict(pictures(1), **QUIET) for each in (YOLO("out/model.onnx"), simulated))
    assert len(exact) > 1
    torch.testing.assert_close(ours.boxes.data, exact.boxes.data, rtol=0.02, atol=0.02)
    assert "without --nms" in cli("bench", "best.pt", "out/model.onnx", "--data", "data.yaml", code=1)["error"]


def test_the_plan_has_one_graph_for_the_backbone(cli, tmp_path):
    checkpoint(tmp_path / "best.pt")
    plan = cli("plan", "best.pt", "--exclude", "model.0")
    assert [op["name"] for op in plan["layers"] if op["float_because"]] == ["model.0.conv", "model.5.dfl.conv"]
    assert len(plan["untraced"]) == 2  # The model itself, and its head.


@pytest.mark.parametrize(
    "name", [pytest.param("yolo11n", marks=slow), "yolo26n-seg", pytest.param("yolov8n-pose", marks=slow)]
)
def test_the_traceable_modules_compute_what_ultralytics_does(name):
    model, x = YOLO(f"{name}.yaml").model.train(), pictures(2)  # With batch statistics, the outputs are lively.
    adapted = traceable(model)
    assert type(adapted.model) is Layers
    with torch.no_grad():
        torch.testing.assert_close(adapted(x), model(x), rtol=1e-3, atol=1e-3)


def test_modules_that_compute_otherwise_keep_their_code(monkeypatch, caplog):
    monkeypatch.setattr(modules.Conv, "forward", lambda self, x: self.bn(self.act(self.conv(x))))
    assert type(traceable(network()).model[0]) is modules.Conv and "their own code" in caplog.text


@pytest.mark.parametrize("task", TASKS)
def test_labels_and_boxes_are_where_the_image_shows_them(task, tmp_path):
    model = deployable(open_model(network(task, yolo26=True)), end2end=False)
    data = open_dataset(dataset(tmp_path, task), model)
    images, targets = next(iter(evaluation_images(data, model, (SIZE, SIZE))))
    for image, target in zip(images, targets, strict=True):
        shown = (image[0] - image[1]).abs() > 0.6
        rows, columns = shown.nonzero().T
        corners = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (target["boxes"][0] - corners).abs().max() < 2 and target["window"].tolist() == [0, 8, 64, 56]
        assert task != "segment" or (target["masks"][0] != shown).sum() < 0.2 * shown.sum()
    with torch.no_grad():
        ours = next(iter(task_for(model).decode(model(images), (SIZE, SIZE))))
    (theirs,) = YOLO(checkpoint(tmp_path / "x.pt", model=model)).predict(images[:1], **QUIET)
    best = (theirs.obb if task == "obb" else theirs.boxes)[0]
    assert (
        ours["labels"][0] == best.cls and (ours["boxes"][0].clamp(0, SIZE) - best.xyxy.clamp(0, SIZE)).abs().max() < 1
    )


def test_no_image_is_both_calibrated_and_measured_on(tmp_path):
    dataset(tmp_path)
    model = open_model(network())
    data = open_dataset(tmp_path / "images", model)
    fitted, measured = split_images(
        *(images_of(data, each, (32, 64), "detect", False) for each in ("train", "val")), 256, 200
    )
    assert (fitted.count, measured.count, len({*fitted.files, *measured.files})) == (10, 2, 12)
    assert fitted.inputs(1).shape == (1, 3, 32, 64)


def test_labels_of_other_classes_are_not_scored(tmp_path, caplog):
    model = open_model(network())
    data = open_dataset(dataset(tmp_path), model) | {"names": {0: NAMES[1], 1: NAMES[0]}}
    assert not evaluation_images(data, model, (SIZE, SIZE)).labelled and "Class 0 is 'red box'" in caplog.text


class Extra:
    def __reduce__(self):
        return shutil.copy, ("best.pt", "ran.pt")


def test_code_in_a_checkpoint_runs_only_when_asked(cli, tmp_path):
    torch.save({"model": network(), "extra": Extra()}, "best.pt")
    assert "runs code" in cli("plan", "best.pt", code=1)["error"] and not (tmp_path / "ran.pt").exists()
    assert open_model("best.pt", run_code=True).names == NAMES and (tmp_path / "ran.pt").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plan yolo26n.pt", "no .pt checkpoint"),
        ("plan state.pt", "--weights"),
        ("plan damaged.pt", "Cannot read"),
        ("plan detr.pt", "RT-DETR"),
        ("plan best.pt --end2end", "no end-to-end head"),
        ("plan best.pt --size 60", "multiples of 8"),
        ("plan torchvision:resnet18 --end2end", "is for an Ultralytics checkpoint"),
        ("plan torchvision:squeezenet1_1 --weights state.pt", "does not fit"),
        ("quantize best.pt --data data.yaml --mean 0.5", "--mean is not for"),
        ("quantize best.pt --data data.yaml --batch 100000000", "more memory"),
        ("quantize best.pt --data coco8.yaml", "no data.yaml"),
        ("quantize best.pt --data remote.yaml", "images not found"),
        ("quantize best.pt --data data.yaml --nms", "upright"),
        ("verify best.pt plain.onnx", "lacks Ultralytics' metadata"),
    ],
)
def test_bad_input_is_explained(arguments, cause, cli, tmp_path):
    torch.save({"model": (model := network("obb"))}, "best.pt")
    torch.save(model.state_dict(), "state.pt")
    model.__class__ = tasks.RTDETRDetectionModel
    torch.save({"model": model}, "detr.pt")
    (tmp_path / "damaged.pt").write_bytes((tmp_path / "best.pt").read_bytes()[:1000])
    (tmp_path / "remote.yaml").write_text("train: a\nval: a\nnames: [a]\ndownload: open('ran', 'w')\n")
    onnx.save(onnx.parser.parse_model("<ir_version: 8> g (float x) => (float y) { y = Relu(x) }"), "plain.onnx")
    assert cause in cli(*arguments.split(), code=1)["error"] and not (tmp_path / "ran").exists()


@given(st.dictionaries(st.integers(0, 3), st.text(), max_size=3), st.binary(max_size=20))
def test_an_engine_s_header_can_be_taken_off(names, rest):
    plan, metadata = b"ftrt" + rest, {"task": "detect", "names": str(names), "stride": "32", "imgsz": "[64, 64]"}
    assert without_header(header_for(metadata, 0) + plan) == without_header(plan) == plan
    assert not header_for({"names": str(names)}, None)
