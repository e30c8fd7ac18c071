"""Each method against its paper's formula, forward and backward."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fxquant
from fxquant import fake_quantize as methods
from fxquant.errors import ConfigError
from fxquant.observer import MinMaxObserver
from fxquant.scheme import QuantizeScheme
from tests.helpers import Residual, assert_deploys, calibrated, images, lively, train


def make(cls, low, high, options=None, **scheme):
    quantizer = cls(MinMaxObserver(QuantizeScheme(**{"bit": 4} | scheme | cls.scheme_needs)), **options or {})
    quantizer(torch.tensor([low, high], dtype=torch.float32))
    quantizer.disable_observer()
    return quantizer


def run(quantizer, seed):
    torch.manual_seed(seed)
    x, upstream = (2 * torch.randn(500)).requires_grad_(), torch.randn(500)
    y = quantizer(x)
    y.backward(upstream)
    return x.detach(), y.detach(), x.grad, upstream


def close(actual, expected):
    torch.testing.assert_close(actual.reshape(-1), expected.reshape(-1), rtol=1e-3, atol=1e-4)


@given(st.integers(0, 99), st.floats(0.05, 0.45))
def test_dsq(seed, alpha):
    quantizer = make(methods.DSQFakeQuantize, -1.75, 1.75, {"alpha": alpha})
    x, y, dx, upstream = run(quantizer, seed)
    close(y, (x / 0.25).round().clamp(-8, 7) * 0.25)
    inside, k, offset = (x > -2) & (x < 1.75), math.log(2 / alpha - 1), (x / 0.25) % 1 - 0.5
    close(dx, upstream * inside * k / (2 * (1 - alpha)) / torch.cosh(k * offset) ** 2)
    slope = (
        torch.tanh(k * offset) / (1 - alpha) - 2 * offset / (alpha * (2 - alpha)) / torch.cosh(k * offset) ** 2
    ) / (1 - alpha)
    close(quantizer.alpha.grad, (upstream * inside * slope * 0.25 / 2).sum() / math.sqrt(500 * 7))


@given(st.integers(0, 99))
def test_pact(seed):
    quantizer = make(methods.PACTFakeQuantize, 0, 9, {"alpha": 3.0}, unsigned=True)
    x, y, dx, upstream = run(quantizer, seed)
    close(y, (x.clamp(0, 3) * 15 / 3).round() * 3 / 15)
    close(dx, upstream * ((x > 0) & (x < 3)))
    close(quantizer.alpha.grad, upstream[x > 3].sum())
    both = make(methods.PACTFakeQuantize, -1, 2, symmetry=False)
    x, y, dx, upstream = run(both, seed)
    close(torch.cat([both.n_alpha.grad, both.alpha.grad]), torch.stack([upstream[x < -1].sum(), upstream[x > 2].sum()]))


@given(st.integers(0, 99))
def test_dorefa(seed):
    x, y, dx, upstream = run(make(methods.DoReFaFakeQuantize, -1, 1, symmetric_range=True), seed)
    w = x.clone().requires_grad_()
    normalized = w.tanh() / w.tanh().abs().max()
    close(y / x.abs().max(), (normalized * 7).round() / 7)
    close(dx / x.abs().max(), torch.autograd.grad(normalized, w, upstream)[0])


@given(st.integers(0, 99))
def test_tqt(seed):
    quantizer = make(methods.TqtFakeQuantize, -1.5, 1.5)
    x, y, dx, upstream = run(quantizer, seed)
    step = 2 ** math.ceil(quantizer.log2_t.item()) / 8
    codes = (x / step).round()
    inside = (codes >= -8) & (codes <= 7)
    assert step == 0.25
    close(y, codes.clamp(-8, 7) * step)
    close(dx, upstream * inside)
    close(quantizer.log2_t.grad, step * math.log(2) * (upstream * (codes.clamp(-8, 7) - inside * x / step)).sum())


@given(st.integers(0, 99))
def test_lsq_plus(seed):
    quantizer = make(methods.LSQPlusFakeQuantize, -1, 2, {"use_grad_scaling": False})
    x, y, dx, upstream = run(quantizer, seed)
    steps = (x + 1) / 0.2
    codes, inside = steps.round().clamp(0, 15), (steps.round() >= 0) & (steps.round() <= 15)
    close(y, codes * 0.2 - 1)
    close(dx, upstream * inside)
    close(quantizer.beta.grad, upstream[~inside].sum())
    close(quantizer.scale.grad, (upstream * (codes - inside * steps)).sum())


@given(st.integers(0, 99))
def test_nnie(seed):
    x, y, dx, upstream = run(make(methods.NNIEFakeQuantize, -4, 4), seed)
    lowest, exponent = 32 - 127, 16 * x.double().abs().log2()
    magnitude = 2 ** (exponent.round().clamp(lowest + (x < 0).double(), torch.tensor(32.0).double()) / 16)
    close(y, torch.where(exponent > lowest - 16 + (x < 0).double(), magnitude * x.sign(), 0).float())
    close(dx, upstream)


def test_qdrop_mixes_in_training_only():
    quantizer, x = make(methods.QDropFakeQuantize, -1, 1, {"prob": 0.3}), torch.randn(9999)
    assert (quantizer(x) != x).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert len(quantizer.eval()(x).unique()) <= 16


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (methods.DSQFakeQuantize, "scale"),
        (methods.PACTFakeQuantize, "alpha"),
        (methods.TqtFakeQuantize, "log2_t"),
        (methods.LSQPlusFakeQuantize, "beta"),
    ],
)
def test_a_range_that_is_too_narrow_learns_to_fit(cls, name):
    quantizer, x = make(cls, -0.2, 0.4), torch.randn(2000) - 0.5
    start, before = getattr(quantizer, name).item(), (quantizer(x) - x).square().mean()
    optimizer = torch.optim.Adam(quantizer.parameters(), 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        (quantizer(x) - x).square().mean().backward()
        optimizer.step()
    assert (quantizer(x) - x).square().mean() < before / 8 and abs(getattr(quantizer, name).item() - start) > 0.1


@pytest.mark.parametrize("method", ["DSQ", "PACT", "DoReFa", "Tqt", "LSQPlus", "NNIE"])
def test_each_trains_exports_and_reloads(method, tmp_path):
    qconfig = {f"{role}_fakequantize": f"{method}FakeQuantize" for role in ("w" if method == "DoReFa" else "wa")}
    model, x = lively(Residual()), images()
    prepared = calibrated(model, "qdq", {"extra_qconfig_dict": qconfig | {"a_qscheme": {"bit": 4}}})
    train(prepared, x)
    assert all(each.grad is not None for each in prepared.parameters())
    assert_deploys(prepared, tmp_path, x)
    fxquant.save(prepared, tmp_path / "saved")
    assert torch.equal(fxquant.load(model, tmp_path / "saved")(x), prepared(x))


def test_dorefa_is_off_when_switched_off_and_refuses_activations():
    quantizer, x = make(methods.DoReFaFakeQuantize, -1, 1), torch.randn(9)
    quantizer.disable_fake_quant()
    assert torch.equal(quantizer(x), x)
    with pytest.raises(ConfigError, match="is for weights"):
        calibrated(Residual(), config={"extra_qconfig_dict": {"a_fakequantize": "DoReFaFakeQuantize"}})
