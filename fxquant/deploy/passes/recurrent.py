"""Writes the weights of quantized recurrent layers.

    Matrix                       =>  Round(Cast(codes)) * scale        which a runtime computes once, when it loads
    LSTM(x, Matrix, Matrix, ..)  =>  DynamicQuantizeLSTM(x, codes^T, codes^T, .., scales)        if it rounds its inputs
    Result(y)                    =>  y                          under a name by which verification finds it

A DequantizeLinear would be computed in each run, and would keep ONNX Runtime from packing the weights. The Round
changes no value. Without it OpenVINO keeps the codes of a quantized model, and its recurrent kernels then fail to load.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fxquant.deploy.markers import MATRIX, RESULT, STORED_DOMAIN, call_name
from fxquant.deploy.passes.base import MarkerPass
from fxquant.deploy.passes.dynamic import UNROUNDED
from fxquant.runtime.operators import operand, producer

INTEGER_LSTM, _CONTRIB = "DynamicQuantizeLSTM", "com.microsoft"
CODES, SCALE, ZERO_POINT = ".codes", ".scale", ".zero_point"  # The endings of the names of a matrix's constants.


class RecurrentPass(MarkerPass):
    """Ensures that no marker of a recurrent layer is left."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        yield from (x for x in graph if x.op_type == "LSTM" and _rounds_inputs(producer(x.inputs[1])))
        ours = (node for node in graph if node.domain == STORED_DOMAIN)
        yield from (x for x in ours if x.op_type == RESULT or (x.op_type == MATRIX and not _rounds_inputs(x)))

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "LSTM":
            self._multiply_integers(node)
            return
        add, name = self.editor.add, self.marker(node).name
        if node.op_type == RESULT:
            name = call_name(name, node.attributes["call"].as_int())
            named = self.editor.add_elementwise(node, name + UNROUNDED, "Identity", operand(node))
            self.editor.replace(node, add(node, f"{name}_copy", "Identity", named))  # An output takes another name.
            return
        codes, scale, zero_point = self._arrays(node)
        x = add(node, f"{name}_float", "Cast", self.editor.constant(name + CODES, codes), to=ir.DataType.FLOAT)
        x = add(node, f"{name}_whole", "Round", x)
        if zero_point.any():
            shift = self.editor.constant(name + ZERO_POINT, zero_point[..., None].astype(np.float32))
            x = add(node, f"{name}_steps", "Sub", x, shift)
        self.editor.replace(node, add(node, name, "Mul", x, self.editor.constant(name + SCALE, scale[..., None])))

    def _multiply_integers(self, lstm: ir.Node) -> None:
        grids = []
        lstm.resize_inputs(8)
        for place in (1, 2):
            matrix = producer(lstm.inputs[place])
            assert matrix is not None
            name, (codes, scale, zero_point) = self.marker(matrix).name, self._arrays(matrix)
            lstm.replace_input_with(place, self.editor.constant(name + CODES, codes.transpose(0, 2, 1)))
            grids += [self.editor.constant(name + SCALE, scale), self.editor.constant(name + ZERO_POINT, zero_point)]
            if not matrix.outputs[0].uses():
                self.editor.graph.remove(matrix, safe=True)
        lstm.resize_inputs(12)
        for place, value in enumerate(grids, 8):
            lstm.replace_input_with(place, value)
        lstm.attributes.pop("layout", None)
        lstm.domain, lstm.op_type, lstm.version = _CONTRIB, INTEGER_LSTM, None
        self.editor.model.opset_imports[_CONTRIB] = 1

    def _arrays(self, node: ir.Node) -> list[np.ndarray]:
        """Return the codes [directions, rows, columns], and the scales and the zero points [directions, rows]."""
        parts = ((x.codes, x.scale[:, 0], x.zero_point[:, 0]) for x in self.marker(node).stored or ())
        return [np.stack([x.numpy() for x in each]) for each in zip(*parts, strict=True)]


def _rounds_inputs(node: ir.Node | None) -> bool:
    return node is not None and node.domain == STORED_DOMAIN and bool(node.attributes.get_int("rounds_inputs"))
