"""Recurrent layers with integer weights, and ONNX Runtime's integer LSTM."""

import re

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import fxquant
from fxquant.errors import ExportError, VerificationError
from fxquant.runtime import create_runner
from tests.deploy.sessions import Session, assert_same, calibrated_on, deploy
from tests.deploy.test_embeddings import optimized, plan_of
from tests.helpers import assert_equals_float, flat, snr


class Wrapped(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, hidden=None):
        return self.rnn(x, hidden)


class Doubling(nn.LSTM):
    def forward(self, x, hidden):
        y, hidden = super().forward(x, hidden)
        return 2 * y, hidden


class WithHead(Wrapped):
    def __init__(self, rnn):
        super().__init__(rnn)
        self.head = nn.Linear(24 * (1 + rnn.bidirectional), 8)

    def forward(self, x):
        y, hidden = self.rnn(x, None)
        return y, hidden, self.head(y)


def prepared(rnn, backend="onnxruntime", wrapper=Wrapped, **entry):
    config = {"layers": {"rnn": {"recurrent": True} | entry}}
    return calibrated_on(wrapper(rnn), {"x": torch.randn(4, 4, 16)}, backend=backend, config=config)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_simulation_is_the_runtimes_integer_lstm(tmp_path):
    model = prepared(rnn := nn.LSTM(16, 24, 2, batch_first=True, bidirectional=True))
    assert_equals_float(Wrapped(rnn), model, torch.randn(2, 3, 16))
    assert plan_of(model, "rnn").activation.scheme.dynamic
    states = torch.randn(4, 3, 24), torch.randn(4, 3, 24)
    result = deploy(model, tmp_path, (torch.randn(3, 5, 16), states), dynamic_axes={"x": {1: "length"}}, proof=True)
    assert operators(result.onnx).count("DynamicQuantizeLSTM") == 2 and result.verification.weights == 4
    found = Session(result)(x=(x := torch.randn(3, 9, 16)), hidden_0=states[0], hidden_1=states[1])
    assert_same(model(x, states), found, 60)
    assert 30 < snr(rnn(x, states)[0], flat(found)[0]) < 50

    file = onnx.load(result.onnx)
    codes = next(each for each in file.graph.initializer if each.name == "rnn.weight_hh_l1.codes")
    codes.raw_data = bytes([codes.raw_data[0] ^ 1]) + codes.raw_data[1:]
    onnx.save(file, result.onnx)
    with pytest.raises(VerificationError, match=r"weight_hh_l1\.codes"):
        fxquant.verify(model, result, (x, states))


@pytest.mark.parametrize(
    ("build", "backend", "entry"),
    [
        (lambda: nn.GRU(16, 24, 2, bias=False, bidirectional=True), "onnxruntime", {"recurrent": {"symmetry": False}}),
        (lambda: Doubling(16, 24), "openvino", {}),
    ],
)
def test_weights_alone_are_expanded_once(build, backend, entry, tmp_path):
    pytest.importorskip(backend)
    model, x = prepared(rnn := build(), backend, WithHead, **entry), torch.randn(3, 5, 16)
    result = deploy(model, tmp_path, torch.randn(3, 5, 16), verify=backend == "onnxruntime")
    stored = [each for each in onnx.load(result.onnx).graph.initializer if each.name.endswith(".codes")]
    assert len(stored) == 2 * rnn.num_layers and "Cast" not in operators(optimized(result))
    found = create_runner(result.deploy_model or result.onnx, backend).run({"x": x.numpy()})
    assert_same(model(x)[:2], [torch.from_numpy(each) for each in found.values()][:-1], 80)
    assert 35 < snr(rnn(x, None)[0], model(x)[0]) < 70


@settings(max_examples=10)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_packed_sequences_are_as_in_float_and_so_are_gradients(lengths, both_ways, bias):
    torch.manual_seed(0)
    model = prepared(rnn := nn.LSTM(16, 8, 2, bias=bias, bidirectional=both_ways)).train()
    x, results = pack_sequence([torch.randn(n, 16) for n in lengths], enforce_sorted=False), []
    for each in (rnn.train(), model.rnn):
        y, (h, c) = each(x)
        (y.data.square().sum() + c.sum()).backward()
        results.append([torch.cat(unpack_sequence(y)), h, c, each.weight_ih_l0.grad])
    assert_same(*results, 25)
    assert not torch.equal(results[0][0], results[1][0])


def test_the_report_of_a_model_with_no_other_layer_counts_its_lstm(tmp_path):
    model, x = prepared(rnn := nn.LSTM(16, 8)), torch.randn(4, 4, 16)
    text = str(fxquant.report(Wrapped(rnn), model, [x], tmp_path / "report.html", progress=False))
    assert re.search(r"Quantized work +100", text)


def test_what_cannot_be_written_is_named(tmp_path):
    class Packing(Wrapped):
        def forward(self, x):
            return self.rnn(pack_sequence(list(x)))[1]

    projecting, config = Wrapped(nn.LSTM(16, 8, proj_size=4)), {"extra_qconfig_dict": {"recurrent": True}}
    assert "projection" in plan_of(fxquant.prepare_by_platform(projecting, "onnxruntime", config), "rnn").reason
    assert plan_of(prepared(nn.LSTM(16, 8), weight_only=True), "rnn").activation is None
    model = fxquant.quantize(Packing(nn.LSTM(16, 32)), [x := torch.randn(4, 4, 16)], "onnxruntime", progress=False)
    assert not plan_of(model, "rnn").reason
    with pytest.raises(ExportError, match="packed sequence"):
        deploy(model, tmp_path, x)
