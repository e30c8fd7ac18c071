"""A layer that runs together with the steps after it, against those steps one by one."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from fxquant.accel import int8
from fxquant.accel.paths import integer_evaluation
from tests.accel.comparing import assert_same_gradients, backward_nodes, hooked, saved_bytes
from tests.helpers import activation_quantizers, assert_equals_float, calibrated, cbr, images, lively, snr

pytestmark = pytest.mark.usefixtures("no_size_limits")
needs_int8 = pytest.mark.skipif(not int8.largest_product(), reason="needs oneDNN's INT8 kernels")


def in_place(y, x):
    y += x
    return y.relu_()


JOINS = {
    "in place": in_place,
    "swapped": lambda y, x: F.relu6(x + y),
    "bare": lambda y, x: torch.add(y, x),
    "smooth": lambda y, x: F.silu(y + x),
    "broadcast": lambda y, x: F.relu(y + x.mean((2, 3), keepdim=True)),
    "gated": lambda y, x: y * F.adaptive_avg_pool2d(x, 1).sigmoid(),
}


class Stream(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.stem, self.head = join, cbr(3, 8), nn.Conv2d(8, 4, 1)
        self.side = cbr(8, 8, nn.Identity)
        self.blocks = nn.ModuleList(nn.Sequential(cbr(8, 8, groups=8), cbr(8, 8, nn.Identity)) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for number, block in enumerate(self.blocks):
            x = JOINS[self.join](block(x), x if number else self.side(x))
        return self.head(x)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_a_residual_stream_trains_as_its_separate_steps_do(join, backend):
    model, x = lively(Stream(join)), images(2, 6)
    fused = calibrated(model, backend, batch=x)
    assert_equals_float(model, fused, x)
    models = pickle.loads(pickle.dumps(fused.train())), hooked(fused)
    outputs = [each(x) for each in models]
    if backend == "tensorrt" and join in ("in place", "swapped", "bare"):
        assert ["AddBackward" in backward_nodes(y) for y in outputs] == [False, True]
    assert snr(*outputs) > 100
    assert_same_gradients([y.square().sum() for y in outputs], models, 50)
    torch.testing.assert_close(*(each.state_dict() for each in models))
    with torch.no_grad():
        assert snr(*(each.eval()(x) for each in models)) > 100


@pytest.mark.parametrize("join", ["in place", "gated"])
def test_second_derivatives_pass_through_a_residual_stream(join):
    torch.manual_seed(1)  # One tie that the two orders of summing round apart would spread through every BN.
    x = images(2, 6).requires_grad_()
    fused = calibrated(lively(Stream(join)), batch=x.detach()).train()
    models = fused, hooked(fused)
    slopes = [torch.autograd.grad(m(x).square().sum(), (x, *m.parameters()), create_graph=True) for m in models]
    assert_same_gradients([sum(each.square().sum() for each in slope) for slope in slopes], models, 50)


class SharedBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.head = cbr(3, 3), cbr(3, 8, nn.Identity), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.head(self.shared(self.stem(x)) + self.shared(x))


def test_a_shared_bn_updates_its_statistics_in_the_order_of_its_calls():
    fused, x = calibrated(lively(SharedBranch())).train(), images()
    models = fused, hooked(fused)
    assert ["_Fused" in backward_nodes(each(x)) for each in models] == [True, False]
    torch.testing.assert_close(*(each.shared[1].state_dict() for each in models), rtol=1e-4, atol=1e-4)


def test_a_residual_stream_keeps_less_than_in_float():
    model = Stream("in place")
    model.blocks = nn.ModuleList(cbr(8, 8, nn.Identity) for _ in range(3))
    assert saved_bytes(calibrated(model), images(8, 32)) < 0.7 * saved_bytes(model, images(8, 32))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["tensorrt", "onnxruntime", "openvino", "academic", "vitis"]),
    st.sampled_from([nn.ReLU, nn.ReLU6, nn.Identity, nn.SiLU, nn.Hardswish]),
    st.sampled_from([{}, {"bit": 4}, {"bit": 7}]),
    st.sampled_from([torch.no_grad, torch.inference_mode]),
    st.integers(0, 99),
)
def test_evaluation_in_codes_gives_the_values_of_the_separate_steps(backend, activation, scheme, mode, seed):
    torch.manual_seed(seed)
    model = lively(nn.Sequential(cbr(3, 8, activation), cbr(8, 8, activation, groups=8, stride=2), nn.Conv2d(8, 4, 1)))
    config = {"extra_qconfig_dict": {"a_qscheme": scheme}} if backend == "academic" else None
    prepared, x = calibrated(model, backend, config), 3 * images()  # Beyond the ranges, so that codes saturate.
    with mode():
        ours, theirs = prepared(x), hooked(prepared)(x)
        assert torch.equal(ours, prepared(x)) and ours.stride() == theirs.stride()
    # A sum that differs in its last bit may round the other way, which moves a few outputs.
    assert torch.isclose(ours, theirs, atol=1e-4).float().mean() > 0.95 and snr(theirs, ours) > 35


@needs_int8
@torch.no_grad()
def test_layers_hand_on_codes_but_a_hook_sees_floats():
    prepared, x = calibrated(lively(nn.Sequential(cbr(3, 8), cbr(8, 8), cbr(8, 8), nn.Conv2d(8, 4, 1)))), images()
    with mock.patch.object(integer_evaluation, "encode", wraps=integer_evaluation.encode) as spy:
        expected = prepared(x)
    assert spy.call_count <= 1
    for name in ["1.0", *activation_quantizers(prepared)]:
        seen, model = [], copy.deepcopy(prepared)
        model.get_submodule(name).register_forward_hook(lambda _, args, y, seen=seen: seen.extend([args[0], y]))
        assert snr(expected, model(x)) > 50
        assert [each.dtype for each in seen] == [torch.float32] * 2


@pytest.mark.parametrize("backend", ["tensorrt", "academic"])
@torch.no_grad()
def test_codes_lose_no_nan(backend):
    prepared, x = calibrated(lively(nn.Sequential(cbr(3, 8), cbr(8, 8), nn.Conv2d(8, 4, 1))), backend), images()
    assert prepared(x.index_fill(3, torch.tensor(0), torch.nan)).isnan().any()
    for name, _ in prepared.named_parameters():
        broken = copy.deepcopy(prepared)
        broken.get_parameter(name).view(-1)[0] = torch.nan
        assert torch.equal(broken(x).isnan().any(), hooked(broken)(x).isnan().any()), name


def test_an_edit_of_the_graph_takes_effect():
    prepared, x = calibrated(lively(nn.Sequential(cbr(3, 8), nn.Conv2d(8, 4, 1)))), images()
    before, output = prepared(x), prepared.graph.output_node()
    with prepared.graph.inserting_before(output):
        output.args = (prepared.graph.call_function(torch.neg, output.args),)
    prepared.recompile()
    assert torch.equal(prepared(x), -before) and "chain" not in prepared.code
