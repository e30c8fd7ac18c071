from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import fxquant
from fxquant.errors import CheckpointError
from tests.graph import models
from tests.helpers import Residual, UNet, assert_deploys, calibrated, images, lively, train

FIXTURES = Path(__file__).parent / "fixtures"


class Saved(nn.Module):
    """The architecture of the files in fixtures/. It must never change."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
        self.head, self.twin = nn.Linear(4, 4), nn.Linear(4, 4)
        self.twin.weight = self.head.weight

    def forward(self, x, transposed=False):
        tokens = self.twin(self.head(self.body(x).flatten(2).mT))
        return tokens if transposed else tokens.mT @ tokens


def test_format_1_still_opens():
    expected = safetensors.torch.load_file(FIXTURES / "format1_outputs.safetensors")
    model = fxquant.load(Saved(), FIXTURES / "format1.safetensors")
    stored = safetensors.torch.load_file(FIXTURES / "format1.safetensors")
    assert all(torch.equal(model.state_dict()[name], value) for name, value in stored.items())
    torch.testing.assert_close(model(expected["x"]), expected["y"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_recipe_and_every_bit_come_back(dtype, tmp_path):
    config = {
        "extra_qconfig_dict": {"w_observer": "MSEObserver", "a_qscheme": fxquant.QuantizeScheme(symmetry=False, bit=6)},
        "extra_quantizer_dict": {"exclude_function_type": [torch.add]},
        "layers": {nn.Linear: {"exclude": True}},
    }
    model = train(calibrated(lively(Residual()), "onnxruntime", config, freeze_bn=True), images()).to(dtype)
    fxquant.save(nn.DataParallel(model), tmp_path / "deep" / "model.safetensors")
    loaded, x = fxquant.load(Residual(), tmp_path / "deep" / "model.safetensors"), images().to(dtype)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(x), model(x)) and str(fxquant.get_plan(loaded)) == str(fxquant.get_plan(model))


@pytest.fixture
def path(tmp_path):
    fxquant.save(calibrated(Residual()), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_another_model_is_named(path):
    wider = Residual()
    wider.fc = nn.Linear(16, 11)
    with pytest.raises(CheckpointError, match=r"fc.weight has shape \[10, 16\] in the file and \[11, 16\] here"):
        fxquant.load(wider, path)
    with pytest.raises(CheckpointError, match=r"another model.*the file lacks down"):
        fxquant.load(UNet(), path)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_file_cut_short_is_named(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match="cut short"):
        fxquant.load(Residual(), path)


def test_other_files_are_named(path):
    safetensors.torch.save_file(Residual().state_dict(), path)
    with pytest.raises(CheckpointError, match=r"not written by fxquant\.save"):
        fxquant.load(Residual(), path)
    with pytest.raises(CheckpointError, match="no file"):
        fxquant.load(Residual(), path.with_name("missing"))


def test_a_failed_save_keeps_the_earlier_file(path):
    earlier = path.read_bytes()
    unsaveable = calibrated(models.OptionalArgument(), config={"concrete_args": {"mask": torch.ones(1)}})
    with pytest.raises(CheckpointError, match="plain values"):
        fxquant.save(unsaveable, path)
    assert path.read_bytes() == earlier and len(list(path.parent.iterdir())) == 1


def test_passes_must_be_given_again(path):
    passes = [lambda module: module.graph.eliminate_dead_code()]
    fxquant.save(calibrated(Residual(), config={"extra_passes": passes}), path)
    with pytest.raises(CheckpointError, match="extra_passes"):
        fxquant.load(Residual(), path)
    assert fxquant.load(Residual(), path, extra_passes=passes).x_post_act_fake_quantizer.calibrated


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        x = self.project(x) if x.shape[1] > 1 else x  # The branch keeps this code from being traced.
        return nn.functional.scaled_dot_product_attention(x, x, x)


def test_a_loaded_model_with_an_untraced_call_in_float_exports(tmp_path):
    model, x = Attending(), images()
    quantized = fxquant.quantize(model, [x], progress=False)
    assert fxquant.get_plan(quantized).untraced and fxquant.get_plan(quantized).float_ops
    fxquant.save(quantized, tmp_path / "saved")
    assert_deploys(fxquant.load(model, tmp_path / "saved"), tmp_path, x)
