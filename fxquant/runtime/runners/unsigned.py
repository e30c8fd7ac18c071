"""Stores the second operand of a MatMul of two activations as uint8.

    DQ(Q(x, s, z), s, z) = DQ(Q(x, s, z + 128), s, z + 128)      for z in int8, and z + 128 in uint8

On x86 without VNNI, ONNX Runtime's uint8 * int8 products saturate. Its own remedy covers only constant operands.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import RESHAPING
from fxquant.runtime.queries import operand, producer


class UnsignedProductsPass(NodePass):
    """Moves the zero point of each int8 activation that a MatMul takes second. No dequantized value changes."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        sources = (producer(node.inputs[1], RESHAPING) for node in graph if node.op_type == "MatMul")
        pairs = (producer(node.inputs[0]) for node in sources if node and node.op_type == "DequantizeLinear")
        return dict.fromkeys(node for node in pairs if node and node.op_type == "QuantizeLinear")

    def rewrite(self, node: ir.Node) -> None:
        codes, zero_point = node.outputs[0], node.inputs[2] if len(node.inputs) > 2 else None
        if operand(node).const_value is not None:
            raise Declined("it rounds a weight")
        if zero_point is None or zero_point.const_value is None or zero_point.dtype != ir.DataType.INT8:
            raise Declined("its zero point is not an int8 constant")
        readers = codes.consumers()
        if codes.is_graph_output() or any(
            each.op_type != "DequantizeLinear" or tuple(each.inputs[2:]) != (zero_point,) for each in readers
        ):
            raise Declined("its codes are read by more than its own DQ nodes")
        moved = (zero_point.const_value.numpy().astype(np.int16) + 128).astype(np.uint8)
        unsigned = self.editor.constant(f"{zero_point.name}/unsigned", moved)
        for each in (node, *readers):
            each.replace_input_with(2, unsigned)
        codes.type = None
