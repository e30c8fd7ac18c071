"""The ranges that only a calibration table lists."""

import pytest
import torch

import fxquant
from tests.helpers import Residual, calibrated, images, lively


def table_ranges(model):
    return {key: value.clone() for key, value in model.state_dict().items() if "_post_act_range.m" in key}


@pytest.mark.parametrize("has_switch", [True, False])
def test_evaluating_a_loaded_model_leaves_its_ranges(has_switch):
    model = lively(Residual())
    source, loaded = calibrated(model), fxquant.prepare_by_platform(model, "tensorrt").eval()
    state = {key: value for key, value in source.state_dict().items() if has_switch or "range.observer" not in key}
    loaded.load_state_dict(state)
    with torch.no_grad():
        loaded(10 * images())
    assert table_ranges(source)
    torch.testing.assert_close(table_ranges(loaded), table_ranges(source), rtol=0, atol=0)


def test_a_calibration_goes_on_after_loading():
    model, x = lively(Residual()), images()
    source, loaded = fxquant.prepare_by_platform(model, "tensorrt").eval(), calibrated(model)
    fxquant.enable_calibration(source)
    source(x)
    loaded.load_state_dict(source.state_dict())
    source(10 * x), loaded(10 * x)
    torch.testing.assert_close(table_ranges(loaded), table_ranges(source))
