"""Checkpoints that hold codes in place of float weights."""

import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.api.packed_tensors import narrowed, widened
from fxquant.errors import CheckpointError, ConfigError
from fxquant.nn.ranges import quantizers
from tests.api.test_checkpoint import FIXTURES, Saved
from tests.helpers import Residual, calibrated, cbr, export, images, lively, train
from tests.integrations.hugging_face import slow


def wide():
    return nn.Sequential(nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 512, bias=False)).eval()


def folded():
    return nn.Sequential(cbr(3, 8), nn.ConvTranspose2d(8, 8, 2, 2), nn.BatchNorm2d(8))


def weights(**scheme):
    return {"extra_qconfig_dict": {"w_qscheme": scheme, "w_fakequantize": "FixedFakeQuantize"}}


def bits_per_weight(tensors):
    """The histogram of an activation's observer has the same size beside any weight."""
    return 8 * sum(x.nbytes for name, x in tensors.items() if not name.endswith("histogram")) / (2 * 512 * 256)


def round_trip(model, build, x, folder):
    """Return the loaded model and the tensors of its file, once it is known to compute the same on other inputs."""
    before = {name: each.clone() for name, each in model.state_dict().items()}
    fxquant.save(model, path := folder / "packed", packed=True, example_inputs=x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    loaded, other = fxquant.load(build(), path), 2 * torch.randn_like(x)
    assert torch.equal(loaded(other), model(other))
    return loaded, safetensors.torch.load_file(path)


@pytest.mark.parametrize(
    ("backend", "config", "dtype", "bits"),
    [
        ("onnxruntime", None, torch.float32, 8.7),
        ("tensorrt", None, torch.bfloat16, 8.7),
        ("qdq", weights(bit=4, block_size=64, symmetry=False), torch.float32, 4.7),
        ("qdq", weights(number="fp8"), torch.float32, 8.7),
        ("qdq", weights(number="nvfp4"), torch.float32, 4.7),
    ],
)
def test_the_file_has_the_size_of_its_integers(backend, config, dtype, bits, tmp_path):
    x = torch.randn(16, 512, dtype=dtype)
    model = calibrated(wide().to(dtype), backend, config, x)
    _, tensors = round_trip(model, wide, x, tmp_path)
    assert bits_per_weight(tensors) < bits


@slow
def test_folded_layers_export_the_same_weights(tmp_path):
    config = {"layers": {"1": {"w_qscheme": {"per_channel": False}}}}  # BN then changes the codes.
    model = train(calibrated(lively(folded()), "qdq", config), x := images())
    loaded, tensors = round_trip(model, folded, x, tmp_path)
    assert not [name for name, each in tensors.items() if each.dim() > 1 and name.endswith(".weight")]
    files = [export(each, tmp_path / str(id(each)), x, verify=False).onnx for each in (model, loaded)]
    first, second = ({x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(f).graph.initializer} for f in files)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_smoothed_weights_are_packed_and_calibrate_again(tmp_path):
    model = calibrated(wide(), "onnxruntime", batch=(x := torch.randn(16, 512)))
    first = next(each for each in quantizers(model).values() if not each.for_weight)
    first.add_smoothing_scale(torch.rand(512) + 0.5)
    loaded, tensors = round_trip(model, wide, x, tmp_path)
    assert tensors["0.weight"].dtype == torch.uint8 and tensors["0.weight:factor0"].shape == (1, 512)
    assert bits_per_weight(tensors) < 8.8
    fxquant.calibrate(loaded, [x], progress=False)
    torch.testing.assert_close(loaded(x), wide_reference := fxquant.to_float(model)(x), rtol=0, atol=0.05)
    assert not torch.equal(loaded(x), wide_reference)


class ReadsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = self.second(self.first(x.to(self.second.weight.dtype)))
        return self.unused(x) if x.shape[0] > 99 else x + self.first.weight[0]


def test_a_weight_that_is_read_in_float_stays_so(tmp_path, caplog):
    model = calibrated(ReadsItsWeight().eval(), batch=(x := torch.randn(8, 32)))
    loaded, tensors = round_trip(model, ReadsItsWeight, x, tmp_path)
    assert torch.equal(loaded.first.weight, model.first.weight) and torch.equal(
        loaded.unused.weight, model.unused.weight
    )
    assert tensors["second.weight"].dtype == torch.uint8 and "first.weight; unused.weight" in caplog.text


def test_what_cannot_be_packed_is_refused(tmp_path):
    model = calibrated(Residual())
    with pytest.raises(ConfigError, match="example_inputs"):
        fxquant.save(model, tmp_path / "a", packed=True)
    with pytest.raises(CheckpointError, match="runs the model once"):
        fxquant.save(model, tmp_path / "a", packed=True, example_inputs=torch.randn(3))
    fxquant.disable_all(model)
    with pytest.raises(CheckpointError, match="Quantization is off"):
        fxquant.save(model, tmp_path / "a", packed=True, example_inputs=images())


@given(st.integers(0, 16), st.integers(-300, 300), st.integers(1, 99), st.sampled_from([1, 0.375]))
def test_narrow_tensors_come_back(bits, low, length, step):
    x = torch.randint(low, low + 2 ** (bits if step == 1 else bits // 2), (3, length)).mT * step
    data, entry = narrowed(x, always=True)
    assert torch.equal(widened(data, entry), x) and len(data) <= -(-x.numel() * max(1, 2 * bits - 1) // 8)


@pytest.mark.parametrize("name", ["format2", "format3_packed"])
def test_saved_files_still_open(name):
    expected = safetensors.torch.load_file(FIXTURES / f"{name}_outputs.safetensors")
    torch.testing.assert_close(fxquant.load(Saved(), FIXTURES / f"{name}.safetensors")(expected["x"]), expected["y"])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(512, 256), nn.Embedding(512, 256), nn.Linear(256, 512, False)
        self.head.weight = self.words.weight

    def forward(self, x):
        ids = (x.abs() * 100).long() % 512
        return self.head(self.words(ids) + self.places(ids))


@pytest.mark.parametrize(("embeddings", "bits"), [(True, 8.8), ({"bit": 4, "block_size": 64}, 7)])
def test_tables_are_packed_and_a_tied_one_once(embeddings, bits, tmp_path):
    config, x = {"extra_qconfig_dict": {"embeddings": embeddings}}, torch.randn(8, 8)
    _, tensors = round_trip(calibrated(Tied().eval(), "onnxruntime", config, x), Tied, x, tmp_path)
    assert bits_per_weight(tensors) < bits


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_recurrent_weights_are_packed(cls, tmp_path):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = cls(64, 64, bidirectional=True)

        def forward(self, x):
            return self.rnn(x)[0]

    config, x = {"extra_qconfig_dict": {"recurrent": True}}, torch.randn(3, 2, 64)
    _, tensors = round_trip(calibrated(Reader().eval(), "onnxruntime", config, x), Reader, x, tmp_path)
    assert [x.dtype for name, x in tensors.items() if ".weight_" in name and name.endswith(("l0", "reverse"))] == [
        torch.uint8
    ] * 4
