"""A prepared model goes through torch's own exporters as Q/DQ, or is refused."""

import copy
import importlib.util
from types import SimpleNamespace

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.errors import ExportError
from tests.deploy.sessions import Session, assert_same
from tests.graph.models import WriteThroughView
from tests.helpers import Residual, calibrated, cbr, images, lively

pytestmark = pytest.mark.filterwarnings("ignore")


class Mixed(nn.Module):
    """Python code with a traced part, a layer, a weight that is computed, and a product of activations."""

    def __init__(self):
        super().__init__()
        self.stem, self.fc, self.matrix = cbr(3, 16), nn.Linear(16, 16), nn.Parameter(torch.randn(2, 16, 8))
        self.positions = nn.Parameter(torch.randn(999, 8))

    def forward(self, x):
        tokens = self.fc(self.stem(x if x.dim() == 4 else x[None]).flatten(2).transpose(1, 2))
        y = F.linear(tokens, self.matrix[1].t() * 2) + self.positions[: tokens.shape[1]]
        return y.transpose(1, 2) @ y


def export(model, x, path, route, **options):
    options = {"input_names": ["x"], "output_names": ["y"], "verbose": False} | options
    shapes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    if route == "torchscript":
        torch.onnx.export(model, (x,), path, dynamo=False, dynamic_axes={"x": {0: "n", 2: "h"}}, **options)
    else:
        torch.onnx.export(model, (x,), path, dynamo=True, dynamic_shapes=shapes, **options)
    return SimpleNamespace(onnx=path, operators=[node.op_type for node in onnx.load(path).graph.node])


def smoothed(model):
    quantizer = model.fc.sites.sites()[0].input(0)
    quantizer.add_smoothing_scale(torch.rand(16) + 0.5)
    quantizer.offset = torch.tensor(-0.25)
    return model


@pytest.mark.parametrize("route", ["torchscript", "dynamo"])
def test_the_file_is_the_simulation(route, tmp_path):
    model, other = smoothed(calibrated(lively(Mixed()))), torch.randn(3, 3, 12, 16)
    expected = model(other).tanh()
    before = copy.deepcopy(model.state_dict())
    result = export(nn.Sequential(model, nn.Tanh()).eval(), images(), tmp_path / "net.onnx", route)
    assert result.operators.count("DequantizeLinear") >= 8 and not {"BatchNormalization", "Round"} & {*result.operators}
    assert_same(expected, Session(result)(x=other))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, y):
        return self.first(x) + self.second(y)


def test_a_model_that_is_one_graph_is_called_with_its_keywords_and_hooks(tmp_path):
    inputs = {"y": torch.randn(2, 4), "x": torch.randn(2, 4)}
    model = calibrated(Pair().eval(), batch=inputs)
    model.register_forward_hook(lambda module, args, result: 2 * result)
    program = torch.export.export(model, (), inputs)
    assert_same(model(**inputs), program.module()(**inputs))
    torch.onnx.export(program, f=(path := tmp_path / "net.onnx"), verbose=False)
    assert [node.op_type for node in onnx.load(path).graph.node].count("DequantizeLinear") == 4
    assert_same(model(**inputs), Session(SimpleNamespace(onnx=path))(**inputs))


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the tensorrt-rtx extra")
def test_tensorrt_builds_it_in_int8(tmp_path):
    model = calibrated(lively(nn.Sequential(cbr(32, 32), cbr(32, 32))), batch=(x := torch.randn(2, 32, 8, 8)))
    torch.onnx.export(model, (x,), tmp_path / "net.onnx", dynamo=False)
    report = fxquant.build_engine(tmp_path / "net.onnx", tmp_path / "net.engine", library="tensorrt_rtx")
    assert len(report.weighted_layers) == 2 and not report.float_weighted_layers


def test_a_plain_session_leaves_an_excluded_layer_in_float(tmp_path):
    model = lively(nn.Sequential(cbr(3, 8), nn.Conv2d(8, 8, 1), cbr(8, 8)))
    model, x = calibrated(model, "onnxruntime", {"layers": {"1": {"exclude": True}}}), images()
    result = export(model, x, tmp_path / "net.onnx", "torchscript")
    runner = fxquant.create_runner(result.onnx, optimize=True)
    assert result.operators.count("Sum") == 1
    assert_same(model(x), torch.from_numpy(runner.run({"x": x.numpy()})["y"]))


def test_a_part_with_narrow_codes(tmp_path):
    config = {"extra_qconfig_dict": {"a_qscheme": {"bit": 4}, "w_qscheme": {"bit": 4}}}
    part, x = calibrated(lively(Residual()), "qdq", config).stem, images()
    assert_same(part(x), Session(export(part, x, tmp_path / "net.onnx", "torchscript"))(x=x))


def test_dynamic_axes_need_no_output_names(tmp_path):
    model, other = calibrated(lively(Residual())), torch.randn(3, 3, 12, 16)
    assert isinstance(model, torch.fx.GraphModule)
    result = export(model, images(), tmp_path / "net.onnx", "torchscript", output_names=None)
    assert_same(model(other), Session(result)(x=other))


def test_a_write_into_a_slice_is_kept(tmp_path):
    model, x = calibrated(lively(WriteThroughView())), images()
    assert_same(model(x), Session(export(model, x, tmp_path / "net.onnx", "torchscript"))(x=x))


def switched_off():
    fxquant.disable_all(model := calibrated(Mixed()))
    return model


def in_fp8():
    scheme = {"number": "fp8"}
    return calibrated(Mixed(), "qdq", {"extra_qconfig_dict": {"a_qscheme": scheme, "w_qscheme": scheme}})


REFUSED = {
    "not calibrated": lambda: fxquant.prepare_by_platform(Mixed(), "tensorrt"),
    "quantization is off": switched_off,
    "convert_deploy": in_fp8,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_written_is_refused(cause, tmp_path):
    with pytest.raises(ExportError, match=cause):
        export(REFUSED[cause]().eval(), images(), tmp_path / "net.onnx", "torchscript")
    assert not any(tmp_path.iterdir())


def test_the_dynamo_exporter_finds_no_other_way_to_a_file(tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError, match="train mode"):
        export(calibrated(nn.Sequential(nn.Conv2d(3, 4, 1))).train(), images(), tmp_path / "net.onnx", "dynamo")
    assert not any(tmp_path.iterdir())


def test_an_early_opset_and_half_precision_are_refused(tmp_path):
    model = calibrated(lively(Residual()))
    with pytest.raises(ExportError, match="opset_version"):
        export(model, images(), tmp_path / "net.onnx", "torchscript", opset_version=12)
    with pytest.raises(ExportError, match="float32"):
        export(model.half(), images().half(), tmp_path / "net.onnx", "torchscript")
