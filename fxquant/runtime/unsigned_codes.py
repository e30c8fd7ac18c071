"""Writes the int8 codes of activations as uint8, which changes no value.

    DQ(Q(x, s, z), s, z)  =>  DQ(Q(x, s, z + 128), s, z + 128)

OpenVINO 2026.5 computes a wrong result from the int8 form where a residual sum enters a concatenation, as in YOLO.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import constant, operand, readers, weight_array

SHIFT = 128


class UnsignedCodesPass(NodePass):
    """Requires nothing. Pairs whose codes are read by anything but a DequantizeLinear are left."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        found = (node for node in graph if node.op_type == "QuantizeLinear" and _has_int8_zero_point(node))
        return (node for node in found if weight_array(node.inputs[0]) is None)

    def rewrite(self, node: ir.Node) -> None:
        codes, users = node.outputs[0], readers(node.outputs[0])
        if codes.is_graph_output() or not all(
            x.op_type == "DequantizeLinear" and _has_int8_zero_point(x) for x in users
        ):
            raise Declined("its codes are not only dequantized")
        for each in (node, *users):
            shifted = np.asarray(constant(zero_point := operand(each, 2)), np.int16) + SHIFT
            each.replace_input_with(2, self.editor.constant(f"{zero_point.name}_unsigned", shifted.astype(np.uint8)))
        node.attributes.pop("output_dtype", None)
        codes.dtype = ir.DataType.UINT8


def _has_int8_zero_point(node: ir.Node) -> bool:
    zero_point = constant(node.inputs[2]) if len(node.inputs) > 2 else None
    return zero_point is not None and zero_point.dtype == np.int8
