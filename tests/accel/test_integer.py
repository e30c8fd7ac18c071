"""The INT8 kernels against the float path."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fxquant.accel import int8
from fxquant.accel.paths import integer_product
from tests.helpers import calibrated, lively, snr

pytestmark = pytest.mark.skipif(not int8.largest_product(), reason="needs oneDNN's INT8 kernels")


def both_ways(prepared, x):
    """For the default path and for the float one: the result, the gradients, and whether an INT8 kernel ran."""
    outcomes = []
    for plain in (False, True):
        model, given = copy.deepcopy(prepared), x.clone().requires_grad_()
        with (
            pytest.MonkeyPatch.context() as patch,
            mock.patch.object(int8, "_convolve", wraps=int8._convolve) as spy,
        ):
            patch.setattr(integer_product, "MIN_PRODUCTS", 0)
            if plain:
                patch.setattr(int8, "largest_product", lambda: 0)
            torch.manual_seed(0)
            y = model(given)
        y.backward(torch.randn(y.shape))
        outcomes.append((y, [given.grad, *(each.grad for each in model.parameters())], spy.called))
    return outcomes


@given(
    st.sampled_from([("qdq", 8, True), ("qdq", 7, False), ("onnxruntime", 7, False), ("academic", 6, False)]),
    st.sampled_from([{"padding": 1}, {"stride": 2, "padding": (0, 2)}, {"dilation": 2, "bias": False}, None]),
    st.booleans(),
    st.integers(0, 99),
)
def test_values_and_gradients_match(case, options, training, seed):
    torch.manual_seed(seed)
    backend, bit, rectified = case
    layers = [nn.Linear(24, 128)] if options is None else [nn.Conv2d(24, 64, 3, **options), nn.BatchNorm2d(64)]
    model = lively(nn.Sequential(nn.ReLU() if rectified else nn.Tanh(), *layers))
    x = torch.randn(2, 24, 24, 24)
    config = {"layers": {"1": {"w_qscheme": {"bit": bit}}}}
    fast, plain = both_ways(calibrated(model, backend, config, x).train(training), x)
    assert fast[2] and not plain[2] and fast[0].stride() == plain[0].stride()
    assert snr(plain[0], fast[0]) > (60 if backend == "onnxruntime" else 110)  # That one rounds the result again.
    assert snr(plain[1], fast[1]) > 60


@pytest.mark.parametrize("first", [nn.ReLU(), nn.Identity()])
def test_the_largest_codes_do_not_saturate(first):
    model, x = nn.Sequential(first, nn.Conv2d(32, 32, 3, bias=False)), torch.ones(1, 32, 20, 20)
    nn.init.ones_(model[1].weight)
    for backend in ("tensorrt", "onnxruntime"):
        torch.testing.assert_close(calibrated(model, backend, batch=x)(x), model(x), rtol=1e-4, atol=0)


def test_what_leaves_the_grid_stays_in_float():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, padding=1)

        def forward(self, x):
            x = x.relu()
            return self.first(x), self.second(nn.functional.dropout(x, 0.3, self.training))

    x = torch.randn(1, 32, 20, 20)
    prepared = calibrated(Dropping(), batch=x).train()
    torch.manual_seed(1)
    ours = prepared(x)[1]
    torch.manual_seed(1)
    assert (
        snr(
            prepared.second.compute(
                nn.functional.dropout(x.relu(), 0.3), prepared.second.weight, prepared.second.bias, None
            ),
            ours,
        )
        > 30
    )


@pytest.mark.parametrize("backend", ["qdq", "academic"])
def test_nan_reaches_the_result(backend):
    x = torch.randn(1, 32, 20, 20)
    prepared = calibrated(nn.Sequential(nn.ReLU(), nn.Conv2d(32, 32, 3)), backend, batch=x)
    assert prepared(x.index_fill(3, torch.tensor(0), torch.nan)).isnan().any()
    prepared.get_submodule("1").weight.data[0, 0, 0, 0] = torch.nan
    assert prepared(x).isnan().any()
