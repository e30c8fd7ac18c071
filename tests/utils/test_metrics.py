import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxquant.utils.metrics import Agreement, OutputErrors, error_weights


def measured(exact, approximate):
    errors = OutputErrors()
    errors.add(exact, approximate)
    return errors


def detections():
    """Four rows of pixels, then scores of which some are far rarer than others."""
    scores = torch.rand(2, 20, 50) ** 8 * torch.tensor([1.0] + [1e-3] * 19)[:, None]
    return torch.cat([320 * torch.rand(2, 4, 50), scores], 1)


@pytest.mark.parametrize("axis", [1, 2])
def test_boxes_do_not_hide_scores(axis):
    exact = detections()
    broken = torch.cat([exact[:, :4], 0 * exact[:, 4:]], 1)
    assert measured(exact.movedim(1, axis), broken.movedim(1, axis)).by_group == {
        "output": [math.inf, pytest.approx(0, abs=1e-6)]
    }


@given(st.integers(0, 99), st.integers(1, 9), st.booleans())
def test_a_classifier_is_one_group(seed, examples, softmax):
    torch.manual_seed(seed)
    exact = 10 * torch.randn(examples, 100)
    exact = exact.softmax(1) if softmax else exact
    approximate, plain = exact + 0.01 * torch.randn_like(exact), Agreement()
    plain.add(exact, approximate)
    assert measured(exact, approximate).by_group == {"output": [pytest.approx(plain.snr, abs=1e-3)]}


@pytest.mark.parametrize("value", [0, 1e-5, 1e3, -1e4, -1e9, -math.inf])
def test_constant_channels_and_masks_neither_hide_nor_make_error(value):
    exact = torch.randn(64, 16)
    exact[:, 3] = value
    if value < 0:
        exact[torch.rand(64, 16) < 0.3] = value
    assert measured(exact, exact + 0.1 * torch.randn(64, 16)).snr == pytest.approx(20, abs=1)


def test_outputs_are_judged_alone_and_those_left_out_are_named():
    x = torch.randn(8, 4)
    exact = {"large": 1e3 * x, "small": x, "kept": x[:3], "index": x.argmax(1)}
    errors = measured(exact, exact | {"small": 1.1 * x, "kept": x[:2]})
    assert errors.by_output == {"large": math.inf, "small": pytest.approx(20)} and errors.snr == pytest.approx(20)
    assert errors.uncompared.keys() == {"kept", "index"} and "kept not compared, as its shape differs" in str(errors)
    assert measured(x, x * torch.nan).snr == -math.inf and measured(x.sum(), 1.1 * x.sum()).snr == pytest.approx(20)


def test_the_weights_of_the_projection_give_the_same_measure():
    exact = detections()
    error = 0.01 * torch.randn_like(exact)
    groups = measured(exact, exact + error).by_group["output"]
    mean = sum(10 ** (-level / 10) for level in groups) / len(groups)
    assert (error_weights(exact) * error).square().sum().item() == pytest.approx(mean, rel=1e-3)
