"""Writes matrix products so that ONNX Runtime makes one kernel of each, with its scales and its bias.

    (DQ(x) * s) W, with a scale s for each token  =>  (DQ(x) W) * s
    DQ(x, a) DQ(w, b) + bias                       =>  Cast(MatMulInteger(x, w)) * (a * b) + bias

From the Q/DQ form the runtime would compute in float if a is dynamic, and else add the bias in a pass of its own, or
not fuse at all. It fuses only while it sees a * b, so a constant a is written as DQ(1, a), which it does
not fold. All these operators are standard ONNX.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.deploy.passes.dynamic import TOKEN_SCALE, UNROUNDED, keep_unrounded
from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import constant, is_dequantize, is_quantize, operand, producer, readers

ONE = "code_one"
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


class IntegerProductsPass(NodePass):
    """Requires a Q/DQ graph that holds the codes of its weights. No value changes, but for float rounding."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type in ("MatMul", "Gemm") and not node.domain)

    def rewrite(self, node: ir.Node) -> None:
        weight, is_transposed = _weight_of(node)
        source = producer(operand(node))
        if source is not None and source.op_type == "Mul" and TOKEN_SCALE in str(operand(source, 1).name):
            self._scale_result(self._as_matmul(node), source)
            return
        if source is None or not is_dequantize(source) or operand(source, 2).dtype != ir.DataType.UINT8:
            raise Declined("its input is not uint8")
        if (scale := constant(source.inputs[1])) is not None:
            self._prepare_static(node, source, scale)
        self._multiply_codes(self._as_matmul(node), source, weight, is_transposed)

    def _prepare_static(self, product: ir.Node, source: ir.Node, scale: np.ndarray) -> None:
        """Let the runtime fold the bias to a constant, or decline a product that it fuses as it is."""
        rounding, after = producer(source.inputs[0]), readers(product.outputs[0])
        if product.op_type == "Gemm" or scale.ndim or any(map(is_quantize, after)):
            raise Declined("the runtime has one kernel for it")
        if rounding is None or not is_quantize(rounding):
            raise Declined("its input is not quantized here")
        add = after[0] if len(after) == 1 and after[0].op_type == "Add" else None
        bias = producer(add.inputs[1]) if add else None
        if add and bias and is_dequantize(bias) and operand(bias).dtype == ir.DataType.INT32:
            name = operand(bias).name
            whole = self.editor.add(add, f"{name}_float", "Cast", operand(bias), to=ir.DataType.FLOAT)
            add.replace_input_with(1, self.editor.add(add, f"{name}_scaled", "Mul", whole, operand(bias, 1)))
        if not str(operand(rounding).name).endswith(UNROUNDED):
            keep_unrounded(self.editor, rounding, str(rounding.outputs[0].name).removesuffix("_quantized"))

    def _multiply_codes(self, product: ir.Node, source: ir.Node, weight: ir.Node, is_transposed: bool) -> None:
        editor, name = self.editor, product.outputs[0].name
        (x, scale, zero_point), codes = (operand(source, i) for i in range(3)), operand(weight)
        if is_transposed:
            codes = editor.add(product, f"{codes.name}_transposed", "Transpose", codes)
        if constant(scale) is not None:
            scale = editor.add(product, f"{name}_step", "DequantizeLinear", editor.constant(ONE, np.uint8(1)), scale)
        offsets = [operand(weight, 2)] if np.any(constant(weight.inputs[2])) else []
        sums = editor.add(product, f"{name}_sums", "MatMulInteger", x, codes, zero_point, *offsets)
        sums = editor.add(product, f"{name}_float", "Cast", sums, to=ir.DataType.FLOAT)
        steps = editor.add(product, f"{name}_steps", "Mul", scale, operand(weight, 1))
        editor.replace(product, editor.add(product, f"{name}_scaled", "Mul", sums, steps))

    def _scale_result(self, product: ir.Node, scaling: ir.Node) -> None:
        editor, name = self.editor, product.outputs[0].name
        steps = editor.add(product, f"{name}_in_steps", "MatMul", operand(scaling), operand(product, 1))
        editor.replace(product, editor.add(product, f"{name}_scaled", "Mul", steps, operand(scaling, 1)))

    def _as_matmul(self, node: ir.Node) -> ir.Node:
        """Return the product as a MatMul. A Gemm's bias becomes an Add."""
        if node.op_type == "MatMul":
            return node
        editor, result, weight = self.editor, node.outputs[0], operand(node, 1)
        if node.attributes.get_int("transB"):
            weight = editor.add(node, f"{weight.name}_transposed", "Transpose", weight, perm=[1, 0])
        y = editor.add(node, f"{result.name}_product", "MatMul", operand(node), weight)
        y.type, y.shape, product = result.type, result.shape, y.producer()
        has_bias = any(node.inputs[2:])
        editor.replace(node, editor.add(node, f"{result.name}_biased", "Add", y, operand(node, 2)) if has_bias else y)
        assert product is not None
        return product


def _weight_of(product: ir.Node) -> tuple[ir.Node, bool]:
    """Return the DQ of a product's matrix of 8-bit codes, and whether it holds [outputs, inputs]. Else decline."""
    attributes = product.attributes
    if attributes.get_int("transA") or {attributes.get_float(name, 1.0) for name in ("alpha", "beta")} != {1}:
        raise Declined("it is no plain product")
    node, is_transposed = producer(product.inputs[1]), bool(attributes.get_int("transB"))
    if node is not None and node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0):
        node, is_transposed = producer(node.inputs[0]), not is_transposed
    if node is None or not is_dequantize(node) or node.attributes.get_int("block_size"):
        raise Declined("it has no quantized weight")
    codes, scale = operand(node), constant(node.inputs[1])
    if not codes.is_initializer() or codes.dtype not in _BYTES or len(codes.shape or ()) != 2 or scale is None:
        raise Declined("its weight is no matrix of 8-bit codes")
    if scale.ndim and node.attributes.get_int("axis", 1) != 1 - is_transposed:
        raise Declined("its weight's scales are not those of its outputs")
    return node, is_transposed
