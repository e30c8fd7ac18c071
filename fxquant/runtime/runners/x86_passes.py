"""Rewrites that ONNX Runtime needs on x86 without VNNI, where its uint8 * int8 products saturate."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import RESHAPING, constant, producer, weight_array
from fxquant.runtime.unsigned_codes import SHIFT, UnsignedCodesPass

_WEIGHT_OPS = ("DequantizeLinear", "QuantizeLinear", "Identity", "Constant")


class UnsignedProductsPass(UnsignedCodesPass):
    """Stores as uint8 each int8 activation that a MatMul takes second. The runtime does so only for constants."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        sources = (producer(node.inputs[1], RESHAPING) for node in graph if node.op_type == "MatMul")
        pairs = {producer(node.inputs[0]) for node in sources if node and node.op_type == "DequantizeLinear"}
        return (node for node in super().select(graph) if node in pairs)


class UnsignedWeightsPass(NodePass):
    """MatMulInteger(x, w, a, b) => MatMulInteger(x, w + 128, a, b + 128) in uint8, whose products do not saturate."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "MatMulInteger")

    def rewrite(self, node: ir.Node) -> None:
        node.resize_inputs(4)
        codes, zero_point = weight_array(node.inputs[1]), constant(node.inputs[3]) if node.inputs[3] else np.int8(0)
        if codes is None or zero_point is None or codes.dtype != np.int8:
            raise Declined("it has no constant int8 weight")
        for index, array in ((1, codes), (3, zero_point)):
            shifted = (array.astype(np.int16) + SHIFT).astype(np.uint8)
            node.replace_input_with(index, self.editor.constant(f"{node.outputs[0].name}.unsigned{index}", shifted))


class UnshareWeightsPass(NodePass):
    """Ensures that each int8 weight, and each Q or DQ node of constants, has one reader. No value changes.

    The runtime rewrites int8 weights and zero points as uint8 layer by layer, and fails to load a model in which it
    meets one twice. Tied weights are shared by design, and exporters merge equal zero points.
    """

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type not in _WEIGHT_OPS)

    def rewrite(self, node: ir.Node) -> None:
        if not sum(self._unshare(node, index) for index, value in enumerate(node.inputs) if _is_constant(value)):
            raise Declined("it shares no quantized constant")

    def _unshare(self, reader: ir.Node, index: int) -> int:
        """Copy what is shared of one input and of all that it is computed from, and return the number of copies."""
        if (value := reader.inputs[index]) is None:
            return 0
        own = self._copy(value, reader) if len(value.uses()) > 1 else value
        reader.replace_input_with(index, own)
        node = own.producer()
        return (own is not value) + (sum(self._unshare(node, i) for i in range(len(node.inputs))) if node else 0)

    def _copy(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        name = f"{value.name}/copy_{len(value.uses())}"
        if (node := value.producer()) is not None:
            own = ir.val(self.editor.fresh(name))
            reader.prepend(ir.node(node.op_type, node.inputs, node.attributes, outputs=[own], name=own.name))
            return own
        if value.dtype != ir.DataType.INT8 or value.const_value is None:
            return value
        # Through a proto, so that external data stays on disk.
        tensor = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(value.const_value))
        return self.editor.initializer(name, tensor)


def _is_constant(value: ir.Value | None) -> bool:
    if value is None or value.is_initializer():
        return True
    node = value.producer()
    return node is not None and not node.domain and node.op_type in _WEIGHT_OPS and all(map(_is_constant, node.inputs))
