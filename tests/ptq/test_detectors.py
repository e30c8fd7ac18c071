"""What ``quantize`` does for networks like YOLO: offsets after SiLU, a head that is not rounded, and weighted fits."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.accel.compiler import Kernel
from fxquant.nn.layer_kinds import layer_kind
from fxquant.nn.ranges import quantizers
from fxquant.ptq import range_search
from fxquant.ptq.core import layerwise
from fxquant.ptq.core.inspection import in_float
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.core.steps import Context
from fxquant.ptq.heads import find_head_layers
from tests.helpers import calibrated, export, images, lively, run, snr, train
from tests.ptq.models import smooth


class Unit(nn.Module):
    def __init__(self, inputs, outputs, size):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x):
        return F.silu(3 * self.bn(self.conv(x)))


class UntracedUnit(Unit):
    def forward(self, x):
        return super().forward(x if len(x) else x + 1)


class Yolo(nn.Module):
    """A C3 block, and a head whose boxes are an expectation over bins."""

    def __init__(self, unit=Unit):
        super().__init__()
        self.stem, self.left, self.right = unit(3, 16, 3), unit(16, 16, 1), unit(16, 16, 1)
        self.inner, self.merge = nn.Sequential(unit(16, 16, 1), unit(16, 16, 3)), unit(32, 16, 1)
        self.bins, self.classes, self.expect = nn.Conv2d(16, 8, 1), nn.Conv2d(16, 4, 1), nn.Conv2d(8, 1, 1, bias=False)
        self.expect.weight.data = torch.arange(8.0).view(1, 8, 1, 1)

    def forward(self, x):
        y = self.left(x := self.stem(x))
        x = self.merge(torch.cat([y + self.inner(y), self.right(x)], 1))
        return self.expect(self.bins(x).softmax(1)), self.classes(x).sigmoid()


def yolo(unit=Unit):
    model = lively(Yolo(unit))
    torch.optim.swa_utils.update_bn([smooth(32)], model)
    return model.eval()


def with_offsets(model):
    prepared = calibrated(model, batch=smooth(32)).eval()
    context = Context(model, Sample.of(prepared, smooth(40).split(8)), progress=False)
    next(range_search.range_search_step(prepared, context)).apply()
    return prepared


def shifted(model):
    return [name for name, each in quantizers(model).items() if each.offset is not None]


@pytest.mark.parametrize("unit", [Unit, UntracedUnit])
def test_offsets_before_unpadded_convolutions_gain(unit, monkeypatch):
    model, x = lively(nn.Sequential(unit(3, 16, 3), *(unit(16, 16, 1) for _ in range(4)))), smooth(8)
    torch.optim.swa_utils.update_bn([smooth(32)], model)
    result = with_offsets(model)
    monkeypatch.setattr(range_search, "_wants_offset", lambda *_: False)
    assert snr(model(x), result(x)) > snr(model(x), with_offsets(model)(x)) + 1


@pytest.mark.parametrize("unit", [Unit, UntracedUnit])
def test_offsets_are_exact_in_float_and_are_exported(unit, tmp_path):
    model, x = yolo(unit), smooth(8)
    result = with_offsets(model)
    with torch.no_grad():
        assert len(shifted(result)) >= 3
        with in_float(result):  # Also at the border, where an offset before a padded convolution would show.
            assert snr(model(x), result(x)) > 90
        assert snr(result(x), run(export(result, tmp_path, x).onnx, x)) > 50
        torch.onnx.export(result, (x,), tmp_path / "own.onnx", dynamo=False)
        assert snr(result(x), run(tmp_path / "own.onnx", x)) > 50
        fxquant.save(result, tmp_path / "net.safetensors")
        assert snr(result(x), fxquant.load(model, tmp_path / "net.safetensors")(x)) > 100


@pytest.mark.parametrize("unit", [Unit, UntracedUnit])
def test_an_offset_does_not_enter_the_statistics_of_a_training_bn(unit):
    model, x = yolo(unit), smooth(16)
    result = train(with_offsets(model), x, steps=10, rate=0)
    train(model, x, steps=10, rate=0)
    assert snr(model.merge.bn.running_mean, result.merge.bn.running_mean) > 25
    assert snr(model(x), result(x)) > 25


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fast_paths_undo_an_offset_as_the_reference_does(frozen):
    result, x, gradients = with_offsets(yolo()).train(), smooth(8), []
    if frozen:
        fxquant.freeze_bn(result)
    for fast in (False, True):
        fxquant.set_acceleration(fast)
        own = copy.deepcopy(result)
        sum(each.square().mean() for each in own(x)).backward()
        gradients.append([own.merge.conv.weight.grad, own.merge.bn.weight.grad, own.stem.conv.weight.grad])
    assert snr(*gradients) > 35


@pytest.mark.parametrize("unit", [Unit, UntracedUnit])
@pytest.mark.parametrize(
    ("backend", "expected"), [("onnxruntime", ["bins", "classes", "expect"]), ("tensorrt", ["expect"]), ("snpe", [])]
)
def test_the_layers_that_would_round_logits(unit, backend, expected):
    prepared = calibrated(yolo(unit), backend).eval()
    assert list(find_head_layers(prepared, Sample.of(prepared, [images(2)]).batches[0])) == expected


def test_a_head_stays_in_integers_if_it_is_much_of_the_work_or_the_config_names_it():
    heavy = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    named = {"layers": {name: {"exclude": False} for name in ("bins", "classes", "expect")}}
    for prepared in (calibrated(heavy, "onnxruntime"), calibrated(yolo(), "onnxruntime", named)):
        assert not find_head_layers(prepared.eval(), Sample.of(prepared, [images(2)]).batches[0])


def test_quantize_does_not_clip_logits_beyond_those_of_the_calibration(tmp_path):
    model, x = yolo(), smooth(8)
    result = fxquant.quantize(model, smooth(40).split(8), "onnxruntime", progress=False)
    assert {op.name for op in fxquant.get_plan(result).float_ops} == {"bins", "classes", "expect"}
    result.classes.bias.data += 10
    logits = torch.logit(run(export(result, tmp_path, x).onnx, x)[1].double())
    assert snr(torch.logit(model(x)[1].double()), logits - 10) > 20


@pytest.mark.parametrize("backend", ["openvino", "tensorrt"])
def test_openvino_computes_a_sum_that_enters_a_concatenation(backend, tmp_path):
    pytest.importorskip("openvino")
    prepared = calibrated(yolo(), backend, {"extra_qconfig_dict": {"w_qscheme": {"bit": 7}}}, smooth(32)).eval()
    path = export(prepared, tmp_path, x := smooth(8)).onnx
    assert snr(prepared(x), run(path, x, runtime="openvino")) > 45
    if backend == "openvino":  # The file is right without the runner too.
        graph = onnx.load(path).graph
        zero_points = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
        assert {each.data_type for each in graph.initializer if each.name in zero_points} == {onnx.TensorProto.UINT8}


class Gated(nn.Module):
    """Only the few positions that the last channel marks count, and their other channels vary along few directions."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(32, 16, 1)

    def forward(self, x):
        return self.conv(x[:, :32]) * x[:, 32:]

    @staticmethod
    def data(count):
        marks, mix = torch.rand(count, 1, 16, 16) < 0.05, torch.linspace(-1, 1, 128).mul(50).sin().view(32, 4, 1, 1)
        objects = F.conv2d(torch.randn(count, 4, 16, 16), mix) / 2
        return torch.cat([torch.where(marks, objects, torch.randn(count, 32, 16, 16)), marks], 1)


def test_weights_are_fitted_where_the_output_is_decided(monkeypatch):
    model, batches, x, levels = Gated().eval(), Gated.data(40).split(8), Gated.data(16), []
    config = {"extra_qconfig_dict": {"w_qscheme": {"bit": 4}}}
    for _ in range(2):
        prepared = calibrated(model, "qdq", config, batches[0]).eval()
        fxquant.round_weights(prepared, batches, progress=False)
        levels.append(snr(model(x), prepared(x)))
        monkeypatch.setattr(layerwise, "position_importances", lambda *_: [])
    assert levels[0] > levels[1] + 2


def test_the_backward_passes_of_quantize_do_not_start_the_compiler(monkeypatch):
    monkeypatch.setattr("fxquant.accel.compiler.BackwardKernel.patience", 1)
    fxquant.quantize(yolo(), smooth(16).split(4), progress=False)
    assert Kernel._work < 1


@given(st.sampled_from([0, 1, "same", "valid"]), st.integers(1, 3), st.integers(1, 2))
def test_a_bias_undoes_an_offset_wherever_the_layer_kind_says_so(padding, size, groups):
    conv = nn.Conv2d(4, 4, size, padding=padding, groups=groups, bias=False)
    y = conv(torch.ones(1, 4, 5, 5)) - conv.weight.sum((1, 2, 3)).view(-1, 1, 1)
    assert y.abs().max() < 1e-5 or not layer_kind(conv).sums_whole_windows
