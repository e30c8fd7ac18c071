"""Each observer, quantizer and compiled kernel gives on the device what it gives on the CPU."""

import copy

import pytest
import torch

import fxquant
from fxquant.accel.compiler import Kernel
from fxquant.custom_quantizer.factory import FakeQuantizeDict, ObserverDict
from fxquant.fake_quantize import LearnableFakeQuantize
from fxquant.observer import MinMaxObserver
from fxquant.scheme import QuantizeScheme
from tests.helpers import Residual, activation_quantizers, calibrated, images, lively

KERNEL_MODES = ["eager", pytest.param("compiled", marks=pytest.mark.real_device)]


@pytest.mark.parametrize("strict", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("name", sorted(ObserverDict))
def test_observers_on_the_same_values(name, strict, device, request):
    here = ObserverDict[name]()
    there, batches = copy.deepcopy(here).to(device), [torch.randn(8, 150_000).relu() * size - 0.1 for size in (1, 5)]
    batches.insert(1, torch.tensor([1.0, torch.nan, torch.inf]))
    for x in batches:
        here(x)
    if strict:
        request.getfixturevalue("deterministic")
    for x in batches:
        there(x.to(device))
    assert there.rejected.item() == 1
    # A value on the edge of a bin may fall to either side, which moves a quantile by one bin in thousands.
    torch.testing.assert_close([each.cpu() for each in there.bounds()], here.bounds(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("observer", sorted(ObserverDict))
def test_observers_in_a_model(observer, device, exact_products, deterministic):
    model, x, config = lively(Residual()), images(16), {"extra_qconfig_dict": {"a_observer": observer}}
    expected = activation_quantizers(calibrated(model, "academic", config, x))
    for name, each in activation_quantizers(calibrated(model.to(device), "academic", config, x)).items():
        torch.testing.assert_close(each.scale, expected[name].scale.to(device), rtol=2e-2, atol=0)


def values_and_gradients(quantizer, x, upstream):
    torch.manual_seed(0)
    y = quantizer(x := x.clone().requires_grad_())
    y.backward(upstream)
    return y.detach().cpu(), x.grad.cpu(), [each.grad.cpu() for each in quantizer.parameters() if each.grad is not None]


def assert_as_on_the_cpu(quantizer, x, device, mode):
    quantizer(0.7 * x)
    quantizer.disable_observer()
    upstream, moved = torch.randn_like(x), copy.deepcopy(quantizer).to(device)
    fxquant.set_kernel_mode("eager")
    expected = values_and_gradients(quantizer, x, upstream)
    fxquant.set_kernel_mode(mode)
    for _ in range(2):  # The second call of a compiled kernel skips torch's guards.
        moved.zero_grad()
        actual = values_and_gradients(moved, x.to(device), upstream.to(device))
        for ours, theirs in zip(actual[:2], expected[:2], strict=True):
            assert (~torch.isclose(ours, theirs, rtol=1e-4, atol=1e-5)).float().mean() < 1e-4
        torch.testing.assert_close(actual[2], expected[2], rtol=1e-2, atol=1e-3)
    assert Kernel.compiler_works


@pytest.mark.parametrize("mode", KERNEL_MODES)
@pytest.mark.parametrize("name", sorted(FakeQuantizeDict))
def test_methods(name, mode, device):
    cls = FakeQuantizeDict[name]
    quantizer = cls(MinMaxObserver(QuantizeScheme(**{"bit": 8} | cls.scheme_needs))).train("QDrop" not in name)
    assert_as_on_the_cpu(quantizer, torch.randn(8, 16, 32, 32), device, mode)


@pytest.mark.real_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("axis", [None, 0])
def test_compiled_kernels_in_each_type_and_layout(axis, dtype, layout, device):
    observer = MinMaxObserver(QuantizeScheme(axis is not None, axis is not None), axis, 1 if axis is None else 64)
    x = torch.randn(64, 128, 3, 3).to(dtype, memory_format=layout)
    assert_as_on_the_cpu(LearnableFakeQuantize(observer), x, device, "compiled")
