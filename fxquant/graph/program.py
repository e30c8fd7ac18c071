"""Turns a graph into a function that survives copying and pickling with nothing lost."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import Target, map_aggregate

from fxquant.graph.region import Region
from fxquant.utils.lowering import is_accelerated, lowerable

_KEPT_META = ("owner", "origin", "fused", "operands", "volatile")


@dataclass(frozen=True)
class _Reference:
    """Stands for a node, or for one of torch's functions."""

    name: str


# A node as plain data. fx itself pickles source code and traces it again, which bakes in ``self.training``.
_Row = tuple[str, Target | _Reference, Any, str, dict[str, object]]


def _row(node: fx.Node) -> _Row:
    # Some of torch's functions are closures, which pickle cannot find by their own name.
    local = "<locals>" in getattr(node.target, "__qualname__", "")
    name = torch.overrides.resolve_name(node.target) if local else None
    arguments = fx.map_arg((node.args, node.kwargs), lambda each: _Reference(each.name))  # type: ignore[arg-type,return-value]
    meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
    return node.op, _Reference(name) if name else node.target, arguments, node.name, meta


def _from_rows(rows: Iterable[_Row]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for op, target, arguments, name, meta in rows:
        args, kwargs = map_aggregate(arguments, lambda each: nodes[each.name] if isinstance(each, _Reference) else each)
        function = pkgutil.resolve_name(target.name) if isinstance(target, _Reference) else target
        nodes[name] = graph.create_node(op, function, args, kwargs, name)
        nodes[name].meta.update(meta)
    return graph


def copy_graph(graph: fx.Graph) -> fx.Graph:
    copy = _from_rows(map(_row, graph.nodes))
    copy.set_codegen(graph._codegen)
    return copy


def graph_module(graph: fx.Graph) -> fx.GraphModule:
    """Return a GraphModule of ``graph`` that does not have the modules that it calls."""
    module = fx.GraphModule(nn.Module(), fx.Graph())
    module.graph = graph
    return module


def lowered(region: Region) -> fx.Graph | None:
    """Return a faster graph with the same result as the region's, or None if ``accel/`` knows of none."""
    for node in region.volatile:  # Copies of the graph, and parts of it, are lowered too.
        node.meta["volatile"] = True
    return faster_graph(region)


@lowerable
def faster_graph(region: Region) -> fx.Graph | None:
    """Return None. ``accel/`` gives this function the form that builds the faster graph."""
    return None


class Program:
    """A graph as a function, ``run(module, *inputs)``. While fast paths are on, ``faster`` runs in its place."""

    def __init__(self, graph: fx.Graph, faster: fx.Graph | None = None) -> None:
        self.graph, self.faster = graph, faster
        # Both functions are made now, since torch.compile cannot trace the making of one.
        self._reference = type(graph_module(graph)).forward
        self._fast = self._reference if faster is None else type(graph_module(faster)).forward

    @property
    def run(self) -> Callable[..., Any]:
        return self._fast if is_accelerated() else self._reference

    def __reduce__(self) -> tuple[object, ...]:
        return _program, tuple(list(map(_row, each.nodes)) for each in (self.graph, self.faster) if each is not None)

    def __deepcopy__(self, memo: object) -> "Program":
        return self  # It holds no state and never changes.


def _program(*graphs: list[_Row]) -> Program:
    return Program(*map(_from_rows, graphs))
