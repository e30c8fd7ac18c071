"""Pruned weights stay zero through every method."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fxquant
from fxquant.custom_quantizer.factory import FakeQuantizeDict
from fxquant.ptq.core.inspection import intercepting_layers
from fxquant.ptq.weight_rounding import damped, solve
from tests.helpers import assert_deploys, calibrated, lively, snr, train

FOUR_BITS = {"extra_qconfig_dict": {"w_qscheme": {"bit": 4}}}


class Masking(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def pruned(tool):
    """Return a model with two zeros in every four weights along the input channels, and its masks by layer."""
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=2), nn.Flatten()
    model, masks = lively(nn.Sequential(*layers, nn.Linear(256, 8))), {}
    for name in "035":
        layer = model.get_submodule(name)
        fours = layer.weight.detach().movedim(1, -1).unflatten(-1, (-1, 4)).abs()
        masks[name] = (fours.argsort().argsort() > 1).flatten(-2).movedim(-1, 1).float()
        if tool == "parametrization":
            parametrize.register_parametrization(layer, "weight", Masking(masks[name]))
        else:
            prune.custom_from_mask(layer, "weight", masks[name])
        if tool == "zeros":
            prune.remove(layer, "weight")
    return model.eval(), masks


def smooth(count=32):
    return nn.functional.interpolate(torch.randn(count, 8, 3, 3), size=8, mode="bilinear")


def assert_sparse(model, masks):
    found = {}

    def note(call):
        found[call.name] = call.operands()
        return found[call.name]

    with torch.no_grad(), intercepting_layers(model.eval(), note):
        model(smooth(2))
    assert found.keys() == masks.keys()
    assert all(found[name].weight.any() and not found[name].weight[mask == 0].any() for name, mask in masks.items())


@pytest.mark.parametrize("tool", ["zeros", "hook", "parametrization"])
@pytest.mark.parametrize("method", ["quantize", "block", "layer"])
def test_fitting_keeps_the_pattern_and_still_gains(tool, method):
    (model, masks), data, x = pruned(tool), [smooth() for _ in range(10)], smooth()
    plain = calibrated(model, "qdq", FOUR_BITS, torch.cat(data))
    before = snr(model(x), plain(x))
    if method == "quantize":
        fitted = fxquant.quantize(model, data, "qdq", FOUR_BITS, progress=False)
    else:
        fitted = fxquant.ptq_reconstruction(plain, data, {"max_count": 10, "pattern": method})
    assert_sparse(fitted, masks)
    assert snr(model(x), fitted(x)) > before + 2


@pytest.mark.parametrize("method", sorted(FakeQuantizeDict))
def test_every_fake_quantizer_trains_under_a_mask(method):
    model, masks = pruned("hook")
    prepared = calibrated(model, "academic_nlp", {"extra_qconfig_dict": {"w_fakequantize": method}}, smooth())
    assert_sparse(train(prepared, smooth(), 2, 1e-4), masks)


@pytest.mark.parametrize("tool", ["hook", "parametrization"])
def test_the_file_holds_the_fitted_sparse_weights(tool, tmp_path):
    (model, masks), data = pruned(tool), [smooth() for _ in range(5)]
    result = assert_deploys(fxquant.quantize(model, data, "onnxruntime", progress=False), tmp_path, smooth(2))
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(result.onnx).graph.initializer}
    assert not any(stored[f"{name}.weight"][mask.numpy() == 0].any() for name, mask in masks.items())


def test_pruned_rows_are_solved_as_their_own_systems():
    x, target, zeros = torch.randn(1, 40, 8), torch.randn(1, 5, 8), torch.rand(1, 5, 8) < 0.5
    zeros[0, 0] = True
    moments = x.mT @ x
    for row, goal, free in zip(solve(moments, target, 0.01, zeros)[0], target[0], ~zeros[0], strict=True):
        exact = torch.linalg.solve(damped(moments, 0.01)[0][free][:, free], goal[free])
        torch.testing.assert_close(row, torch.zeros(8).masked_scatter(free, exact))
