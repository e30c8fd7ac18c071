"""Keeps TensorRT from quantizing, by its table, the layers that the simulation runs in float.

TensorRT rounds the weight of any layer between two ranges, and rounds a tensor with a range for all its readers. So
what a float layer reads must have no range. Where a quantizer shares such a tensor, it gets a copy of its own:

    marker(x), float_layer(x)   =>   marker(Max(x, low)), float_layer(x)

``low`` is the lowest value of the marker's grid, so the Max changes no code.
"""

import onnx_ir as ir

from fxquant.deploy.markers import DOMAIN, Role
from fxquant.deploy.passes.base import MarkerPass
from fxquant.fusion_rules import TENSORRT_TABLE
from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.operators import kind_of, operand, producer

APART = "_apart"  # In the name of such a Max.
# Rounding the operands of these rounds their result.
_MOVING = TENSORRT_TABLE.keeps_range | {Kind.CONCAT, Kind.PAD, Kind.REPEAT}


class TableGapsPass(MarkerPass):
    """Ensures that no marker stands on a tensor in ``gaps``, which the table must leave out."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        layers = (node for node in model.graph if kind_of(node) in PRODUCTS)
        # The float layers, and the nodes that move values towards them.
        self._in_float = {node for node in layers if not all(map(self._is_rounded, node.inputs[:2]))}
        self.gaps: set[ir.Value] = set()
        pending = [x for node in self._in_float for x in node.inputs[:2] if x is not None]
        while pending:
            self.gaps.add(value := pending.pop())
            if (node := value.producer()) and node not in self._in_float and (sources := self._sources(node)):
                self._in_float.add(node)
                pending += sources
        return super().call(model)

    def select(self, graph: ir.Graph) -> list[ir.Node]:
        nodes = list(super().select(graph))
        activations = [node for node in nodes if self.marker(node).role is Role.ACTIVATION]
        return activations + [node for node in nodes if node in self._in_float]

    def rewrite(self, node: ir.Node) -> None:
        x, y = operand(node), node.outputs[0]
        if self.marker(node).role is Role.RANGE:
            self.editor.replace(node, x)
            return
        if x in self.gaps:
            node.replace_input_with(0, self._copy(node, x, before=node))
        for reader, index in [use for use in y.uses() if use.node in self._in_float]:
            reader.replace_input_with(index, copy := self._copy(node, y, before=reader))
            self.gaps.add(copy)
        self.gaps.discard(y)

    def _copy(self, node: ir.Node, x: ir.Value, before: ir.Node) -> ir.Value:
        name, (scale, low, _) = self.marker(node).name, self.grid(node).broadcast(0)
        return self.editor.add_elementwise(before, name + APART, "Max", x, self.constant(f"{name}.lowest", low * scale))

    def _sources(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs whose values a node only moves or clips."""
        moves = self.marker(node).role is Role.RANGE if node.domain == DOMAIN else kind_of(node) in _MOVING
        return [x for x in (node.inputs if kind_of(node) is Kind.CONCAT else node.inputs[:1]) if x and moves]

    def _is_rounded(self, value: ir.Value | None) -> bool:
        if (node := producer(value)) is None:
            return False
        return all(map(self._is_rounded, sources)) if (sources := self._sources(node)) else node.domain == DOMAIN
