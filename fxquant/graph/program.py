"""A graph as a function, which survives copying and pickling with nothing lost."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph.region import Region
from fxquant.utils.lowering import is_accelerated, lowerable

_KEPT = ("owner", "origin", "fused", "operands", "volatile")


@dataclass(frozen=True)
class _Reference:
    name: str


def _flatten(graph: fx.Graph) -> list[tuple[Any, ...]]:
    """A graph as plain rows. fx pickles source code and traces it again, which would bake in ``self.training``."""

    def row(node: fx.Node) -> tuple[Any, ...]:
        # Some of torch's functions are closures, which pickle cannot find by their own name.
        local = "<locals>" in getattr(node.target, "__qualname__", "")
        name = torch.overrides.resolve_name(node.target) if local else None
        arguments = fx.map_arg((node.args, node.kwargs), lambda each: _Reference(each.name))  # type: ignore[arg-type,return-value]
        meta = {key: node.meta[key] for key in _KEPT if key in node.meta}
        return node.op, _Reference(name) if name else node.target, arguments, node.name, meta

    return [row(node) for node in graph.nodes]


def _rebuild(rows: list[tuple[Any, ...]]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for op, target, arguments, name, meta in rows:
        args, kwargs = fx.node.map_aggregate(arguments, lambda a: nodes[a.name] if isinstance(a, _Reference) else a)
        target = pkgutil.resolve_name(target.name) if isinstance(target, _Reference) else target
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta.update(meta)
    return graph


def copy_graph(graph: fx.Graph) -> fx.Graph:
    twin = _rebuild(_flatten(graph))
    twin.set_codegen(graph._codegen)
    return twin


def graph_module(graph: fx.Graph) -> fx.GraphModule:
    """Return a GraphModule of ``graph`` that does not have the modules that it calls."""
    holder = fx.GraphModule(nn.Module(), fx.Graph())
    holder.graph = graph
    return holder


def lowered(region: Region) -> fx.Graph | None:
    """Return a faster graph with the same result as the region's, or None if ``accel/`` knows of none."""
    for node in region.volatile:  # Copies of the graph, and parts of it, are lowered too.
        node.meta["volatile"] = True
    return faster_graph(region)


@lowerable
def faster_graph(region: Region) -> fx.Graph | None:
    return None


class Program:
    """A graph as a function of the module that its targets are relative to. If given, ``faster`` runs in its place."""

    def __init__(self, graph: fx.Graph, faster: fx.Graph | None = None) -> None:
        self.graph, self.faster = graph, faster
        self._default = type(graph_module(faster or graph)).forward

    @functools.cached_property
    def _reference(self) -> Callable[..., Any]:
        return type(graph_module(self.graph)).forward

    @property
    def run(self) -> Callable[..., Any]:
        return self._default if is_accelerated() else self._reference

    def __reduce__(self) -> tuple[Any, ...]:
        return _program, tuple(_flatten(each) for each in (self.graph, self.faster) if each is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self  # It holds no state and never changes.


def _program(*graphs: list[tuple[Any, ...]]) -> Program:
    return Program(*map(_rebuild, graphs))
