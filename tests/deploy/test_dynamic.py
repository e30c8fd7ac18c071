"""Dynamic scales, and the graph that ONNX Runtime makes of a transformer."""

import collections

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.errors import ConfigError, VerificationError
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.runtime import load_runtime
from fxquant.scheme import QuantizeScheme
from tests.deploy.sessions import assert_same, calibrated_on, deploy
from tests.helpers import assert_deploys, calibrated, export, run, snr, train

TENSOR, TOKEN = {"dynamic": True}, {"per_token": True}


def with_scheme(scheme, **more):
    return {"extra_qconfig_dict": {"a_qscheme": scheme, **more}}


def mlp():
    return nn.Sequential(
        nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32, bias=False), nn.Tanh(), nn.Linear(32, 8)
    ).eval()


def optimized(path):
    """The operators of a session with default options."""
    runtime = load_runtime("onnxruntime")
    options = runtime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    runtime.InferenceSession(path, options)
    return collections.Counter(node.op_type for node in onnx.load(f"{path}.optimized", "protobuf").graph.node)


@given(st.integers(0, 1000), st.floats(-8, 8), st.sampled_from([0, 1e-6, 1, 300]))
def test_a_tensor_is_rounded_as_the_runtime_rounds_it(seed, shift, size):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        g (float[a, b] x) => (float[a, b] y) {
            codes, scale, zero = DynamicQuantizeLinear(x)
            y = DequantizeLinear(codes, scale, zero)
        }""")
    x = (torch.randn(7, 33, generator=torch.Generator().manual_seed(seed)) + shift) * size
    grid = QuantizeScheme().updated(TENSOR).grid(torch.ones(1), torch.zeros(1), None)
    np.testing.assert_array_equal(fake_quantize(x, grid), fxquant.create_runner(model).run({"x": x.numpy()})["y"])


@pytest.mark.parametrize("shape", [(6, 32), (3, 5, 32)])
@pytest.mark.parametrize("scheme", [TENSOR, TOKEN])
def test_dynamic_layers_train_and_run_in_integers_far_beyond_the_calibration(scheme, shape, tmp_path):
    model, x = mlp(), torch.randn(shape)
    prepared = calibrated(model, "onnxruntime", with_scheme(scheme), x / 100)
    assert snr(model(x), prepared(x)) > 30
    before = prepared[0].weight.clone()
    assert not torch.equal(train(prepared, x)[0].weight, before)
    found = optimized(assert_deploys(prepared, tmp_path, x).onnx)
    assert found["DynamicQuantizeMatMul"] + found["MatMulIntegerToFloat"] == 3
    assert not found["MatMul"] and not found["DequantizeLinear"]


@pytest.mark.parametrize("weights", [{"bounded_pairs": False}, {"symmetry": False}, {"per_channel": False}, {"bit": 4}])
def test_integer_products_take_any_weights_on_any_runner(weights, tmp_path):
    x = torch.randn(3, 5, 32)
    config = with_scheme({}, w_qscheme=weights) | {"layers": {"2": {"a_qscheme": TOKEN}, "4": {"a_qscheme": TENSOR}}}
    prepared = calibrated(mlp(), "onnxruntime", config, x)
    result = assert_deploys(prepared, tmp_path, x)
    assert snr(prepared(x), run(result.onnx, x, runtime="openvino")) > 50


def test_a_token_does_not_depend_on_the_others():
    x = torch.randn(2, 5, 32)
    prepared, loud = calibrated(mlp(), "onnxruntime", with_scheme(TOKEN), x), x.clone()
    loud[:, 0], loud[:, 1] = 1000 * x[:, 0], 0
    assert snr(prepared(x)[:, 2:], prepared(loud)[:, 2:]) > 100
    assert prepared(loud).isfinite().all()


def test_blocks_export_for_a_runtime_without_a_kernel_for_them(tmp_path):
    x = torch.randn(3, 5, 32)
    config = with_scheme({"dynamic": True, "block_size": 16}, w_qscheme={"block_size": 16})
    assert_deploys(calibrated(mlp(), "QDQ", config, x), tmp_path, x)


def test_convolutions_keep_static_scales(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(4, 6, 3, padding=1), nn.ReLU(), nn.Linear(32, 8)), torch.randn(8, 4, 32)
    prepared = calibrated(model, "onnxruntime", with_scheme(TOKEN), x)
    schemes = [str(op.activation.scheme) for op in fxquant.get_plan(prepared).ops]
    assert schemes == ["uint8 asymmetric", "int8 dynamic per token"]
    assert_deploys(prepared, tmp_path, x)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("scheme", [TENSOR, TOKEN])
def test_torchs_own_exporters_write_dynamic_scales(scheme, dynamo, tmp_path):
    x = torch.randn(3, 5, 32)
    prepared = calibrated(mlp(), "onnxruntime", with_scheme(scheme), x).eval()
    torch.onnx.export(prepared, (x,), tmp_path / "own.onnx", dynamo=dynamo, verbose=False)
    session, other = load_runtime("onnxruntime").InferenceSession(tmp_path / "own.onnx"), 9 * torch.randn_like(x)
    (found,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    assert snr(prepared(other), torch.from_numpy(found)) > 80


def test_verification_finds_a_file_that_rounds_otherwise(tmp_path):
    x = torch.randn(3, 5, 32)
    prepared = calibrated(mlp(), "onnxruntime", with_scheme(TOKEN), x)
    graph = onnx.load(path := export(prepared, tmp_path, x).onnx)
    next(each for each in graph.graph.initializer if each.name == "largest_code").raw_data = np.float32(126).tobytes()
    onnx.save(graph, path)
    with pytest.raises(VerificationError, match="first at the layer '0'"):
        fxquant.verify(prepared, path, x)


@pytest.mark.parametrize(
    ("backend", "config", "message"),
    [
        ("tensorrt", with_scheme(TOKEN), "'dynamic' to False"),
        ("onnxruntime", with_scheme({"dynamic": True, "bit": 4}), "'bit' to 8"),
        ("onnxruntime", with_scheme({"dynamic": True, "block_size": 16}), "same blocks"),
        ("onnxruntime", with_scheme(TENSOR, a_fakequantize="PACTFakeQuantize"), "Leave a_fakequantize out"),
        ("QDQ", {"extra_qconfig_dict": {"w_qscheme": TOKEN | {"per_channel": False}}}, "are for activations"),
    ],
)
def test_what_no_runtime_computes_is_refused(backend, config, message):
    with pytest.raises(ConfigError, match=message):
        fxquant.prepare_by_platform(mlp(), backend, config)


def test_an_encoder_is_fused_fully_and_is_right_at_other_lengths(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 50}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes), add_pooling_layer=False)

    def batch(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(50, mask.shape), "attention_mask": mask}

    config = {"extra_quantizer_dict": {"exclude_attention": True}, "layers": {"*.1.*": {"a_qscheme": TENSOR}}}
    prepared = calibrated_on(model, example := batch(9, 5, 7), backend="onnxruntime", config=config)
    result = deploy(prepared, tmp_path, example, dynamic_axes={key: {0: "batch", 1: "length"} for key in example})
    found = optimized(result.onnx)
    assert found["DynamicQuantizeMatMul"] + found["MatMulIntegerToFloat"] == 12 and found["Attention"] == 2
    assert not any(found[each] for each in ("Mul", "MatMul", "Transpose", "Reshape", "SkipLayerNormalization"))
    assert found["Add"] <= 1  # Of the embeddings.
    other = batch(30, 2)
    assert_same(prepared(**other).last_hidden_state, run(result.onnx, *other.values()))


def test_rotary_embeddings_serve_a_whole_batch(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 50, "use_cache": False}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    example, config = {"input_ids": torch.randint(50, (3, 9))}, {"extra_quantizer_dict": {"exclude_attention": True}}
    prepared = calibrated_on(model, example, backend="onnxruntime", config=config)
    result = deploy(prepared, tmp_path, example, dynamic_axes={"input_ids": {0: "batch", 1: "length"}})
    assert_same(prepared(other := torch.randint(50, (5, 4))).last_hidden_state, run(result.onnx, other))


class Attention(nn.Module):
    def __init__(self, groups, **options):
        super().__init__()
        self.query, self.key, self.out = nn.Linear(16, 16), nn.Linear(16, 4 * groups), nn.Linear(16, 16)
        self.options = options

    def forward(self, x, memory, mask=None):
        query, key = (each.unflatten(-1, (-1, 4)).transpose(1, 2) for each in (self.query(x), self.key(memory)))
        y = F.scaled_dot_product_attention(query, key, key, mask, **self.options)
        return self.out(y.transpose(1, 2).flatten(2))


_BLIND = torch.tensor([[True] * 7, [False] * 7])[:, None, None]


@pytest.mark.parametrize(
    ("model", "rows", "mask", "operators"),
    [
        (Attention(2, enable_gqa=True, is_causal=True, scale=0.9), 2, None, 1),
        (Attention(4), 2, _BLIND, 1),
        (Attention(1), 2, torch.where(_BLIND, torch.randn(5, 7), torch.finfo().min), 1),
        (Attention(4), 2, torch.randn(4, 1, 7), 1),
        (Attention(4), 1, None, 0),  # The operator does not broadcast a batch.
    ],
)
def test_the_attention_operator_computes_what_torch_does(model, rows, mask, operators, tmp_path):
    call = {"x": torch.randn(2, 5, 16), "memory": torch.randn(rows, 7, 16)} | ({} if mask is None else {"mask": mask})
    config = {"extra_quantizer_dict": {"exclude_attention": True}}
    prepared = calibrated_on(model, call, backend="onnxruntime", config=config)
    result = deploy(prepared, tmp_path, call)
    assert optimized(result.onnx)["Attention"] == operators
    for runtime in ("onnxruntime", "openvino", *["tvm"] * (mask is _BLIND or bool(model.options))):  # TVM is slow.
        assert_same(prepared(**call), run(result.onnx, *call.values(), runtime=runtime))


def test_a_static_layer_without_a_bias_is_an_integer_product_too(tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 8, bias=False)),
        torch.randn(3, 5, 32),
    )
    path = assert_deploys(calibrated(model, "onnxruntime", None, x), tmp_path, x).onnx
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMulInteger") == 2
    assert not optimized(path)["MatMul"]
