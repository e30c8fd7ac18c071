"""Weights in blocks on ONNX Runtime and OpenVINO, whose files must compute the simulation in a plain session."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import fxquant
from fxquant.errors import ConfigError, VerificationError
from fxquant.runtime import load_runtime
from tests.helpers import calibrated, export, run, snr, train


def blocks(size, rounds_inputs=False, **scheme):
    inputs = {"a_qscheme": {"dynamic": True, "block_size": size}} if rounds_inputs else {"weight_only": True}
    return {"extra_qconfig_dict": {"w_qscheme": {"bit": 4, "block_size": size, **scheme}, **inputs}}


class Products(nn.Module):
    """Each spelling of a product, with short last blocks, odd numbers of blocks, and a layer that is called twice."""

    def __init__(self, traced=True):
        super().__init__()
        self.first, self.twice, self.traced = nn.Linear(75, 96), nn.Linear(96, 96, bias=False), traced
        self.matrix, self.shift = nn.Parameter(torch.randn(96, 40) / 10), nn.Parameter(torch.randn(40))
        self.last = nn.Linear(40, 7)

    def forward(self, x):
        x = x if self.traced or x.shape[-1] > 0 else -x
        x = self.twice(self.twice(self.first(x).tanh()))
        return self.last(torch.addmm(self.shift, x.flatten(0, 1), self.matrix, beta=0.5, alpha=2).tanh())


def in_plain_session(path, x):
    session = load_runtime("onnxruntime").InferenceSession(path)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@pytest.mark.parametrize(
    ("size", "rounds_inputs", "scheme", "traced"),
    [
        (32, False, {"symmetry": False}, True),
        (16, False, {"bit": 8}, False),
        (32, True, {}, False),
        (64, True, {"bit": 8, "symmetry": False}, True),
        (128, True, {"bit": 3, "symmetry": False}, True),
    ],
)
def test_a_plain_session_computes_the_simulation(size, rounds_inputs, scheme, traced, tmp_path):
    x = torch.randn(4, 9, 75)
    prepared = calibrated(Products(traced).eval(), "onnxruntime", blocks(size, rounds_inputs, **scheme), x)
    result = export(train(prepared, x), tmp_path, x, dynamic_axes={"x": [0, 1]})
    nodes = onnx.load(result.onnx).graph.node
    products = [node for node in nodes if node.op_type == "MatMulNBits"]
    assert len(products) == 5 and result.verification.weights == 4
    assert not {node.op_type for node in nodes} & {"MatMul", "Gemm", "QuantizeLinear", "DequantizeLinear"}
    assert [len(node.input) == 6 for node in products] == [True, False, False, False, True]
    for other in (torch.randn(1, 1, 75), torch.randn(3, 11, 75)):
        assert snr(prepared(other), in_plain_session(result.onnx, other)) > (60 if rounds_inputs else 100)
    layers = fxquant.create_runner(result.onnx).layers()
    assert {each.precision for each in layers if each.weighted} == {"int8" if scheme.get("bit") == 8 else "int4"}


@pytest.mark.parametrize("inputs", [{}, {"dynamic": True}, {"per_token": True}])
def test_other_grids_of_inputs_are_rounded_before_the_kernel(inputs, tmp_path):
    config, x = {"w_qscheme": {"bit": 4, "block_size": 32}, "a_qscheme": inputs}, torch.randn(4, 9, 75)
    prepared = calibrated(nn.Sequential(nn.Linear(75, 8)), "onnxruntime", {"extra_qconfig_dict": config}, x)
    assert snr(prepared(x), in_plain_session(export(prepared, tmp_path, x).onnx, x)) > 100


@pytest.mark.parametrize(("width", "scheme"), [(128, {}), (96, {"symmetry": False}), (75, {"bit": 8})])
def test_openvino_computes_the_simulation(width, scheme, tmp_path):
    model, x = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 32)), torch.randn(2, 9, width)
    prepared = calibrated(model, "openvino", blocks(32, **scheme), x)
    result = export(prepared, tmp_path, x)
    assert any("DYNAMIC_QUANTIZATION_GROUP_SIZE" in note for note in result.notes)
    for path in (result.onnx, result.deploy_model):
        assert snr(prepared(x), run(path, x, runtime="openvino")) > 100
        layers = fxquant.create_runner(path, "openvino").layers()
        assert [each.precision for each in layers if each.weighted] == [f"int{scheme.get('bit', 4)}"] * 2


def test_verification_finds_a_change(tmp_path):
    x = torch.randn(4, 75)
    prepared = calibrated(nn.Sequential(nn.Linear(75, 8)), "onnxruntime", blocks(32, True, symmetry=False), x)
    path = export(prepared, tmp_path, x).onnx
    original = path.read_bytes()
    changes = {"0.weight": "codes", "0.weight.scale": "scales", "0.weight.zero_point": "zero points"}
    for name, message in (changes | {"0.bias": "values differ", "accuracy_level": "accuracy level"}).items():
        model = onnx.load_from_string(original)
        for tensor in (each for each in model.graph.initializer if each.name == name):
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.roll(onnx.numpy_helper.to_array(tensor), 1), name))
        for attribute in (each for node in model.graph.node for each in node.attribute if each.name == name):
            attribute.i = 1
        onnx.save(model, path)
        with pytest.raises(VerificationError, match=message):
            fxquant.verify(prepared, path, x)


def test_a_block_size_without_a_kernel_is_refused():
    with pytest.raises(ConfigError, match=r"'block_size' to one of \(16, 32"):
        fxquant.prepare_by_platform(Products(), "onnxruntime", blocks(48))
