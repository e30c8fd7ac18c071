"""torchvision's detectors export whole, with their post-processing."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxquant
from fxquant.errors import ExportError
from tests.deploy import detectors
from tests.deploy.sessions import Session, assert_same, deploy
from tests.helpers import run

pytestmark = pytest.mark.filterwarnings("ignore")


def quantized(model):
    pictures = [[torch.rand(3, 40, 48)] for _ in range(2)]
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    return fxquant.calibrate(prepared, pictures, forward=lambda each, batch: each(batch), progress=False)


def test_convert_deploy_verifies_it_at_other_sizes(tmp_path):
    model, other = quantized(detectors.mask_r_cnn()), torch.rand(3, 97, 48)
    result = deploy(model, tmp_path, ([torch.rand(3, 40, 48)],), dynamic_axes={"images_0": {1: "h"}})
    assert result.verification.tensors > 10 and 20 in result.verification.sizes["h"]
    assert any("TensorRT-RTX cannot build" in note for note in result.notes)
    expected = model([other])
    assert len(expected[0]["masks"]) == 5
    assert_same(expected, Session(result)(images_0=other))
    with pytest.raises(ExportError, match="loop over their images"):
        deploy(model, tmp_path, torch.rand(2, 3, 40, 48), dynamic_axes={"images": [0]})


def test_an_image_without_detections_gives_empty_results(tmp_path):
    model, x = quantized(detectors.retinanet()), torch.rand(3, 40, 48)
    assert not len(model([x])[0]["boxes"])  # An untrained RetinaNet's scores are near 0.01.
    assert [tuple(each.shape) for each in run(deploy(model, tmp_path, ([x],)).onnx, x)] == [(0, 4), (0,), (0,)]


def test_the_torchscript_exporter_takes_it(tmp_path):
    model, other = quantized(detectors.ssd()), torch.rand(3, 40, 48)
    torch.onnx.export(model, ([torch.rand(3, 40, 48)],), tmp_path / "net.onnx", dynamo=False, input_names=["x"])
    assert_same(model([other]), Session(SimpleNamespace(onnx=tmp_path / "net.onnx"))(x=other))


class Branching(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, x):
        return self.detector([x / 255 if x.max() > 1 else x])


def test_a_branch_on_values_beside_a_detector_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"test_detectors\.py:\d+ turns a tensor"):
        deploy(Branching(quantized(detectors.ssd())), tmp_path, torch.rand(3, 40, 48))
