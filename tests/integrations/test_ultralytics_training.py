"""QAT in Ultralytics' trainers, and what Ultralytics does to a prepared model."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from ultralytics import YOLO

import fxquant
from fxquant.cli import yolo as cli
from fxquant.cli.options import Verify
from fxquant.errors import ConfigError
from fxquant.integrations.ultralytics import QatTrainer, quantize
from fxquant.integrations.ultralytics.checkpoints import open_model
from fxquant.integrations.ultralytics.modules import traceable
from tests.integrations.yolo import QUIET, checkpoint, dataset, network, outputs, pictures, scales, slow, snr

SHORT = {"batch": 4, "device": "cpu", "mosaic": 0, **QUIET}


class Learned(QatTrainer):
    backend = "openvino"
    config = {"extra_qconfig_dict": {"a_fakequantize": "LearnableFakeQuantize"}}  # noqa: RUF012


def interrupt(trainer):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("task", "yolo26", "trainer", "options"),
    [
        ("detect", False, QatTrainer, {"lr0": 1e-5}),
        pytest.param("segment", True, Learned, {"lr0": 1e-3, "optimizer": "SGD", "nms": False}, marks=slow),
        pytest.param("pose", True, QatTrainer, {"amp": "bf16"}, marks=slow),
        pytest.param("obb", False, QatTrainer, {"optimizer": "MuSGD"}, marks=slow),
    ],
)
def test_a_run_is_interrupted_resumed_and_exported(task, yolo26, trainer, options, tmp_path, caplog, monkeypatch):
    if "amp" in options:  # Ultralytics turns autocast on only for a GPU.
        monkeypatch.setattr("ultralytics.engine.trainer.autocast", lambda dtype, device: torch.autocast(device, dtype))
    data, model = dataset(tmp_path, task), YOLO(checkpoint(tmp_path / "float.pt", task, yolo26))
    start = open_model(model)
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.train(data=data, epochs=2, project=tmp_path, trainer=trainer, **SHORT, **options)
    last, reached, resumed = model.trainer.last, scales(model.trainer.ema.ema), []
    assert all(each.isfinite().all() for each in model.trainer.model.state_dict().values())
    with pytest.raises((RuntimeError, ValueError), match=r"state.dict"):
        YOLO(last).train(resume=True)

    model = YOLO(last)
    model.add_callback("on_train_start", lambda run: resumed.extend([scales(run.model), scales(run.ema.ema)]))
    model.train(resume=True, trainer=QatTrainer)
    torch.testing.assert_close(resumed, [reached, reached], rtol=0, atol=0)
    assert model.trainer.start_epoch == 1 and "Only this release" not in caplog.text
    trained, before = model.trainer.ema.ema.model[0].bn, start.model[0].bn
    assert not torch.equal(trained.bias, before.bias)
    is_gentle = options.get("lr0", 0) < 1e-4
    assert torch.equal(trained.running_mean, before.running_mean) == is_gentle

    best, x = model.trainer.best, pictures(2)
    simulated = outputs(model, x)
    if is_gentle:
        assert snr(outputs(tmp_path / "float.pt", x), simulated) > 3
    with pytest.raises(ConfigError, match="bypass"):
        model.embed(x, **QUIET)
    if task == "detect":
        return
    own = YOLO(best).export(format="onnx")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(own).graph.node}
    assert snr(simulated, outputs(own, x)) > 20
    result = quantize(best, data, out=tmp_path / "out", fp16=False, progress=False)
    assert result.calibration_examples == 0 and snr(simulated, outputs(result, x)) > 20
    assert not cli.verify(Verify(model=str(best), onnx=result.exported.onnx)).data["notes"]
    with pytest.raises(ConfigError, match="keeps those"):
        quantize(best, data, "onnxruntime")


@slow
def test_two_ranks_train_one_model(tmp_path):
    dataset(tmp_path), checkpoint(tmp_path / "float.pt")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, *launcher, "-m", "tests.integrations.two_ranks", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    # The ranges for a calibration table follow each rank's own batches, and those of rank 0 are saved.
    assert not [key for key in first if "_post_act_range." not in key and not torch.equal(first[key], second[key])]
    assert not torch.equal(first["model.0.bn.bias"], open_model(tmp_path / "float.pt").model[0].bn.bias)
    assert scales(open_model(tmp_path / "train/weights/best.pt"))


def test_runs_that_qat_cannot_improve_are_refused(tmp_path):
    options = {"data": dataset(tmp_path), "project": tmp_path, "trainer": QatTrainer, **SHORT}
    path = checkpoint(tmp_path / "float.pt")
    for model, more, cause in [
        (YOLO(path), {"quantize": 8}, "own QAT"),
        (YOLO(path), {"distill_model": path}, "cannot distill"),
        (YOLO(path), {"pretrained": False}, "no trained weights"),
        (YOLO(path), {"single_cls": True}, "2 classes, and the dataset 1"),
        (YOLO(path).fuse(verbose=False), {}, "fused"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            model.train(**options, **more)


@pytest.mark.parametrize("adapt", [traceable, lambda model: model], ids=["traced", "plain"])
def test_fuse_changes_no_result_of_a_prepared_model(adapt):
    x = pictures(2)
    prepared = fxquant.calibrate(fxquant.prepare_by_platform(adapt(network()), "tensorrt"), [x], progress=False)
    with torch.no_grad():
        before = prepared(x)[0]
        assert torch.equal(prepared.fuse()(x)[0], before)


def test_fusing_around_a_prepared_part_is_an_error():
    model = network()
    model.model[1] = fxquant.prepare_by_platform(model.model[1], "tensorrt")
    with pytest.raises(ConfigError, match="leave the fusion out"):
        model.fuse()
