"""Spells Resize as the Upsample of opset 9, the only one that the converters from ONNX to Caffe know.

Resize<mode>(x, ...)  =>  Upsample<mode>(x, output shape / input shape)
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.queries import operand


class ResizeToUpsamplePass(NodePass):
    """Requires fixed sizes on all axes but the batch. The node keeps its name."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "Resize")

    def rewrite(self, node: ir.Node) -> None:
        before, after = operand(node).shape, node.outputs[0].shape
        if not before or not after or not all(isinstance(size, int) for size in (*before[1:], *after[1:])):
            raise Declined("its sizes are not fixed")
        scales = np.array([1, *np.array(after[1:]) / np.array(before[1:])], np.float32)
        mode = node.attributes.get_string("mode", "nearest")
        node.op_type = "Upsample"
        node.attributes.clear()
        node.attributes["mode"] = ir.AttrString("mode", mode)
        node.resize_inputs(2)
        node.replace_input_with(1, self.editor.constant(f"{node.name}.scales", scales))
