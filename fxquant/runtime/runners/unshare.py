"""Gives each layer its own int8 weight and zero point.

    w -> DQ -> Conv, Conv   =>   w -> DQ -> Conv;  copy of w -> DQ -> Conv

On x86 without VNNI, ONNX Runtime rewrites these as uint8 layer by layer, and fails to load a model in which it meets
one twice. Tied weights are shared by design, and exporters merge equal zero points.
"""

from collections.abc import Iterable

import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass

_WEIGHT_OPS = ("DequantizeLinear", "QuantizeLinear", "Identity", "Constant")


class UnshareWeightsPass(NodePass):
    """Ensures that each int8 weight, and each Q or DQ node of constants, has one reader. No value changes."""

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
