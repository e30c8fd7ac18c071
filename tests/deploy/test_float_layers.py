import pytest
import torch
from torch import nn

from fxquant.runtime import load_runtime, read_table
from tests.helpers import activation_quantizers, calibrated, cbr, export, images, lively, snr


@pytest.mark.parametrize("backend", ["onnxruntime", "onnx_qnn"])
def test_an_excluded_layer_stays_in_float_in_a_plain_session(backend, tmp_path):
    model = lively(nn.Sequential(cbr(3, 8), cbr(8, 8), cbr(8, 8), nn.MaxPool2d(2), cbr(8, 8), nn.Conv2d(8, 4, 1)))
    for name in "14":
        model.get_submodule(name)[0].weight.data[0] *= 100  # One scale for the whole weight would lose the others.
        model.get_submodule(name)[1].weight.data[0] = 0.01
        model.get_submodule(name)[1].bias.data[0] = -1e4
        model.get_submodule(name)[1].running_var[0] = 1e-4
    prepared, x = calibrated(model, backend, {"layers": {name: {"exclude": True} for name in "14"}}), images()
    session = load_runtime("onnxruntime").InferenceSession(export(prepared, tmp_path, x).onnx)
    assert snr(prepared(x), torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])) > 55


class Checked(nn.Module):
    """It stays Python, so its layer rounds again what the graph before it has rounded."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.conv(x) if x.shape[1] == 8 else x


def test_a_tensor_that_is_rounded_twice_keeps_both_grids_in_a_plain_session(tmp_path):
    prepared, x = calibrated(lively(nn.Sequential(cbr(3, 8), Checked())), "onnxruntime"), images()
    for quantizer in activation_quantizers(prepared).values():
        quantizer.scale.data *= 0.6 + torch.rand(1)
    session = load_runtime("onnxruntime").InferenceSession(export(prepared, tmp_path, x).onnx)
    assert snr(prepared(x), torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])) > 55


def test_a_tensor_that_is_rounded_twice_has_its_first_range_in_the_table(tmp_path):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.side, self.checked = cbr(3, 8), nn.Conv2d(8, 8, 1), Checked()

        def forward(self, x):
            x = self.stem(x)
            return self.side(x), self.checked(x + 0), self.checked(x)

    prepared = calibrated(lively(Branches()), "tensorrt_dla")
    for name, quantizer in activation_quantizers(prepared).items():
        quantizer.scale.data *= 4 if name.startswith("checked") else 1
    table = read_table(export(prepared, tmp_path, images()).calibration_cache)
    assert table["relu"] == pytest.approx(prepared.stem_0_post_act_fake_quantizer.scale.item())
