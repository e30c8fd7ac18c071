"""Tells whether integer products saturate: without VNNI, x86 adds pairs of uint8 * int8 products in 16 bits."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.operators import RESHAPING, kind_of, producer, weight_array

_FUSED = re.compile("QLinear(Conv|MatMul)|QGemm|QAttention|Integer|DynamicQuantize")
_WEIGHT_INPUT = {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulInteger": 1, "MatMulIntegerToFloat": 1}


def saturates(run: Callable[[onnx.ModelProto, dict[str, np.ndarray]], np.ndarray]) -> bool:
    """Return whether ``run(model, feed)`` gets a convolution of the largest codes wrong on this CPU."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        trial (float[1, 32, 4, 4] x) => (float[1, 32, 4, 4] y)
        <float one = {1}, float step = {8160}, uint8 zero = {0}> {
            codes = QuantizeLinear(x, one, zero)
            rounded = DequantizeLinear(codes, one, zero)
            weight = DequantizeLinear(w, one)
            sums = Conv(rounded, weight)
            result = QuantizeLinear(sums, step, zero)
            y = DequantizeLinear(result, step, zero)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((32, 32, 1, 1), 127, np.int8), "w"))
    return not np.allclose(run(model, {"x": np.full((1, 32, 4, 4), 255, np.float32)}), 32 * 127 * 255, rtol=1e-3)


def has_wide_products(model: ir.Model) -> bool:
    """Return whether the second operand of some product has codes beyond -64..64."""
    for node in model.graph.all_nodes():
        operand = _dequantized(node.inputs[1]) if kind_of(node) in PRODUCTS else None
        if _FUSED.search(node.op_type) or (operand is not None and not _fits_7_bits(operand.codes)):
            return True
    return False


def has_saturating_pairs(model: ir.Model) -> bool:
    """Return whether two int8 weights that ONNX Runtime multiplies and adds in one step may sum to more than 128."""
    return any(_may_saturate(node) for node in model.graph.all_nodes())


class _Operand(NamedTuple):
    """The integers of a product's second operand. ``codes`` is None if they are not known before the model runs."""

    codes: np.ndarray | None
    unsigned: bool
    reshaped: bool = False  # Whether the product reads them in another layout than that of ``codes``.


def _fits_7_bits(codes: np.ndarray | None) -> bool:
    return codes is not None and bool(codes.min(initial=0) >= -64 and codes.max(initial=0) <= 64)


def _may_saturate(node: ir.Node) -> bool:
    operand: _Operand | None
    if node.op_type in _WEIGHT_INPUT and (weight := node.inputs[_WEIGHT_INPUT[node.op_type]]) is not None:
        operand = _Operand(weight_array(weight), weight.dtype == ir.DataType.UINT8)
    elif kind_of(node) in PRODUCTS - {Kind.DECONV}:
        operand = _dequantized(node.inputs[1])
    else:
        return bool(_FUSED.search(node.op_type))
    if operand is None or operand.unsigned or _fits_7_bits(codes := operand.codes):
        return False
    if codes is None or operand.reshaped:
        return True
    if "Conv" in node.op_type:
        if codes.shape[:2] == (node.attributes.get_int("group", 1), 1):  # Depthwise kernels widen each product.
            return False
        rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1)
    else:
        rows = codes if codes.ndim < 2 or node.attributes.get_int("transB") else codes.swapaxes(-1, -2)
    sums = np.add(rows[..., :-1:2], rows[..., 1::2], dtype=np.int16)
    return bool(np.abs(sums).max(initial=0) > 128)


def _dequantized(value: ir.Value | None) -> _Operand | None:
    """Return the integers that ``value`` is made of, or None if it is not quantized."""
    node = producer(value)
    if node is not None and kind_of(node) in RESHAPING:
        operand = _dequantized(node.inputs[0])
        if operand is None or operand.codes is None or node.op_type == "Identity":
            return operand
        if node.op_type == "Transpose" and not operand.reshaped:
            return operand._replace(codes=operand.codes.transpose(node.attributes.get_ints("perm")))
        return operand._replace(reshaped=True)
    if node is None or node.op_type not in ("DequantizeLinear", "FakeQuantize") or node.inputs[0] is None:
        return None
    unsigned = any(each is not None and each.dtype == ir.DataType.UINT8 for each in node.inputs)
    source = node.inputs[0].producer()
    return _Operand(_codes(source if source is not None and source.op_type == "QuantizeLinear" else node), unsigned)


def _codes(node: ir.Node) -> np.ndarray | None:
    """Return the integers that a node reads or rounds to, if they are constant."""
    stored, first, second = ([weight_array(each) for each in node.inputs] + [None])[:3]
    if stored is None or first is None or node.op_type == "DequantizeLinear":
        return stored if stored is not None and stored.dtype.kind in "iu" else None
    if node.op_type == "FakeQuantize":
        levels = node.attributes.get_int("levels", 0)
        return None if second is None else np.rint(stored / (second - first) * (levels - 1)).astype(np.int32)
    if first.ndim > 1 or (second is not None and second.any()):
        return None
    shape = [1] * stored.ndim
    if first.size > 1:
        shape[node.attributes.get_int("axis", 1)] = -1
    return np.rint(stored.astype(np.float32) / first.reshape(shape)).clip(-128, 127).astype(np.int8)
