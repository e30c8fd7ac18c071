"""Quantized embeddings: what is simulated, what trains, and what the file holds."""

import copy
import pickle
import re

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.errors import ConfigError, VerificationError
from fxquant.nn.ranges import quantizers
from fxquant.runtime import create_runner, load_runtime
from tests.deploy.sessions import Session, assert_same, calibrated_on, deploy
from tests.helpers import assert_equals_float, snr

ROWS, WIDTH = 200, 96
AXES = {"ids": {0: "batch", 1: "length"}}


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3.0


class Positions(nn.Embedding):
    def forward(self, ids):
        return self.weight[2 : 2 + ids.shape[1]]


class Net(nn.Module):
    def __init__(self, table=None, head="own"):
        super().__init__()
        self.table, self.mix, self.form = table or nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, WIDTH), head
        if head in ("own", "tied"):
            self.head = nn.Linear(WIDTH, ROWS if head == "tied" else 8)
        if head == "tied":
            self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.mix(self.table(ids))
        if self.form == "linear":
            return F.linear(x, self.table.weight)
        return x @ self.table.weight.T if self.form == "matmul" else self.head(x)


class Untraced(Net):
    def forward(self, ids, *others):
        return super().forward(ids)


def tokens(*shape):
    return torch.randint(ROWS, shape or (8, 12))


def prepared(model, scheme=True, backend="onnxruntime", layers=None, **qconfig):
    config = {"extra_qconfig_dict": {"embeddings": scheme, **qconfig}, "layers": layers}
    return calibrated_on(model, {"ids": tokens()}, backend=backend, config=config)


def plan_of(model, name="table"):
    return next(op for op in fxquant.get_plan(model).ops if op.name == name)


def tables_in(path):
    """Return the bytes of each initializer that is about as large as the table."""
    graph = onnx.load(path).graph
    constants = (node.attribute[0].t for node in graph.node if node.op_type == "Constant" and node.attribute[0].t.dims)
    arrays = map(onnx.numpy_helper.to_array, (*graph.initializer, *constants))
    return [each.nbytes for each in arrays if ROWS in each.shape and each.size >= ROWS * WIDTH // 2]


def optimized(result):
    runtime = load_runtime("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(path := result.onnx.with_name("optimized"))
    runtime.InferenceSession(result.onnx, options)
    return path


@pytest.mark.parametrize(("scheme", "size"), [(True, 1), ({"bit": 4}, 0.5)])
def test_the_runtime_keeps_the_table_in_integers(scheme, size, tmp_path):
    model = prepared(Net(Scaled(ROWS, WIDTH)), scheme)
    result = deploy(model, tmp_path, tokens(2, 5), dynamic_axes=AXES)
    assert tables_in(result.onnx) == tables_in(optimized(result)) == [size * ROWS * WIDTH]
    assert_same(model(ids := tokens(3, 17)), Session(result)(ids=ids), 40)


def test_openvino_agrees(tmp_path):
    pytest.importorskip("openvino")
    model = prepared(Net(), {"bit": 4}, "openvino")
    result = deploy(model, tmp_path, ids := tokens(3, 7), verify=False)
    for path in (result.onnx, result.deploy_model):
        (found,) = create_runner(path, "openvino").run({"ids": ids.numpy()}).values()
        assert snr(model(ids), torch.from_numpy(found)) > 40


@pytest.mark.parametrize(("cls", "head"), [(Untraced, "tied"), (Net, "matmul"), (Untraced, "linear")], ids=str)
def test_a_tied_table_is_stored_once_though_its_head_is_smoothed(cls, head, tmp_path):
    model = prepared(cls(head=head))
    model.table.head().source.add_smoothing_scale(torch.rand(WIDTH) / 2 + 0.5)
    assert plan_of(model).note.startswith("reads the codes of")
    assert 35 < snr(model.table.weight, model.table(torch.arange(ROWS))) < 60
    result = deploy(model, tmp_path, tokens(2, 5))
    assert tables_in(result.onnx) == [ROWS * WIDTH]
    assert set(tables_in(optimized(result))) == {ROWS * WIDTH}
    products = [x.op_type for x in onnx.load(optimized(result)).graph.node if re.search("MatMul|Gemm", x.op_type)]
    assert len(products) == 2 and all("Integer" in each or each.startswith("Q") for each in products)


def test_a_table_shares_the_blocks_of_its_head(tmp_path):
    model = prepared(Net(head="tied"), w_qscheme={"bit": 4, "block_size": 64, "symmetry": False}, weight_only=True)
    result = deploy(model, tmp_path, tokens(2, 5))
    assert tables_in(result.onnx) == [ROWS * 64]  # The second block of each row is half empty.
    assert [x.op_type for x in onnx.load(optimized(result)).graph.node].count("MatMulNBits") == 2


def test_a_table_that_causes_most_of_a_large_error_stays_in_float():
    net, batches = Net().eval(), [tokens() for _ in range(4)]
    net.table.weight.data[:, 0], net.mix.weight.data[:, 0] = 300, 0
    config = {"extra_qconfig_dict": {"weight_only": True}}
    model = fxquant.quantize(net, batches, "onnxruntime", config, progress=False)
    assert "most of the model's error" in plan_of(model).reason and snr(net(batches[0]), model(batches[0])) > 30

    config["extra_qconfig_dict"]["embeddings"] = True  # What the user asks for gives way only to a metric.
    assert not plan_of(fxquant.quantize(net, batches, "onnxruntime", config, progress=False)).reason
    options = {"evaluate": lambda each: min(30, snr(net(batches[0]), each(batches[0]))), "max_drop": 1}
    model = fxquant.quantize(net, batches, "onnxruntime", config, progress=False, **options)
    assert [op.name for op in fxquant.get_plan(model).float_ops] == ["table"]


@settings(max_examples=10)
@given(
    st.sampled_from([{}, {"per_channel": False}, {"symmetry": False}, {"bit": 4, "block_size": 32}]),
    st.sampled_from(["MinMaxObserver", "MSEObserver"]),
    st.booleans(),
    st.lists(st.integers(0, ROWS - 1), max_size=9),
)
def test_rounding_some_rows_equals_rounding_all(scheme, observer, tied, rows):
    net = Net(head="tied" if tied else "own")
    own = {key: x for key, x in scheme.items() if key != "per_channel"} or True
    model = prepared(net, own, "academic_nlp", w_qscheme={"per_channel": True} | scheme, w_observer=observer)
    ids = torch.tensor(rows, dtype=torch.int64)
    assert (model.table.head() is not None) == tied
    assert torch.equal(model.table(ids), model.table.stored().values(ids))


def test_only_the_rows_that_are_looked_up_are_rounded():
    for head in ("own", "tied"):
        table = prepared(Net(head=head)).table
        with torch.profiler.profile(record_shapes=True) as profile:
            table(tokens(1, 3))
        whole = {each.name for each in profile.events() if [ROWS, WIDTH] in each.input_shapes}
        assert "aten::embedding" in whole and whole.isdisjoint({"aten::div", "aten::amax", "aten::round_"})


def test_a_table_that_is_sliced_by_its_own_code_is_quantized(tmp_path):
    class Speech(Net):
        def __init__(self):
            super().__init__()
            self.positions, self.read = Positions(ROWS, WIDTH), nn.Embedding(ROWS + 1, WIDTH)

        def forward(self, ids):
            return self.head(self.table(ids) + self.positions(ids) + self.read.weight[: ids.shape[1]])

    model = prepared(net := Speech(), weight_only=True)
    assert_equals_float(net, model, tokens())
    assert not plan_of(model, "positions").reason and "read its weight" in plan_of(model, "read").reason
    result = deploy(model, tmp_path, tokens(2, 5), dynamic_axes=AXES)
    assert tables_in(result.onnx) == [ROWS * WIDTH] * 2
    assert_same(model(ids := tokens(1, 30)), Session(result)(ids=ids))


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"sparse": True}, {"scale_grad_by_freq": True}])
def test_the_gradient_is_that_of_the_float_table(options):
    net = Net(nn.Embedding(ROWS, WIDTH, **options))
    model, ids, outer = prepared(net).train(), torch.tensor([[1, 5, 5, 7]]), torch.randn(1, 4, WIDTH)
    for each in (net, model):
        each.table(ids).backward(outer)
    assert model.table.weight.grad.is_sparse == net.table.weight.grad.is_sparse
    assert torch.equal(model.table.weight.grad.to_dense(), net.table.weight.grad.to_dense())


@pytest.mark.parametrize(
    ("net", "options", "reason"),
    [
        (lambda: Net(nn.Embedding(ROWS, WIDTH, max_norm=1.0)), {}, "max_norm"),
        (Net, {"layers": {"table": {"embeddings": False}}}, "does not set"),
        (Net, {"layers": {nn.Embedding: {"exclude": "it matters"}}}, "it matters"),
        (lambda: Net(head="tied"), {"layers": {"head": {"exclude": True}}}, "tied to 'head'"),
    ],
)
def test_the_plan_says_why_a_table_stays_in_float(net, options, reason):
    model = prepared(net(), **options)
    assert reason in plan_of(model).reason and not quantizers(model.table)


def test_quantize_chooses_tables_and_preparing_does_not(tmp_path):
    net = Net(head="tied").eval()
    net.types = nn.Embedding(2, WIDTH)
    model = fxquant.quantize(net, [tokens() for _ in range(4)], "onnxruntime", progress=False)
    assert plan_of(model).weight.scheme.bit == 8 and "fewer than" in plan_of(model, "types").reason
    fxquant.save(model, tmp_path / "model.pt")
    ids = tokens()
    for other in (fxquant.load(net, tmp_path / "model.pt"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(ids), model(ids))
    assert not quantizers(fxquant.prepare_by_platform(net, "onnxruntime").table)
    assert plan_of(fxquant.quantize(net, [tokens()], "tensorrt", progress=False)).reason


@pytest.mark.parametrize(
    ("backend", "setting"),
    [("tensorrt", True), ("onnxruntime", {"bit": 12}), ("onnxruntime", 8), ("openvino", {"b": 1})],
)
def test_bad_settings_are_refused(backend, setting):
    with pytest.raises(ConfigError, match="embeddings"):
        prepared(Net(), setting, backend)


def test_a_new_table_is_quantized():
    model = prepared(Net())
    model.table = nn.Embedding(2 * ROWS, WIDTH)
    model(tokens())
    assert not plan_of(model).reason and not torch.equal(model.table(torch.arange(5)), model.table.weight[:5])


def test_verification_finds_a_wrong_row_that_the_example_lacks(tmp_path):
    model, ids = prepared(Net()), torch.tensor([[1, 2, 3]])
    file = onnx.load(path := deploy(model, tmp_path, ids).onnx)
    stored = next(each for each in file.graph.initializer if each.name == "table.codes")
    codes = np.array(onnx.numpy_helper.to_array(stored))
    codes[150, 7] ^= 1
    stored.raw_data = codes.tobytes()
    onnx.save(file, path)
    with pytest.raises(VerificationError, match="row 150 of the table 'table'"):
        fxquant.verify(model, path, ids)


@pytest.mark.parametrize("dynamo", [True, False])
def test_torchs_own_exporters_store_codes(dynamo, tmp_path):
    model, ids = prepared(Net(), weight_only=True), tokens(2, 5)
    torch.onnx.export(model, (ids,), path := tmp_path / "own.onnx", dynamo=dynamo, input_names=["ids"])
    assert tables_in(path) == [ROWS * WIDTH]
    (found,) = create_runner(path).run({"ids": ids.numpy()}).values()
    assert snr(model(ids), torch.from_numpy(found)) > 60
