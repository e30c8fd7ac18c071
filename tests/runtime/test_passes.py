"""The table of operators, the runners' passes, and the whole package in a process that cannot import torch."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import fxquant
from fxquant.kinds import Kind
from fxquant.runtime import create_runner
from fxquant.runtime.operators import kind_of
from fxquant.runtime.runners.x86_passes import UnshareWeightsPass, UnsignedProductsPass
from fxquant.runtime.unsigned_codes import UnsignedCodesPass
from tests.runtime.graphs import model, normal, qdq, save

SQUARE = "(float[4,4] x) => (float[4,4] y)"
CONSTANTS = {"s": np.float32(0.1), "z": np.int8(3), "u": np.uint8(3), "w": normal(4, 4), "k": np.eye(4, dtype=np.int8)}


def test_kinds():
    body = 'a = Resize(x) b = Resize<mode="linear">(x) c = Gather(x, z) d = custom.Conv(x) y = Exp(x)'
    kinds = map(kind_of, ir.from_proto(model(SQUARE, body, **CONSTANTS)).graph)
    assert list(kinds) == [Kind.UPSAMPLE, Kind.RESIZE, Kind.SELECT, None, None]


def apply(rewrite, body):
    """Return the pass's result, once it is known that no value has changed."""
    proto, feed = model(SQUARE, body, **CONSTANTS), {"x": normal(4, 4)}
    before = create_runner(proto, optimize=False).run(feed)["y"]
    result = rewrite(ir.from_proto(proto))
    np.testing.assert_array_equal(create_runner(ir.to_proto(result.model), optimize=False).run(feed)["y"], before)
    return result


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{qdq('x')} t = Transpose(x_d) y = MatMul(x_d, t)", None),
        (f"{qdq('w')} y = MatMul(x, w_d)", "rounds a weight"),
        (f"{qdq('x', zero='u')} y = MatMul(x, x_d)", "not an int8 constant"),
        (f"{qdq('x')} c = Cast<to=1>(x_q) y = MatMul(c, x_d)", "read by more"),
    ],
)
def test_only_int8_activations_become_unsigned(body, reason):
    result = apply(unsigned := UnsignedProductsPass(), body)
    assert result.modified == (reason is None)
    assert all(reason in each for each in unsigned.declined.values())


def test_two_products_of_one_computed_constant_load_on_any_cpu():
    weights = f"{qdq('a', zero='za', scale='sa')} {qdq('b', zero='zb', scale='sb')}"
    body = f"c = Add(a, w) {qdq('c')} {weights} m = MatMul(c_d, a_d) n = MatMul(c_d, b_d) y = Sum(m, n, x)"
    own = {"a": np.full((4, 4), 12.7, np.float32), "b": np.full((4, 4), 9, np.float32)}
    own |= {"sa": np.float32(0.1), "sb": np.float32(0.11)}
    proto, feed = model(SQUARE, body, **CONSTANTS, **own, za=np.int8(0), zb=np.int8(0)), {"x": normal(4, 4)}
    expected = create_runner(proto, optimize=False).run(feed)["y"]
    np.testing.assert_allclose(create_runner(proto).run(feed)["y"], expected, rtol=1e-4, atol=1e-3)


def test_a_constant_first_operand_becomes_unsigned():
    body = "q = QuantizeLinear(w, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, x)"
    graph = apply(UnsignedCodesPass(), body).model.graph
    assert graph[0].inputs[2].dtype == ir.DataType.UINT8


@pytest.mark.parametrize(
    ("body", "shared"),
    [
        ("d = DequantizeLinear(k, s, z) m = MatMul(x, d) y = MatMul(m, d)", True),
        ("d = DequantizeLinear(k, s, z) y = MatMul(x, d)", False),
        ("m = MatMul(x, w) y = MatMul(m, w)", False),
    ],
)
def test_only_shared_int8_constants_are_copied(body, shared):
    result = apply(UnshareWeightsPass(), body)
    constants = result.model.graph.initializers.values()
    assert result.modified == shared
    assert all(len(each.uses()) <= 1 for each in constants if each.dtype == ir.DataType.INT8)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["onnxscript"] = None
from pathlib import Path
import numpy as np
from fxquant import runtime

Path("table").write_text(runtime.format_clip_ranges({"x": 0.1, "y": 0.1}))
for each in runtime.replay_table("m.onnx", "table").model, runtime.table_to_qdq("m.onnx", "table", "q.onnx").path:
    runtime.create_runner(each).run({"x": np.ones((4, 4), np.float32)})
"""


def test_the_runtime_needs_neither_torch_nor_onnxscript(tmp_path):
    save(model(SQUARE, "y = MatMul(x, w)", w=normal(4, 4)), tmp_path / "m.onnx")
    calls = {
        "tensorrt_rtx": "runtime.build_engine('m.onnx', 'm.engine', table='table', library='tensorrt_rtx')",
        "tvm": "runtime.compile_aot('q.onnx', 'dist')",
    }
    script = "\n".join([WITHOUT_TORCH, *(call for extra, call in calls.items() if importlib.util.find_spec(extra))])
    environment = os.environ | {"PYTHONPATH": str(Path(fxquant.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
