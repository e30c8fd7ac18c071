import inspect
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import fxquant
from fxquant.errors import CheckpointError
from tests.api import format1_models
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
    assert {value.numpy().tobytes() for value in stored.values()} <= {
        value.numpy().tobytes() for value in model.state_dict().values()
    }
    torch.testing.assert_close(model(expected["x"]), expected["y"])


def test_a_graph_that_was_traced_past_a_test_loads_with_its_bn_in_eval_mode(tmp_path, caplog):
    expected = safetensors.torch.load_file(FIXTURES / "format1_traced_outputs.safetensors")
    for path in (FIXTURES / "format1_traced.safetensors", tmp_path / "again"):
        model = fxquant.load(format1_models.Shifted(), path)
        torch.testing.assert_close(model(expected["x"], expected["shift"]), expected["y"])
        assert not model.bn.training and "kept the first answer" in caplog.text
        fxquant.save(model, tmp_path / "again")


def old_model(how, build=format1_models.Everything):
    """Return the model that the release of format 1 saved. The file's tensors are also a state dict of that release."""
    path = FIXTURES / "format1_untraced.safetensors"
    if how == "checkpoint":
        return fxquant.load(build(), path)
    config = {"extra_qconfig_dict": {"a_observer": "MinMaxObserver"}}
    inputs = torch.randn(2, 4, 5) if how == "state dict, after a run" else None
    model = fxquant.prepare_by_platform(build().eval(), "onnxruntime", config, example_inputs=inputs)
    with safetensors.safe_open(path, "pt") as file:
        state, aliases = safetensors.torch.load_file(path), json.loads(file.metadata()["fxquant"])["aliases"]
    model.load_state_dict(state | {alias: state[name] for alias, name in aliases.items()})
    return model


@pytest.mark.parametrize("how", ["checkpoint", "state dict", "state dict, after a run"])
@pytest.mark.parametrize("branches", [("small", "large"), ("large", "small")])
def test_old_names_of_untraced_calls_find_their_ranges(how, branches, tmp_path):
    expected = safetensors.torch.load_file(FIXTURES / "format1_untraced_outputs.safetensors")
    model = old_model(how)
    for (
        branch
    ) in branches:  # The second runs from a file of the present format, in which its name is still the old one.
        with torch.no_grad():
            torch.testing.assert_close(model(expected["x"], branch == "large"), expected[branch])
        fxquant.save(model, tmp_path / "again")
        model = fxquant.load(format1_models.Everything(), tmp_path / "again")


def test_old_names_that_an_edit_has_made_ambiguous_are_refused():
    source, scope = inspect.getsource(format1_models), {"__name__": "edited"}
    exec(source.replace("        x = self.twice(", "        x.dim(), x.dim(), x.dim()\n        x = self.twice("), scope)
    with pytest.raises(CheckpointError, match="cannot tell which is which"):
        old_model("checkpoint", scope["Everything"])(torch.randn(2, 4, 5))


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


def test_a_changed_bit_is_noticed_anywhere(path):
    whole = path.read_bytes()
    for position in (len(whole) - 1, len(whole) // 2, whole.index(b"freeze_bn"), whole.index(b"backend")):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(CheckpointError, match="checksum"):
            fxquant.load(Residual(), path)


def test_the_measured_accuracy_comes_back(tmp_path):
    quantized = fxquant.quantize(Attending(), [images()], progress=False)
    fxquant.save(quantized, tmp_path / "saved")
    assert fxquant.get_accuracy(fxquant.load(Attending(), tmp_path / "saved")) == fxquant.get_accuracy(quantized) != {}


def test_a_hook_of_the_model_may_rename_keys(tmp_path):
    def rename(module, state, prefix, *details):
        state[f"{prefix}offset"], state[f"{prefix}shift"] = state[f"{prefix}shift"], state[f"{prefix}offset"]

    models = Attending(), Attending()
    for model, sizes in zip(models, ((2, 3), (3, 2)), strict=True):
        model.register_buffer("offset", torch.randn(sizes[0]).half())
        model.register_buffer("shift", torch.randn(sizes[1]))
    models[1].register_load_state_dict_pre_hook(rename)
    fxquant.save(calibrated(models[0]), tmp_path / "saved")
    torch.testing.assert_close(fxquant.load(models[1], tmp_path / "saved").shift, models[0].offset, rtol=0, atol=0)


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
