"""Takes the markers out of a graph, for runtimes that read a float model and a table.

weight or bias                 =>  its value, which lies on its grid
activation or range            =>  x                after a Clip, if the table cannot state so few codes
range with a smoothing scale   =>  (x * s) / s      so that the table can round the tensor in between
"""

import onnx_ir as ir

from fxquant.deploy.markers import Marker, Role
from fxquant.deploy.passes.base import MarkerPass
from fxquant.deploy.passes.smoothing import SCALE, UNSCALE, add_step


class StripMarkersPass(MarkerPass):
    """Ensures that no marker is left. ``tensors`` then has each marker, with the tensor that it stood on.

    If a table's ranges always end at the code ``highest_code``, activations with fewer codes get a Clip.
    """

    def __init__(self, markers: list[Marker], highest_code: int | None = None) -> None:
        super().__init__(markers)
        self.highest_code = highest_code

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.tensors: list[tuple[ir.Value, Marker]] = []
        self._repeats = self._second_roundings(model.graph)
        return super().call(model)

    def rewrite(self, node: ir.Node) -> None:
        marker, x = self.marker(node), self.unrounded(node)
        clips = marker.role is Role.ACTIVATION and self.highest_code and self.grid(node).quant_max < self.highest_code
        if marker.role is Role.RANGE and marker.smoothing_scale is not None:
            x = add_step(self, node, SCALE, x, marker.smoothing_scale)
            self.editor.replace(node, add_step(self, node, UNSCALE, x, 1 / marker.smoothing_scale))
        else:
            x = self.editor.replace(node, self.clip(node, x) if clips else x)
        if clips or node not in self._repeats:
            self.tensors.append((x, marker))

    def _second_roundings(self, graph: ir.Graph) -> set[ir.Node]:
        """Return the markers that round a rounded tensor. A table has one range for it, and the first one suffices."""
        rounded: set[ir.Value | None] = set()
        found = set()
        for node in self.select(graph):
            marker = self.marker(node)
            rounds, was_rounded = marker.role is Role.ACTIVATION, not rounded.isdisjoint(node.inputs)
            if rounds and was_rounded:
                found.add(node)
            if rounds or (was_rounded and marker.smoothing_scale is None):
                rounded.add(node.outputs[0])
        return found
