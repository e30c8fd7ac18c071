import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant
from fxquant.errors import CalibrationError, ConfigError
from tests.graph import models
from tests.helpers import Residual, activation_quantizers, calibrated, images, lively, snr, train

X, LABELS = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0)), torch.arange(4)
FORMS = {
    "tensors": lambda: X.split(2),
    "one tensor": lambda: X,
    "generator": lambda: (x for x in X.split(1)),
    "arrays": lambda: [X.numpy()],
    "tuples": lambda: [(X,)],
    "pairs": lambda: [(X, LABELS)],
    "loader": lambda: DataLoader(TensorDataset(X, LABELS), 3),
    "dicts": lambda: [{"x": X, "label": LABELS}],
    "dict and label": lambda: [({"x": X}, LABELS)],
}


def scales(model):
    return torch.cat([each.scale.detach() for each in activation_quantizers(model).values()])


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
@pytest.mark.parametrize("build", [Residual, models.OptionalArgument])
def test_every_form_of_data_gives_the_same_ranges(build, form):
    model = lively(build())
    expected = fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), [{"a": X}], lambda m, b: m(b["a"]))
    torch.testing.assert_close(
        scales(fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), form())), scales(expected)
    )


def test_a_tuple_fills_optional_inputs_and_drops_the_rest():
    mask = torch.full((4, 1, 16, 16), 5.0)
    for build, extra in ((Residual, ()), (models.OptionalArgument, (mask,))):
        model = lively(build())
        expected = fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), [(X, *extra)], lambda m, b: m(*b))
        assert torch.equal(scales(calibrated(model, batch=(X, mask, torch.arange(4)))), scales(expected))


def test_it_shows_progress_and_keeps_modes_and_statistics(capsys):
    prepared = fxquant.prepare_by_platform(Residual().train(), "tensorrt")
    prepared.dropout.eval()
    fxquant.calibrate(prepared, X.split(2))
    assert "Calibrating: 2/2" in capsys.readouterr().err
    assert prepared.training and not prepared.dropout.training and prepared.conv.bn.num_batches_tracked == 0
    assert all(each.quantizing and not each.observing for each in activation_quantizers(prepared).values())


def test_no_batch_is_kept():
    alive = []

    def stream():
        for _ in range(6):
            assert sum(each() is not None for each in alive) <= 1
            alive.append(weakref.ref(batch := images()))
            yield batch

    fxquant.calibrate(fxquant.prepare_by_platform(models.ShapeBranch(), "tensorrt"), stream())
    assert len(alive) == 6


@pytest.mark.parametrize("build", [Residual, models.Wrapped])
def test_training_after_calibrating_in_inference_mode(build):
    with torch.inference_mode():
        prepared = calibrated(build())
    before = scales(prepared)
    assert not torch.equal(scales(train(prepared, X)), before)


def test_an_auxiliary_head_sets_its_range_on_first_use():
    model = lively(models.AuxiliaryHead())
    prepared = calibrated(model)
    names = list(prepared.state_dict())
    assert snr(model.train()(X)[1], prepared.train()(X)[1]) > 20
    assert list(prepared.state_dict()) == names, "an optimizer or an EMA copy made after calibration must miss nothing"


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty"),
        ([X[:0]], "empty"),
        ([X, X * torch.nan], "'x' holds NaN or infinity in batch 1"),
        ([X.clamp(max=1).atanh()], "'x' holds"),
        (3, "iterable"),
    ],
)
def test_bad_data_is_named_and_the_old_ranges_stay(batches, message):
    prepared = calibrated(lively(Residual()))
    before = copy.deepcopy(prepared)
    with pytest.raises(CalibrationError, match=message):
        fxquant.calibrate(prepared, batches)
    torch.testing.assert_close(prepared.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(prepared(X), before(X))


def test_a_float_model_is_refused():
    with pytest.raises(ConfigError, match="prepare_by_platform"):
        fxquant.calibrate(nn.Linear(2, 2), [X])


def test_no_codes_are_spent_where_the_next_activation_is_constant():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Hardswish(), torch.nn.Conv2d(4, 4, 1))
    quantizer = calibrated(model, "onnxruntime", batch=50 * images())._0_post_act_fake_quantizer
    assert (-quantizer.zero_point * quantizer.scale).item() == pytest.approx(-3, abs=quantizer.scale.item())
