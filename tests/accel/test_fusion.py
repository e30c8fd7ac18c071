"""Fused steps in every type and layout, and after `quantize`, against the reference code."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.accel import chains
from fxquant.accel.blocks import blocks_of
from fxquant.accel.registry import left_out
from fxquant.fake_quantize import LearnableFakeQuantize
from fxquant.observer import MinMaxObserver, RangeObserver
from tests.accel.comparing import Block, backward_nodes, reference_path, saved_bytes
from tests.helpers import activation_quantizers, calibrated, cbr, images, lively, snr
from tests.ptq.models import Mobile, Transformer, smooth

pytestmark = pytest.mark.usefixtures("no_size_limits")
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
SHAPES = st.lists(st.integers(1, 6), min_size=2, max_size=5)


def laid_out(shape, seed, gaps):
    """Return a tensor whose axes lie in a random order in memory, as a slice of a larger one if it has ``gaps``."""
    torch.manual_seed(seed)
    order, cut = torch.randperm(len(shape)).tolist(), seed % len(shape)
    larger = [size + 2 * (gaps and axis == cut) for axis, size in enumerate(shape)]
    return torch.empty_permuted(larger, order).normal_().narrow(cut, int(gaps), shape[cut])


@settings(max_examples=300)
@given(SHAPES, st.integers(0, 999), st.booleans(), st.sampled_from([None, "channels", "samples"]), st.booleans())
def test_blocks_hold_each_element_once_in_its_channel(shape, seed, gaps, sums, has_axis):
    x, axis = laid_out(shape, seed, gaps), 1 if has_axis or sums else None
    if (blocks := blocks_of(x.shape, x.stride(), axis, sums)) is None:
        assert gaps or sums == "samples" or x.numel() == 1
        return
    assert torch.equal(blocks.restored(blocks.of(x) * 1), x)
    assert torch.equal(blocks.of_other(x.contiguous()), blocks.of(x))
    if axis is not None:
        rows = x.movedim(1, -1).reshape(len(x), -1, shape[1])
        torch.testing.assert_close(blocks.of(x).sum((0, 1)), rows.sum((0, 1)))
        if sums == "samples":
            torch.testing.assert_close(blocks.of(x).sum(1), rows.sum(1))


def tail_for(x, norm, activation, smoothing):
    quantizer = LearnableFakeQuantize(MinMaxObserver())
    quantizer.set_range(torch.tensor(-1.0), torch.tensor(1.5))
    quantizer.observations, quantizer.observing = 1, False
    if smoothing:
        quantizer.add_smoothing_scale(0.5 + torch.rand(x.shape[1], *[1] * (x.dim() - 2)), smoothing == "undone")
        quantizer.offset = torch.tensor([-0.3]) if smoothing == "offset" else None
    cls = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.dim(), nn.BatchNorm1d)
    modules = [lively(cls(x.shape[1])), RangeObserver(), activation(), RangeObserver(), quantizer]
    roles = ["norm", "range", chains.ACTIVATIONS[activation], "range", "round"]
    return roles[not norm :], nn.ModuleList(modules[not norm :]).train()


@with_fixtures
@given(
    SHAPES.filter(lambda shape: torch.Size(shape).numel() > 4 * shape[1]),
    st.integers(0, 999),
    st.booleans(),
    st.sampled_from(["norm", "gate", "product", None]),
    st.sampled_from(list(chains.ACTIVATIONS)),
    st.sampled_from([None, "plain", "undone", "offset"]),
)
@example([6, 5, 4, 3], 1, False, "gate", nn.SiLU, "undone")
def test_any_steps_in_any_layout_equal_the_separate_ones(shape, seed, gaps, first, activation, smoothing):
    x = laid_out(shape, seed, gaps).requires_grad_()
    other = torch.randn([*shape[:2], *[1] * (len(shape) - 2)] if first == "gate" else shape, requires_grad=True)
    roles, modules = tail_for(x, first == "norm", activation, smoothing)
    upstream = torch.randn(shape)

    def outcome(modules):
        tail = ((chains.PRODUCT, None),) * (first in ("gate", "product")) + tuple(zip(roles, modules, strict=True))
        y = chains.run_tail(x, tail, other)
        gradients = torch.autograd.grad(y, (x, other, *modules.parameters()), upstream, materialize_grads=True)
        return y, gradients, modules.state_dict()

    with reference_path():
        expected = outcome(copy.deepcopy(modules))
    torch.testing.assert_close(outcome(modules), expected, rtol=1e-3, atol=2e-4)


def step(model, x, autocast=None):
    model = copy.deepcopy(model).train()
    torch.manual_seed(0)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        y = model(x)
    (y.float() - 1).square().sum().backward()
    return y, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}, model


@pytest.mark.parametrize("bn", ["live", "frozen"])
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("build", [Mobile, Transformer])
def test_the_result_of_quantize_trains_fused(build, backend, bn):
    x = smooth(4)
    quantized = fxquant.quantize(lively(build()), smooth(48).split(16), backend, progress=False)
    found = activation_quantizers(quantized).values()
    assert any(each.smoothing_scale is not None or each.input_factor is not None for each in found)
    if bn == "frozen":
        fxquant.freeze_bn(quantized)
    y, gradients, trained = step(quantized, x)
    with reference_path():
        expected, expected_gradients, reference = step(quantized, x)
    assert "_RoundBackward" not in backward_nodes(y) and "_RoundBackward" in backward_nodes(expected)
    assert snr(expected, y) > 45 and gradients.keys() == expected_gradients.keys()
    for name, each in expected_gradients.items():
        assert (gradients[name] - each).abs().max() < 1e-3 or snr(each, gradients[name]) > 30, name
    torch.testing.assert_close(trained.state_dict(), reference.state_dict(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("parts", ["bias", "norm", "both", "plain norm"])
def test_fused_operands_have_the_values_and_gradients_of_the_reference(parts, backend, order):
    norm = [] if parts == "bias" else [nn.BatchNorm1d(6, affine=parts != "plain norm")]
    model = lively(nn.Sequential(nn.Linear(3, 6, bias=parts != "norm"), *norm))
    prepared = calibrated(model, backend, {"batch_norm": "frozen"}, torch.randn(9, 3)).train()
    layer, source = prepared[0], next(iter(activation_quantizers(prepared).values()))
    source.input_factor, layer.weight_fake_quant.input_factor = 0.5 + torch.rand(3), 0.5 + torch.rand(6)
    source.offset = torch.tensor([0.2])
    parameters = [each for name, each in model.named_parameters() for each in [prepared.get_parameter(name)]]

    def outcome():
        made = layer.operands(layer.weight, layer.bias, source, None, None, fold=True)
        loss = (made.weight - 1).pow(3).sum() + (made.bias - 1).pow(3).sum()
        if order == 2:
            loss = sum(each.square().sum() for each in torch.autograd.grad(loss, parameters, create_graph=True))
        grids = [each and (each.scale, each.quant_max) for each in (made.weight_grid, made.bias_grid)]
        return made.weight, made.bias, grids, torch.autograd.grad(loss, parameters)

    with left_out("fused_operands"):
        expected = outcome()
    actual = outcome()
    assert "_Operands" in actual[0].grad_fn.name()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.last = cbr(3, 16), cbr(16, 16, nn.SiLU, groups=16), cbr(16, 16, nn.Identity)
        self.squeeze, self.norm, self.head = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 4, 1)

    def forward(self, x):
        y = self.inner(x := self.stem(x))
        y = self.last(y * self.squeeze(y.mean((2, 3), keepdim=True)).sigmoid()) + x
        return self.head(F.relu(self.norm(torch.cat([x, y], 1))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["autocast", "converted"])
@pytest.mark.parametrize("build", [Gated, Block])
def test_half_precision_is_as_close_to_float32_as_without_fusion(build, how, dtype):
    x = images(8) if build is Gated else torch.randn(8, 24, 16)
    prepared = calibrated(lively(build()), batch=x)
    exact, exact_gradients, _ = step(prepared, x)
    arguments = (prepared, x, dtype) if how == "autocast" else (copy.deepcopy(prepared).to(dtype), x.to(dtype))
    y, gradients, _ = step(*arguments)
    with reference_path():
        plain, plain_gradients, _ = step(*arguments)
    assert y.dtype == plain.dtype and "_Fused" in backward_nodes(y) and "_Product" in backward_nodes(y)
    assert snr(exact, y.float()) > snr(exact, plain.float()) - 1.5
    errors = [
        snr(list(exact_gradients.values()), [g.float() for g in each.values()]) for each in (gradients, plain_gradients)
    ]
    assert errors[0] > errors[1] - 3


@pytest.mark.parametrize("setting", ["meta", "autocast"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "test_vit"])
def test_less_is_saved_than_in_float_off_the_cpu_and_under_autocast(name, setting):
    model = timm.create_model(name) if name == "test_vit" else torchvision.models.get_model(name)
    x = images(2, 160 if name == "test_vit" else 64)
    models, x = (calibrated(model, batch=x), model), x.repeat(32 if setting == "meta" else 2, 1, 1, 1)
    if setting == "meta":
        models, x = [each.to("meta") for each in models], x.to("meta")
    with torch.autocast("cpu", enabled=setting == "autocast"):
        ours, theirs = (saved_bytes(each, x) for each in models)
    assert ours < 0.8 * theirs


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv3d])
def test_other_ranks_are_fused_too(cls):
    norm = nn.BatchNorm1d if cls is nn.Conv1d else nn.BatchNorm3d
    model = lively(nn.Sequential(cls(3, 8, 3), norm(8), nn.ReLU(), cls(8, 8, 3), norm(8), nn.ReLU(), cls(8, 2, 1)))
    x = torch.randn(4, 3, 200) if cls is nn.Conv1d else torch.randn(4, 3, 12, 12, 12)
    prepared = calibrated(model, batch=x)
    y, gradients, _ = step(prepared, x)
    with reference_path():
        expected, expected_gradients, _ = step(prepared, x)
    assert snr(expected, y) > 50 and snr(list(expected_gradients.values()), list(gradients.values())) > 40
    assert saved_bytes(prepared, x) < 0.7 * saved_bytes(model, x)


def test_bn_statistics_hold_for_a_mean_far_from_zero():
    x, norm = 1000 + torch.randn(8, 4, 32, 32), nn.BatchNorm2d(4, momentum=1.0)
    x[0, :, 0, 0] = 0
    y = chains.run_tail(x.contiguous(memory_format=torch.channels_last), (("norm", norm), ("relu", None)))
    torch.testing.assert_close(norm.running_var, x.double().var((0, 2, 3)).float(), rtol=1e-4, atol=0)
    assert snr(F.batch_norm(x.double(), None, None, training=True).relu(), y.double()) > 60
