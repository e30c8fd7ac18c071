"""Writes the markers of integers whose scales follow the values.

a range for the tensor  =>  DQ(DynamicQuantizeLinear(x))
a scale for each token  =>  DQ(Q(x / s)) * s            s = max |x| / 127 along the last axis; Q has the scale 1
a scale for each block  =>  the same, with a row for each block
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.deploy.markers import call_name
from fxquant.deploy.passes.base import MarkerPass
from fxquant.runtime.editor import Editor
from fxquant.runtime.operators import operand
from fxquant.scheme import SMALLEST_SCALE

UNROUNDED = "_unrounded"  # After the name of a quantizer's call, it names the input at which verification cuts.
TOKEN_SCALE = "_token_scale"


def keep_unrounded(editor: Editor, node: ir.Node, call: str) -> ir.Value:
    """Give the input of a node that rounds a name of its own, and return it. Runtimes remove the Identity."""
    node.replace_input_with(0, x := editor.add_elementwise(node, call + UNROUNDED, "Identity", operand(node)))
    return x


class DynamicPass(MarkerPass):
    """Requires a graph that has been cleaned up. Ensures that no marker of such integers is left."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in super().select(graph) if self.grid(node).dynamic is not None)

    def rewrite(self, node: ir.Node) -> None:
        scheme, editor = self.grid(node).dynamic, self.editor
        assert scheme is not None
        call = call_name(self.marker(node).name, node.attributes.get_int("call", 0))
        x = keep_unrounded(editor, node, call)
        if scheme.block_size:
            shape = editor.constant(f"rows_of_{scheme.block_size}", np.array([-1, scheme.block_size], np.int64))
            rows = self._by_token(node, call, editor.add(node, f"{call}_blocks", "Reshape", x, shape))
            sizes = editor.add(node, f"{call}_shape", "Shape", x)
            y = editor.add(node, f"{call}_restored", "Reshape", rows, sizes, allowzero=1)
        else:
            y = self._by_token(node, call, x) if scheme.per_token else self._whole(node, call, x)
        editor.replace(node, y)

    def _whole(self, node: ir.Node, call: str, x: ir.Value) -> ir.Value:
        types = {"codes": ir.DataType.UINT8, "scale": ir.DataType.FLOAT, "zero_point": ir.DataType.UINT8}
        shapes = x.shape, ir.Shape([]), ir.Shape([])
        results = [
            ir.val(self.editor.fresh(f"{call}_{part}"), dtype, shape)
            for (part, dtype), shape in zip(types.items(), shapes, strict=True)
        ]
        node.prepend(ir.node("DynamicQuantizeLinear", [x], outputs=results, name=f"DynamicQuantizeLinear_{call}"))
        return self.editor.add(node, f"{call}_values", "DequantizeLinear", *results)

    def _by_token(self, node: ir.Node, call: str, x: ir.Value) -> ir.Value:
        add, constant = self.editor.add, self.editor.constant
        sizes = add(node, f"{call}_sizes", "Abs", x)
        if self.editor.model.opset_imports[""] < 18:
            largest = add(node, f"{call}_largest", "ReduceMax", sizes, axes=[-1])
        else:
            largest = add(node, f"{call}_largest", "ReduceMax", sizes, constant("last_axis", np.array([-1], np.int64)))
        step = add(node, f"{call}_step", "Div", largest, constant("largest_code", np.float32(127)))
        step = add(node, call + TOKEN_SCALE, "Max", step, constant("smallest_scale", np.float32(SMALLEST_SCALE)))
        grid = constant("unit_scale", np.float32(1)), constant("middle_code", np.uint8(128))
        codes = self.editor.add_qdq(node, f"{call}_steps_", add(node, f"{call}_steps", "Div", x, step), grid)
        return add(node, f"{call}_values", "Mul", codes, step)
