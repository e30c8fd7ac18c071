"""Writes the markers as standard QuantizeLinear and DequantizeLinear nodes.

    activation      =>  DQ(Q(x))        after a Clip, if the grid has fewer codes than their type
    weight or bias  =>  DQ(codes)       or DQ(Q(w)), for a runtime that wants float weights
    range           =>  x

A number format that has no ONNX type spells its rounding in plain operators: nearest(x / s) * s. One with blocks of its
own is written by ``BlockScaledPass``, and dynamic integers by ``DynamicPass``.
"""

import numpy as np
import onnx_ir as ir

from fxquant.deploy.markers import Marker, Role, call_name
from fxquant.deploy.passes.base import MarkerPass, broadcast, is_narrow, storage_type
from fxquant.deploy.passes.blocks import BlockScaledPass
from fxquant.deploy.passes.dynamic import DynamicPass
from fxquant.deploy.passes.packed_products import PackedProductsPass
from fxquant.runtime.operators import operand


class QdqPass(MarkerPass):
    """Requires a graph that has been cleaned up. Ensures that no marker is left."""

    def __init__(self, markers: list[Marker], float_weights: bool) -> None:
        super().__init__(markers)
        self.float_weights = float_weights

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        results = [each(self.markers)(model) for each in (BlockScaledPass, DynamicPass)]
        results += super().call(model), PackedProductsPass()(model)
        return ir.passes.PassResult(model, any(each.modified for each in results))

    def rewrite(self, node: ir.Node) -> None:
        marker, grid = self.marker(node), self.grid(node)
        call = call_name(marker.name, node.attributes.get_int("call", 0))
        if marker.role is Role.RANGE:
            rounded = operand(node)
        elif grid.format.onnx_type(grid) is not None:
            rounded = self._dequantized(node, call)
        else:
            rounded = self._spelled_out(node, call) if marker.value is None else self.unrounded(node)
        self.editor.replace(node, rounded)

    def _dequantized(self, node: ir.Node, call: str) -> ir.Value:
        marker, grid = self.marker(node), self.grid(node)
        name, storage = marker.name, storage_type(grid)
        # TensorRT silently runs a layer in float if a per-tensor scale has the shape [1].
        shape = grid.scale.shape if grid.block_size else () if grid.axis is None else (-1,)
        scale = self.constant(f"{name}.scale", grid.scale.reshape(shape))
        zero_point = self.constant(f"{name}.zero_point", grid.zero_point.reshape(shape), storage)
        layout = {} if grid.axis is None else {"axis": grid.axis}
        layout |= {"block_size": grid.block_size} if grid.block_size else {}
        if marker.value is not None and not (self.float_weights and marker.role is Role.WEIGHT and not grid.block_size):
            codes = self.constant(name, grid.codes(marker.value) if marker.codes is None else marker.codes, storage)
            return self.editor.add(node, f"{call}_dequantized", "DequantizeLinear", codes, scale, zero_point, **layout)
        x = self.unrounded(node)
        if marker.value is None and grid.ties_up:
            x = self._rounded_half_up(node, call)
        if marker.value is None and is_narrow(grid):
            x = self.clip(node, x)
        return self.editor.add_qdq(node, f"{call}_", x, (scale, zero_point), **layout)

    def _rounded_half_up(self, node: ir.Node, call: str) -> ir.Value:
        """Return floor(x / s + 1/2) * s, which leaves no tie for QuantizeLinear to round to even."""
        x = operand(node)
        step = self.constant(f"{self.marker(node).name}.step", broadcast(self.grid(node), x)[0])
        half = self.editor.constant("half", np.float32(0.5))
        for op_type, others in (("Div", [step]), ("Add", [half]), ("Floor", []), ("Mul", [step])):
            x = self.editor.add(node, f"{call}_{op_type.lower()}", op_type, x, *others)
        x.type, x.shape = node.outputs[0].type, node.outputs[0].shape
        return x

    def _spelled_out(self, node: ir.Node, call: str) -> ir.Value:
        editor, grid = self.editor, self.grid(node)

        def op(op_type: str, *inputs: ir.Value | float, **attributes: int) -> ir.Value:
            prefix = f"{grid.number}_grid"
            values = [x if isinstance(x, ir.Value) else editor.constant(f"{prefix}.{x}", np.float32(x)) for x in inputs]
            return editor.add(node, f"{call}_{op_type.lower()}", op_type, *values, **attributes)

        step = self.constant(f"{call}.step", broadcast(grid, node.outputs[0])[0])
        nearest = grid.format.nearest_in_onnx(op, op("Div", operand(node), step))
        return editor.add(node, f"{call}_dequantized", "Mul", nearest, step)
