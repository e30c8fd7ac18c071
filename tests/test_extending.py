"""The steps that docs/architecture.md and docs/models.md give for adding to fxquant."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.custom_quantizer.backends import Limits
from fxquant.errors import ConfigError
from fxquant.formats import FORMATS
from fxquant.formats.fp8 import Float8
from tests.helpers import Residual, calibrated, export, images, lively, snr


class E5M2(Float8):
    largest = 57344

    def nearest(self, steps, grid):
        return steps.to(torch.float8_e5m2).to(steps.dtype)

    def onnx_type(self, grid):
        return "FLOAT8E5M2"


def test_a_number_format_is_one_class_and_one_entry(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMATS, "e5m2", E5M2())
    limits = Limits(numbers=("e5m2",))
    backend = dataclasses.replace(fxquant.get_backend("qdq"), weight_limits=limits, activation_limits=limits)
    config = {"extra_qconfig_dict": {"w_qscheme": {"number": "e5m2"}, "a_qscheme": {"number": "e5m2"}}}
    model, x = lively(Residual()), images()
    prepared = calibrated(model, backend, config, x)
    assert 10 < snr(model(x), prepared(x)) < 35
    assert export(prepared, tmp_path, x).verification.tensors > 3


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return F.linear(x, self.weight)


def test_a_foreign_layer_class_is_refused_and_needs_no_registration():
    with pytest.raises(ConfigError, match="Do not register it"):
        fxquant.register_op(Dense, "linear")
    (op,) = fxquant.get_plan(fxquant.prepare_by_platform(nn.Sequential(Dense()), "tensorrt")).ops
    assert op.reason is None and op.channels == 4
