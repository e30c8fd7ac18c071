import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.convert_deploy import convert_merge_bn
from fxquant.errors import CalibrationError, ConfigError
from fxquant.tools.replace_syncbn import replace_bn_to_syncbn
from fxquant.utils.logger import logger
from tests.helpers import Residual, UNet, assert_deploys, calibrated, images, lively, snr, train


@pytest.mark.parametrize("backend", ["tensorrt", "snpe"])
@pytest.mark.parametrize("mode", ["live", "frozen", "merged", "folded_batch"])
def test_each_bn_mode_trains_exports_and_reloads(mode, backend, tmp_path):
    model, x = lively(UNet()), images(16)
    prepared = calibrated(model, backend, {"batch_norm": mode}, x)
    assert snr(model(x), prepared(x)) > 25
    reference = copy.deepcopy(model).train(mode in ("live", "folded_batch"))
    fxquant.enable_all(prepared)
    assert snr(reference(x), copy.deepcopy(prepared).train()(x)) > 10
    train(prepared, x)
    fxquant.enable_quantization(prepared)
    norm = prepared.merge.get_submodule("0").bn
    assert (norm is None) == (mode == "merged")
    if norm is not None:
        assert torch.equal(norm.running_mean, model.merge[1].running_mean) == (mode == "frozen")
        assert not torch.equal(norm.weight, model.merge[1].weight)
    assert_deploys(prepared, tmp_path, x)
    fxquant.save(prepared, tmp_path / "saved")
    assert torch.equal(fxquant.load(model, tmp_path / "saved")(x), prepared(x))


def test_folding_batch_statistics_gives_bns_values_and_gradients():
    model, x = lively(UNet()).train(), images()
    prepared = fxquant.prepare_by_platform(model, "qdq", {"batch_norm": "folded_batch"})
    fxquant.enable_calibration(prepared)
    for each in (model, prepared):
        each(x).square().sum().backward()
    torch.testing.assert_close(prepared.down[0].weight.grad, model.down[0].weight.grad, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(prepared.down[0].bn.running_var, model.down[1].running_var)


@pytest.mark.parametrize("quantizer", ["TrackingFakeQuantize", "LearnableFakeQuantize"])
def test_merging_after_training_changes_no_output(quantizer, tmp_path):
    model, x = lively(Residual()), images()
    prepared = train(calibrated(model, config={"extra_qconfig_dict": {"w_fakequantize": quantizer}}), x)
    before = prepared(x)
    convert_merge_bn(prepared)
    assert snr(before, prepared(x)) > 60 and not any(isinstance(each, nn.BatchNorm2d) for each in prepared.modules())
    fxquant.save(prepared, tmp_path / "saved")
    assert torch.equal(fxquant.load(model, tmp_path / "saved")(x), prepared(x))


def test_merging_a_bn_over_another_axis_is_an_error_and_not_a_wrong_result():
    prepared = fxquant.prepare_by_platform(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "qdq", {"batch_norm": "merged"}
    )
    with pytest.raises(ConfigError, match="another axis"):
        prepared(torch.randn(2, 4, 4))


def test_freezing_at_chosen_steps(tmp_path):
    model = lively(Residual())
    prepared, history = calibrated(model).train(), []
    optimizer = torch.optim.SGD(fxquant.parameter_groups(prepared, 1e-2, scale_lr=1e-3), 0.01, momentum=0.9)
    fxquant.freeze_at(prepared, optimizer, bn=2, ranges=3)
    watched = prepared.conv.bn.running_mean, prepared.pool_post_act_fake_quantizer.scale, prepared.conv.weight
    for _ in range(5):
        before = [each.clone() for each in watched]
        optimizer.zero_grad()
        prepared(images()).square().sum().backward()
        optimizer.step()
        history.append([not torch.equal(*pair) for pair in zip(before, watched, strict=True)])
    assert [sum(column) for column in zip(*history, strict=True)] == [2, 3, 5] and all(history[1])
    scales = optimizer.param_groups[1]
    assert (scales["weight_decay"], scales["lr"], len(scales["params"])) == (0, 1e-3, 3)
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(list(prepared.parameters()))
    fxquant.save(prepared, tmp_path / "saved")
    assert type(fxquant.load(model, tmp_path / "saved").conv.bn) is type(prepared.conv.bn)


@pytest.mark.parametrize("frozen", [False, True])
def test_reestimation_gives_the_statistics_of_the_quantized_layer(frozen):
    prepared, x = calibrated(lively(Residual()), freeze_bn=frozen), images(48) + 1
    layer, cls = prepared.stem[0], type(prepared.stem[0].bn)
    fxquant.reestimate_bn(prepared, [x[:40], x[40:]], progress=False)
    y = F.conv2d(prepared.x_post_act_fake_quantizer(x), layer.weight_fake_quant(layer.weight), padding=1)
    torch.testing.assert_close(layer.bn.running_mean, y.mean((0, 2, 3)), atol=1e-5, rtol=0)
    with pytest.raises(CalibrationError, match="as they were"):
        fxquant.reestimate_bn(prepared, [x * torch.nan], progress=False)
    assert type(layer.bn) is cls and not layer.bn.training and layer.bn.running_mean.isfinite().all()


@pytest.mark.parametrize("kind", ["logits", "mse"])
def test_distillation_pulls_the_model_to_the_float_one(kind):
    model, x = lively(Residual()), images(32)
    prepared = calibrated(model, config={"extra_qconfig_dict": {"w_qscheme": {"bit": 3}}}, freeze_bn=True)
    distill = fxquant.Distillation(model, kind, temperature=2)
    assert distill(model(x), x).abs() < 1e-6
    if kind == "logits":
        expected = 4 * F.kl_div((prepared(x) / 2).log_softmax(1), (model(x) / 2).softmax(1), reduction="batchmean")
        torch.testing.assert_close(distill(prepared(x), x), expected, rtol=1e-3, atol=1e-6)
    before, optimizer = distill(prepared(x), x), torch.optim.Adam(fxquant.parameter_groups(prepared, 0, 1e-5), 2e-3)
    for _ in range(30):
        optimizer.zero_grad()
        distill(prepared(x), x).backward()
        optimizer.step()
    assert distill(prepared(x), x) < before / 2 and all(each.grad is None for each in model.parameters())
    with pytest.raises(ConfigError, match="shapes"):
        distill((prepared(x), x), x)


def test_syncbn_replaces_fused_norms_in_place():
    prepared, x = calibrated(lively(Residual())), images()
    before = prepared(x)
    replace_bn_to_syncbn(prepared)
    assert isinstance(prepared.conv.bn, nn.SyncBatchNorm) and torch.equal(prepared.eval()(x), before)


def test_the_logger_prints_when_nothing_is_set_up(capsys, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    logger.info("step %d", 3)
    assert capsys.readouterr().err == "step 3\n"


def test_the_manuals_distillation_keeps_a_model_whose_statistics_differ_from_the_datas():
    model, x = lively(Residual()), images(32)
    page = (Path(__file__).parents[2] / "docs/qat-accuracy.md").read_text("utf-8")
    (sample,) = (each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Distillation" in each)
    names = {"model": model, "batches": [(each, None) for each in x.split(4)], "torch": torch, "fxquant": fxquant}
    exec(sample, names)
    assert snr(model(x), names["quantized"].eval()(x)) > snr(model(x), calibrated(model, batch=x)(x)) - 1
