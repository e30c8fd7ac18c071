"""Scales train at the rate of the weights."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.nn.ranges import quantizers
from tests.helpers import calibrated, snr

LEARNED = {"extra_qconfig_dict": {"w_fakequantize": "LearnableFakeQuantize"}}
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.05),
    "fused AdamW": partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.05, fused=True),
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4),
}


@pytest.fixture
def x():
    return torch.randn(64, 128)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


@pytest.fixture
def prepared(model, x):
    return calibrated(model, "qdq", LEARNED, x)


def scales(model):
    return torch.cat([each.scale.detach() for each in quantizers(model).values() if each.scale.requires_grad])


def backward(model, x):
    model.zero_grad()
    F.cross_entropy(model(x), torch.arange(len(x)) % 10).backward()


def largest_change(model, optimizer, x):
    before = scales(model)
    backward(model, x)
    optimizer.step()
    return (scales(model) / before - 1).abs().max().item()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_float_models_optimizer_keeps_the_grids_fine(name, prepared, x):
    optimizer = OPTIMIZERS[name](prepared.parameters())
    for _ in range(3):
        assert 1e-3 < largest_change(prepared, optimizer, x) < 0.0201
    rounded = prepared(x)
    fxquant.disable_all(prepared)
    assert snr(prepared(x), rounded) > 27


def test_a_scale_that_is_far_off_still_gets_there(model, prepared, x):
    hidden = next(each for each in quantizers(prepared).values() if each.scale.requires_grad and not each.for_weight)
    prepared.requires_grad_(False)
    hidden.scale.div_(4).requires_grad_()
    optimizer, target = OPTIMIZERS["AdamW"](prepared.parameters()), model(x).detach()
    assert snr(target, prepared(x)) < 15
    for _ in range(150):
        optimizer.zero_grad()
        F.mse_loss(prepared(x), target).backward()
        optimizer.step()
    assert snr(target, prepared(x)) > 30


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_bound_holds_for_a_copy_and_follows_the_rate(duplicate, prepared, x):
    prepared = duplicate(prepared)
    optimizer = torch.optim.Adam(fxquant.parameter_groups(prepared, 0.0), 1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    for share in (1e-2, 1e-3):
        assert largest_change(prepared, optimizer, x) == pytest.approx(share, rel=1e-3)
        schedule.step()


def test_a_rate_that_is_a_tensor_and_scales_that_are_negative_or_added_later(prepared, x):
    weights, learned = fxquant.parameter_groups(prepared, 0.0)
    optimizer = torch.optim.Adam([weights], torch.tensor(1e-3), foreach=False)
    assert largest_change(prepared, optimizer, x) == 0
    learned["params"][0].detach().neg_()
    optimizer.add_param_group(learned)
    assert largest_change(prepared, optimizer, x) == pytest.approx(1e-2, rel=1e-3)


@pytest.mark.parametrize("way", ["plain", "closure", "scaler"])
@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.AdamW])
def test_weight_decay_shrinks_weights_and_no_scales(cls, way, prepared, x):
    before, weight = scales(prepared), prepared[0].weight.detach().clone()
    optimizer = cls(prepared.parameters(), 0.01, weight_decay=0.5, fused=way == "scaler")
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")

    def closure():
        scaler.scale(0 * prepared(x).sum()).backward()

    if way == "closure":
        optimizer.step(closure=closure)
    else:
        closure()
        scaler.step(optimizer)
    torch.testing.assert_close(scales(prepared), before, rtol=1e-6, atol=0)
    torch.testing.assert_close(prepared[0].weight, 0.995 * weight)


def test_frozen_ranges_stay_as_they_are(prepared, x):
    optimizer = OPTIMIZERS["AdamW"](prepared.parameters())
    fxquant.freeze_at(prepared, optimizer, ranges=0)
    assert largest_change(prepared, optimizer, x) == 0


def test_a_rate_of_their_own_is_obeyed(prepared, x):
    optimizer, before = torch.optim.Adam(fxquant.parameter_groups(prepared, 0.0, scale_lr=1e-4), 1e-3), scales(prepared)
    assert largest_change(prepared, optimizer, x) > 0.1
    assert (scales(prepared) - before).abs().max() == pytest.approx(1e-4, rel=1e-3)


def test_a_range_that_is_observed_within_a_closure_stands(model, x):
    prepared = fxquant.prepare_by_platform(model, "qdq", LEARNED)
    torch.optim.SGD(prepared.parameters(), 1e-3).step(lambda: backward(prepared, x))
    assert scales(prepared).max() < 0.1


def test_a_resumed_run_takes_the_same_steps(model, prepared, x):
    optimizer = OPTIMIZERS["AdamW"](prepared.parameters())
    largest_change(prepared, optimizer, x)
    resumed = fxquant.prepare_by_platform(model, "qdq", LEARNED)
    resumed.load_state_dict(prepared.state_dict())
    second = OPTIMIZERS["AdamW"](resumed.parameters())
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    largest_change(prepared, optimizer, x), largest_change(resumed, second, x)
    assert torch.equal(scales(prepared), scales(resumed))


def test_a_step_that_a_gradient_scaler_skips_moves_nothing(prepared, x):
    optimizer, scaler = OPTIMIZERS["fused AdamW"](prepared.parameters()), torch.amp.GradScaler("cpu")
    before = scales(prepared)
    scaler.scale(prepared(x).sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert torch.equal(scales(prepared), before)


def test_nothing_is_kept_alive(model, x):
    prepared = calibrated(model, "qdq", LEARNED, x)
    largest_change(prepared, OPTIMIZERS["SGD"](prepared.parameters()), x)
    reference = weakref.ref(prepared[0].weight_fake_quant)
    del prepared
    gc.collect()
    assert reference() is None
