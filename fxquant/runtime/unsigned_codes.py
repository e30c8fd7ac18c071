"""Writes the int8 codes of activations as uint8, which changes no value.

    DQ(Q(x, s, z), s, z)  =>  DQ(Q(x, s, z + 128), s, z + 128)

OpenVINO 2026.5 computes a wrong result from the int8 form where a residual sum enters a concatenation, as in YOLO.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.kinds import PRODUCTS
from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import constant, kind_of, operand, readers, weight_array

SHIFT = 128


class UnsignedCodesPass(NodePass):
    """Requires nothing. Weights stay as they are."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "QuantizeLinear")

    def rewrite(self, node: ir.Node) -> None:
        codes, users = node.outputs[0], readers(node.outputs[0])
        if weight_array(node.inputs[0]) is not None and not _is_constant_activation(node):
            raise Declined("it rounds a weight")
        if not _has_int8_zero_point(node):
            raise Declined("its zero point is not an int8 constant")
        if codes.is_graph_output() or not all(
            x.op_type == "DequantizeLinear" and _has_int8_zero_point(x) for x in users
        ):
            raise Declined("its codes are read by more than its own DQ nodes")
        for each in (node, *users):
            shifted = np.asarray(constant(zero_point := operand(each, 2)), np.int16) + SHIFT
            each.replace_input_with(2, self.editor.constant(f"{zero_point.name}_unsigned", shifted.astype(np.uint8)))
        node.attributes.pop("output_dtype", None)
        codes.dtype = ir.DataType.UINT8


def _is_constant_activation(node: ir.Node) -> bool:
    """Return whether a Q rounds a constant that products take as their first operand, as DETR's first queries are."""
    uses = [use for each in readers(node.outputs[0]) for use in each.outputs[0].uses()]
    is_first = bool(uses) and all(kind_of(reader) in PRODUCTS and index == 0 for reader, index in uses)
    return is_first and weight_array(node.inputs[0]) is not None


def _has_int8_zero_point(node: ir.Node) -> bool:
    zero_point = constant(node.inputs[2]) if len(node.inputs) > 2 else None
    return zero_point is not None and zero_point.dtype == np.int8
