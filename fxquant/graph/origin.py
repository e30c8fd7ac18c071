"""Records where in the user's code a node came from, so that it can be found again in another trace of that code."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import fx
from torch.fx.node import Argument, map_aggregate


@dataclass(frozen=True)
class MethodCall:
    """One call of a module's method. A module is named by its label: its path in the region when that was planned."""

    module: str
    method: str
    number: int  # Counts all calls in the trace.
    dynamic: frozenset[int | str] = frozenset()  # The arguments that were nodes, by position or keyword.


@dataclass(frozen=True)
class Origin:
    """Where a node came from. ``place`` is empty for the call of a module, and names the source line otherwise."""

    module: str  # The label of the module that the node calls, or else of the one in whose code it stands.
    place: str
    calls: tuple[MethodCall, ...]  # The calls that enclose the node, outermost first.
    number: int  # Counts all nodes in the trace.

    @property
    def key(self) -> tuple[str, str]:
        return self.module, self.place


def origin_of(node: fx.Node) -> Origin | None:
    """Return the origin of a node, or None if a pass has added it."""
    return node.meta.get("origin")


def origins_in(graph: fx.Graph) -> Iterator[tuple[Origin, fx.Node | None]]:
    """Yield the origin of each traced node with that node, or with None if it has been fused into a layer."""
    for node in graph.nodes:
        if origin := origin_of(node):
            yield origin, node
        yield from ((each, None) for each in node.meta.get("fused", ()))


def arguments_of(node: fx.Node) -> list[Argument]:
    """Return the arguments of a node, with nested ones spread out."""
    found: list[Argument] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return found


def set_arguments(node: fx.Node, changes: Mapping[int, Argument]) -> None:
    """Replace some arguments of a node, given by their index in ``arguments_of``."""
    indices = itertools.count()
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lambda each: changes.get(next(indices), each))


def note_operands(graph: fx.Graph) -> None:
    """Store on each node the names of the nodes that it reads, before quantizers come between."""
    for node in graph.nodes:
        constants = set(fx.map_arg([node.kwargs.get(name) for name in ("scale", "shift")], lambda each: each.name))
        names = (each.name if isinstance(each, fx.Node) else None for each in arguments_of(node))
        node.meta["operands"] = tuple(None if "fused" in node.meta and name in constants else name for name in names)
