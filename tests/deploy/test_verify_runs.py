"""Verification runs the file beyond the example, gives its error against float, and names what it left out."""

import onnx
import pytest
import torch
from torch import nn

import fxquant
from fxquant.errors import ConfigError, ExportError, VerificationError
from tests.deploy.sessions import Session, calibrated_on, deploy
from tests.helpers import snr


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 8)

    def forward(self, x, gate):
        y = self.first(x).relu() * gate
        return {"features": y, "scores": self.last(y - y.mean(0))}


def call(batch=8):
    return {"x": torch.randn(batch, 6), "gate": torch.ones(16)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, example = Gated().eval(), call()
    prepared = calibrated_on(model, call(64))
    options = {"dynamic_axes": {"x": [0]}, "float_model": model}
    return model, prepared, example, deploy(prepared, tmp_path_factory.mktemp("gated"), example, **options)


def replace_input(result, folder, op_type, name, nodes):
    """Return a copy of the file in which the first such operator reads the result of ``nodes`` in place of ``name``."""
    model = onnx.load(result.onnx)
    index, reader = next((i, x) for i, x in enumerate(model.graph.node) if x.op_type == op_type and name(x))
    position = list(reader.input).index(name(reader))
    for offset, node in enumerate(added := nodes(name(reader))):
        model.graph.node.insert(index + offset, node)
    reader.input[position] = added[-1].output[0]
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


def constant(name, values):
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(values.numpy()))


def test_an_input_frozen_at_the_examples_value_is_found(exported, tmp_path):
    _, prepared, example, result = exported
    path = replace_input(
        result, tmp_path, "Mul", lambda x: "gate" in x.input and "gate", lambda _: [constant("ones", torch.ones(16))]
    )
    with pytest.raises(VerificationError, match="on other values"):
        fxquant.verify(prepared, path, example)


def test_a_size_frozen_at_the_examples_is_found(exported, tmp_path):
    def first_rows(name):
        bounds = [constant("start", torch.tensor([0])), constant("end", torch.tensor([8]))]
        return [*bounds, onnx.helper.make_node("Slice", [name, "start", "end"], ["first_rows"])]

    _, prepared, example, result = exported
    path = replace_input(result, tmp_path, "ReduceMean", lambda x: x.input[0], first_rows)
    with pytest.raises(ExportError, match="at batch=9"):
        fxquant.verify(prepared, path, example)


def test_the_line_has_the_sizes_and_each_outputs_error_against_float(exported):
    model, _, example, result = exported
    found, outputs, line = result.verification, Session(result)(**example), str(result.verification)
    assert found.sizes == {"batch": [1, 7, 9]} and "also at batch = 1, 7, 9" in line
    for name, exact in model(**example).items():
        assert found.snr_db[name] == pytest.approx(snr(exact, outputs[name]), abs=3)
        assert f"{name} {found.snr_db[name]:.1f} dB" in line
    assert "against the float model, on the example" in line and "Not checked" not in line


def test_a_useless_model_shows_in_the_line(tmp_path):
    prepared = calibrated_on(Gated(), call() | {"x": 1e-3 * torch.randn(8, 6)})
    found = deploy(prepared, tmp_path, call()).verification
    assert found.snr_db["scores"] < 3 and "against the model with quantization off" in str(found)


def test_the_float_model_must_be_one(exported):
    _, prepared, example, result = exported
    with pytest.raises(ConfigError, match="before it was prepared"):
        fxquant.verify(prepared, result, example, float_model=prepared)


def test_sizes_that_the_model_does_not_take_are_named(tmp_path):
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 8)

        def forward(self, x):
            if len(x.shape) != 2 or x.shape[0] % 100:
                raise ValueError("Give whole patches.")
            return self.fc(x)

    x = torch.randn(100, 6)
    found = deploy(calibrated_on(Patches(), {"x": x}), tmp_path, x, dynamic_axes={"x": [0]}).verification
    assert found.sizes == {"batch": [200]}
    assert "Not checked: sizes that break Mod(batch, 100) == 0" in str(found)


def test_a_vendors_files_are_named_as_unchecked(tmp_path):
    found = deploy(calibrated_on(Gated(), call(), backend="snpe"), tmp_path, call()).verification
    assert "Not checked: the files in the format of snpe" in str(found)


def test_a_random_output_is_named_as_unchecked(tmp_path):
    class Sampling(Gated):
        def forward(self, x, gate):
            y = self.first(x) * gate
            return self.last(y + torch.randn_like(y))

    found = deploy(calibrated_on(Sampling(), call()), tmp_path, call()).verification
    assert any("depends on chance" in each for each in found.unchecked)
