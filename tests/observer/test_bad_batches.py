"""A batch that holds NaN or infinity leaves no trace, and a replica's batch does."""

import copy

import pytest
import torch
from torch import nn

import fxquant
from fxquant.custom_quantizer.factory import FakeQuantizeDict, ObserverDict
from fxquant.nn.ranges import quantizers
from fxquant.observer import RangeObserver
from tests.graph import models
from tests.helpers import Residual, calibrated, images, lively, snr


def spoiled(x, value):
    x = x.clone()
    x.view(-1)[0] = value
    return x


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*ObserverDict, "training", "calibrating"])
def test_observers_skip_a_bad_batch(name):
    clean = ObserverDict[name]() if name in ObserverDict else RangeObserver().train(name == "training")
    other = copy.deepcopy(clean)
    for x in (torch.randn(100), 3 * torch.randn(100)):
        for value in (torch.nan, torch.inf, -torch.inf):
            other(spoiled(9 * x, value))
        other(clean(x))
    assert_same_state(clean, other)


@pytest.mark.parametrize("name", [name for name, cls in FakeQuantizeDict.items() if cls.needs_calibration])
def test_an_infinity_that_is_clamped_gives_finite_gradients(name):
    """The loss is finite then, so a loop that skips bad losses would take the step."""
    config = {"extra_qconfig_dict": {"a_fakequantize": name}}
    prepared = calibrated(nn.Sequential(nn.Linear(16, 4)), "academic", config, torch.randn(8, 16))
    prepared.train()(spoiled(torch.randn(8, 16), torch.inf)).sum().backward()
    assert all(each.grad.isfinite().all() for each in prepared.parameters())


@pytest.mark.parametrize("backend", ["tensorrt", "snpe"])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_training_with_observers_on_survives_an_overflow(backend, bad_step):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    prepared, x = fxquant.prepare_by_platform(model, backend).train(), images()
    optimizer, scaler = torch.optim.SGD(prepared.parameters(), 1e-5), torch.amp.GradScaler("cpu")
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(prepared(spoiled(x, torch.nan) if step == bad_step else x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    fxquant.enable_quantization(prepared)
    assert snr(model(x), prepared(x)) > 25


def test_calibration_by_hand_says_what_it_left_out(caplog):
    model, x = lively(Residual()), images()
    clean, other = (fxquant.prepare_by_platform(model, "tensorrt").eval() for _ in range(2))
    for prepared, batches in ((clean, [x]), (other, [x * torch.nan, x])):
        fxquant.enable_calibration(prepared)
        for each in batches:
            prepared(each)
        fxquant.enable_quantization(prepared)
    assert_same_state(clean, other)
    assert "left out 1 batches" in caplog.text


def replica(model, first):
    """Return what DataParallel runs. Only on its first device are the tensors those of the model."""
    twins = {each: each._replicate_for_data_parallel() for each in model.modules()}
    for each, twin in twins.items():
        twin._modules = {name: twins.get(child) for name, child in each._modules.items()}
        twin._buffers = {name: b if first or b is None else b.clone() for name, b in each._buffers.items()}
        twin._former_parameters = {
            name: p if p is None else p.unsqueeze(0).unbind()[0] if first else p.clone()
            for name, p in each._parameters.items()
        }
        vars(twin).update(twin._former_parameters)
    return twins[model]


@pytest.mark.parametrize("build", [Residual, models.ShapeBranch])
@pytest.mark.parametrize("backend", ["tensorrt", "vitis"])
def test_replicas_observe_for_the_model(build, backend):
    model, batches = lively(build()), [images(), 3 * images()]
    plain, parallel = (fxquant.prepare_by_platform(model, backend).eval() for _ in range(2))
    for each in (plain, parallel):
        fxquant.enable_calibration(each)
    with torch.no_grad():
        for twin, x in zip([replica(parallel, True), replica(parallel, False)], batches, strict=True):
            twin(x), plain(x)
    assert all(each.calibrated for each in quantizers(parallel).values())
    assert_same_state(plain, parallel)
    fxquant.enable_all(parallel.train())
    twins = [replica(parallel, True), replica(parallel, False)]
    sum(twin(x).sum() for twin, x in zip(twins, batches, strict=True)).backward()
