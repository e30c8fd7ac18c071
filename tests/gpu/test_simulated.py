"""Device mix-ups, waits for the device and the caller's settings, on a simulated CUDA device."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import fxquant
from fxquant.custom_quantizer.factory import FakeQuantizeDict, ObserverDict
from fxquant.observer import MinMaxObserver
from fxquant.scheme import QuantizeScheme
from fxquant.utils import lowering
from fxquant.utils.cuda import without_tf32
from tests.gpu.simulated import CUDA
from tests.helpers import Residual, UNet, calibrated, cbr, export, images, lively, run, snr
from tests.ptq.models import Mobile, Transformer, smooth


def pooled():
    """On CUDA, the gradients of its padding and of its pooling have no deterministic form."""
    first, second = cbr(3, 4), nn.Conv2d(4, 4, 2, padding=1, padding_mode="reflect")
    return lively(nn.Sequential(first, nn.AdaptiveAvgPool2d(2), second, nn.Flatten()))


def test_the_device_refuses_what_cuda_does(simulated, deterministic):
    x = torch.arange(4.0, device=CUDA)
    assert (x * torch.tensor(2.0)).tolist() == [0, 2, 4, 6] and len(simulated.waits) == 1
    for wrong, words in (
        (lambda: x + torch.ones(1), "same device"),
        (lambda: torch.zeros(()).add_(x[0]), "same device"),
        (lambda: torch.ones(4)[x.long()], "same device"),
        (lambda: torch.rand(2, device=CUDA, generator=torch.Generator()), "generator"),
        (lambda: x.histc(2, 0, 4), "deterministic"),
        (lambda: x.median(0), "deterministic"),
        (x.numpy, "cuda"),
    ):
        with pytest.raises((RuntimeError, TypeError), match=words):
            wrong()


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (Residual, "tensorrt"),
        (Residual, "vitis"),
        (Mobile, "onnxruntime"),
        (UNet, "snpe"),
        (Transformer, "tensorrt"),
        (Transformer, "academic"),
    ],
)
def test_training_and_evaluation_never_wait(build, backend, simulated, monkeypatch):
    model, x = lively(build()), images(8)
    expected = calibrated(model, backend, batch=x)(x)
    noise = snr(model(x), expected)
    prepared, x = calibrated(model.to(CUDA), backend, batch=x), x.to(CUDA)
    assert {each.device for each in (*prepared.parameters(), *prepared.buffers())} == {CUDA}
    assert snr(expected, prepared(x)) > noise + 6
    for accelerated, dtype in ((True, None), (True, torch.float16), (False, torch.bfloat16)):
        monkeypatch.setattr(lowering, "acceleration", accelerated)
        for _ in range(2):  # The first may put constants on the device.
            simulated.waits.clear()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = prepared.train()(x).float().square().mean()
                with torch.no_grad():
                    y = prepared.eval()(x)
            loss.backward()
        assert simulated.waits == [], (accelerated, dtype)
        assert y.dtype == (dtype or torch.float32) and y.isfinite().all()
    assert all(each.grad.isfinite().all() for each in prepared.parameters() if each.grad is not None)


@pytest.mark.parametrize("build", [Residual, Transformer])
def test_calibration_waits_once_for_each_batch(build, simulated):
    prepared, x, counts = calibrated(build().to(CUDA), "onnxruntime"), images().to(CUDA), []
    for batches in (1, 3):
        simulated.waits.clear()
        fxquant.calibrate(prepared, [x] * batches, progress=False)
        counts.append(len(simulated.waits))
    assert counts[1] - counts[0] == 2, simulated.waits


@pytest.mark.parametrize("name", sorted(ObserverDict))
def test_observers_are_deterministic_and_never_wait(name, simulated, request, monkeypatch):
    batches, here = [torch.randn(3, 4000).relu() * size - 0.1 for size in (1, 5)], ObserverDict[name]()
    there, moved = copy.deepcopy(here).to(CUDA), [each.to(CUDA) for each in batches]
    for x in batches:
        here(x)
    request.getfixturevalue("deterministic")
    for accelerated in (True, False):
        monkeypatch.setattr(lowering, "acceleration", accelerated)
        simulated.waits.clear()
        there.reset()
        for x in moved:
            there(x)
        found = there.calculate_qparams()
        assert simulated.waits == []
        torch.testing.assert_close([each.cpu() for each in found], here.calculate_qparams())
    parts = [copy.deepcopy(here.state_dict())] * 2  # Ranks send each other their statistics on the CPU.
    here.merge(parts)
    there.merge(parts)
    torch.testing.assert_close([each.cpu() for each in there.bounds()], here.bounds())


@pytest.mark.parametrize("name", sorted(FakeQuantizeDict))
def test_quantizers_never_wait(name, simulated):
    cls, x = FakeQuantizeDict[name], torch.randn(4, 64, device=CUDA, requires_grad=True)
    quantizer = cls(MinMaxObserver(QuantizeScheme(**{"bit": 8} | cls.scheme_needs))).to(CUDA)
    quantizer(x)
    simulated.waits.clear()
    for switch in (quantizer.enable_observer, quantizer.disable_observer):
        switch()
        quantizer(x).sum().backward()
    assert simulated.waits == [] and x.grad.any()


def test_quantize_keeps_the_callers_settings(simulated, deterministic):
    model, data, x = pooled(), smooth(10).split(5), smooth(16)
    expected = fxquant.quantize(model, data, "snpe", progress=False)
    model.to(CUDA)
    simulated.streams.clear()
    torch.cuda.set_stream("the caller's")
    with CUDA, torch.autocast("cuda"):
        quantized = fxquant.quantize(model, data, "snpe", progress=False)
        assert torch.is_autocast_enabled("cuda") and torch.backends.cudnn.allow_tf32
    assert simulated.streams == {"the caller's"} and len(simulated.threads) > 1
    assert fxquant.get_accuracy(quantized) == fxquant.get_accuracy(expected)
    assert snr(expected(x), quantized(x.to(CUDA))) > 50


@pytest.mark.parametrize("default", [contextlib.nullcontext(), CUDA], ids=["cpu", "cuda"])
def test_reconstruction_and_analyses_are_deterministic(default, simulated, deterministic):
    model, data = pooled(), smooth(10).split(5)
    prepared, methods = calibrated(model, batch=data[0]), ("output", "hessian")
    expected = [fxquant.sensitivity(prepared, data, method=each, progress=False) for each in methods]
    config = {"max_count": 2, "prob": 0.5}
    y, prepared = fxquant.ptq_reconstruction(prepared, data, config, progress=False)(data[0]), prepared.to(CUDA)
    with default:
        for method, costs in zip(methods, expected, strict=True):
            for name, cost in fxquant.sensitivity(prepared, data, method=method, progress=False).items():
                assert cost.errors == pytest.approx(costs[name].errors, rel=1e-2)
        assert len(fxquant.layer_errors(prepared, data, progress=False).worst(2)) == 2
        fitted = fxquant.ptq_reconstruction(prepared, data, config, progress=False)
    assert snr(y, fitted(data[0].to(CUDA))) > snr(model(data[0]), y) + 6


def test_export_with_cuda_as_the_default_device(simulated, tmp_path):
    with CUDA:
        prepared, x = calibrated(lively(cbr(3, 4))), images()
        path = export(prepared, tmp_path, x).onnx
    assert snr(prepared(x), run(path, x)) > 50


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_tf32_is_off_for_a_while(switch, simulated):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = matmul.fp32_precision, cudnn.conv.fp32_precision
    with without_tf32():  # This one undoes what the test sets.
        if switch == "older":
            matmul.allow_tf32 = cudnn.allow_tf32 = True
        else:
            matmul.fp32_precision = cudnn.conv.fp32_precision = "tf32"
        with without_tf32():
            assert not matmul.allow_tf32 and not cudnn.allow_tf32
        assert matmul.fp32_precision == cudnn.conv.fp32_precision == "tf32"
    assert (matmul.fp32_precision, cudnn.conv.fp32_precision) == before and cudnn.allow_tf32 and not matmul.allow_tf32
