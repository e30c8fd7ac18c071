"""The fused, recomputing and caching paths against the separate steps."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.accel.paths.max_pool import max_pool
from fxquant.accel.paths.operand_cache import CACHE
from tests.accel.comparing import assert_same_gradients, backward_nodes, hooked, saved_bytes
from tests.helpers import Residual, calibrated, cbr, images, lively, snr

pytestmark = pytest.mark.usefixtures("no_size_limits")


def network(activation, pooled):
    layers = [cbr(3, 8, activation), *[nn.MaxPool2d(3, 2, 1)] * pooled, nn.Conv2d(8, 4, 3)]
    layers[0][0].bias = None  # Its gradient would be rounding noise.
    model = lively(nn.Sequential(*layers))
    model[0][1].weight.data *= 3
    return model


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Identity, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize(("backend", "pooled"), [("tensorrt", False), ("tensorrt", True), ("onnxruntime", False)])
def test_the_one_pass_kernel_equals_the_separate_steps(activation, backend, pooled):
    fused, x = calibrated(network(activation, pooled), backend).train(), images(8)
    models = pickle.loads(pickle.dumps(fused)), hooked(fused)
    outputs = [each(x) for each in models]
    assert ["_Fused" in backward_nodes(y) for y in outputs] == [True, False]
    assert snr(*outputs) > 60
    assert_same_gradients([y.square().sum() for y in outputs], models, 35)
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=1e-3, atol=1e-3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert snr(fused.eval()(x), hooked(fused)(x)) > 60


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty_has_the_gradients_of_the_separate_steps(activation, training):
    fused, x = calibrated(network(activation, True)).train(training), images(8).requires_grad_()
    models = fused, hooked(fused)
    slopes = [
        torch.autograd.grad(each(x).square().sum(), (x, *each.parameters()), create_graph=True) for each in models
    ]
    assert_same_gradients([sum(each.square().sum() for each in slope) for slope in slopes], models, 35)


@pytest.mark.parametrize(
    "options", [{"kernel_size": 1}, {"kernel_size": 3, "padding": (1, 2), "groups": 8, "stride": 2}]
)
def test_small_maps_give_the_convolutions_values_and_gradients(options):
    x = torch.randn(3, 8, 2, 2)
    # A scale's gradient magnifies the last bit of its input. With powers of two, the first layer is exact.
    exact = {"extra_qconfig_dict": {"a_qscheme": {"pot_scale": True}, "w_qscheme": {"pot_scale": True}}}
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(8, 16, **options))
    fast = calibrated(model, "qdq", exact, x).train()
    models = fast, hooked(fast)
    outputs = [each(x) for each in models]
    assert ["_Product" in backward_nodes(y) for y in outputs] == [True, False]
    torch.testing.assert_close(*outputs)
    assert_same_gradients([y.square().sum() for y in outputs], models, 90)


@given(st.integers(2, 3), st.sampled_from([None, 1, (2, 1)]), st.integers(0, 1), st.booleans())
def test_the_memory_saving_pool_equals_torchs(size, stride, padding, ceil_mode):
    pool, x = nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode), torch.randn(2, 3, 7, 8, requires_grad=True)
    results = pool(x), max_pool(pool, x)
    assert "_MaxPool" in backward_nodes(results[1])
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in results), rtol=0, atol=0)


def test_less_is_kept_for_the_backward_pass_than_in_float():
    model = nn.Sequential(cbr(3, 32, nn.SiLU), cbr(32, 32, groups=32), cbr(32, 32), nn.Conv2d(32, 4, 1))
    assert 0 < saved_bytes(calibrated(model), images(8, 32)) < 0.55 * saved_bytes(model, images(8, 32))


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@torch.no_grad()
def test_evaluation_notices_every_change_even_through_data(backend):
    prepared, x = calibrated(lively(Residual()), backend), images()
    for tensor in (*prepared.parameters(), *prepared.buffers()):
        if tensor.is_floating_point():
            prepared(x)
            tensor.data.mul_(1.1)
            assert torch.equal(prepared(x), copy.deepcopy(prepared)(x))
    fxquant.enable_calibration(prepared)
    assert torch.equal(copy.deepcopy(prepared)(x), prepared(x))
    assert prepared.conv in CACHE and prepared.train().conv not in CACHE
