"""A region's graph as the planner and the fusion rules see it."""

from collections.abc import Mapping

from torch import Tensor, fx

from fxquant.graph.ops import name_of
from fxquant.graph.region import Region
from fxquant.kinds import Kind


class RegionView:
    """The ``GraphView`` of a region. ``constants`` holds the values of its constant operands."""

    def __init__(self, region: Region, constants: Mapping[fx.Node, Tensor]) -> None:
        self.region, self.constants = region, constants
        self.nodes: list[fx.Node] = list(region.graph.nodes)
        self.by_name = {node.name: node for node in self.nodes}
        self.operands, self.readers = region.operands, region.readers
        self._kinds = {node: region.kind(node) for node in self.nodes}

    def kind(self, node: fx.Node) -> Kind | None:
        return self._kinds[node]

    def is_constant(self, node: fx.Node) -> bool:
        return node in self.constants

    def spelling(self, node: fx.Node) -> str:
        """Return the name of the function, or of the op table's module class, that a node calls, in lower case."""
        if node.op == "call_module":
            return type(self.region.called(node)).__name__.lower() if self.kind(node) else ""
        is_call = node.op in ("call_function", "call_method")
        return name_of(node).strip("_").lower() if is_call else ""
