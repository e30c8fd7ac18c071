"""Requests that could pass without effect either take effect or are reported."""

import pytest
import torch
from torch import nn

import fxquant
from tests.helpers import Residual, calibrated, images, lively, snr

ROWS = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
LOW = {"extra_qconfig_dict": {"w_qscheme": {"bit": 4}}}


class Untraced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.weight = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return self.layer(-x if x.sum() > 1e9 else x) @ self.weight


@pytest.mark.parametrize("own", [True, False])
def test_calibrating_after_the_optimizer_was_made(own, caplog):
    model = Untraced()
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    optimizer = torch.optim.SGD((prepared if own else model).parameters())
    fxquant.calibrate(prepared, [ROWS], progress=False)
    assert ("Make the optimizer again" in caplog.text) == own
    caplog.clear()
    fxquant.calibrate(prepared, [ROWS], progress=False)  # It adds nothing this time.
    assert not caplog.text and optimizer.param_groups


def test_merging_bn_after_the_optimizer_was_made(caplog):
    fxquant.convert_merge_bn(calibrated(lively(Residual())))
    assert not caplog.text
    prepared = calibrated(lively(Residual()))
    optimizer = torch.optim.SGD(prepared.parameters())
    fxquant.convert_merge_bn(prepared)
    assert "'stem.0.bias'" in caplog.text and optimizer.param_groups


@pytest.mark.parametrize(("selector", "matches"), [("matmul@weight@0", True), ("matmul@*", True), ("matmul@7", False)])
def test_a_selector_for_an_untraced_call(selector, matches, caplog):
    prepared = calibrated(Untraced(), config={"layers": {selector: {"exclude": True}}}, batch=ROWS)
    assert bool(fxquant.get_plan(prepared).float_ops) == matches
    assert ("matches no call" in caplog.text) != matches


def test_a_prefix_that_excludes_nothing_from_reconstruction(caplog):
    config = {"max_count": 1, "exclude_node": ["first_0", "frist"]}
    fxquant.ptq_reconstruction(calibrated(lively(Residual())), [images(8)], config, progress=False)
    assert "'frist' in 'exclude_node'" in caplog.text and "'first_0' in" not in caplog.text


def test_sensitivity_says_when_it_takes_fitted_weights_for_exact(caplog):
    model, x = lively(Residual()), images(64)
    prepared = calibrated(model, "qdq", LOW, x)
    fxquant.sensitivity(prepared, [x], progress=False)
    assert fxquant.round_weights(prepared, [x], progress=False)
    fxquant.sensitivity(prepared, [x], float_model=model, progress=False)
    assert "float_model=" not in caplog.text
    fxquant.sensitivity(prepared, [x], progress=False)
    assert "float_model=" in caplog.text


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("step", [fxquant.correct_bias, fxquant.round_weights])
def test_the_bias_of_a_transposed_convolution_is_corrected(step, norm):
    torch.manual_seed(0)
    layers = [nn.ConvTranspose2d(8, 6, 1, groups=2, bias=not norm), *[nn.BatchNorm2d(6)] * norm]
    model, x = lively(nn.Sequential(*layers)).eval(), torch.rand(64, 8, 6, 6) + 1
    prepared = calibrated(model, "qdq", LOW, x)
    before = snr(model(x), prepared(x))
    assert step(prepared, [x], progress=False)
    assert snr(model(x), prepared(x)) > before + 3
