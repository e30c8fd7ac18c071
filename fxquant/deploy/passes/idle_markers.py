"""Removes the markers that round nothing.

    marker of a float weight => its value          m(m(x)) => m(x)          m(x), m(x) => one m(x)

A quantizer reads its own result where the exporter has removed a dropout between two of its calls.
"""

import onnx_ir as ir

from fxquant.deploy.markers import Marker
from fxquant.deploy.passes.base import MarkerPass
from fxquant.runtime.editor import Declined


class RemoveIdleMarkersPass(MarkerPass):
    """Ensures that every marker has a grid, and rounds a tensor at most once."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self._results: dict[tuple[Marker, ir.Value | None], ir.Value] = {}
        return super().call(model)

    def rewrite(self, node: ir.Node) -> None:
        marker, result = self.marker(node), node.outputs[0]
        if marker.value is not None:
            if marker.grid is not None:
                raise Declined("its constant is quantized")
            self.editor.replace(node, self.unrounded(node))
        elif (marker, node.inputs[0]) in self._results:
            self.editor.replace(node, self._results[marker, node.inputs[0]])
        else:
            self._results[marker, node.inputs[0]] = self._results[marker, result] = result
            raise Declined("it is the first to round its input")
