"""Where in the user's code a node came from, so that it can be found again in another trace of that code."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from torch import fx


@dataclass(frozen=True)
class Call:
    """One call of a module's method. A module is named by its path in the region when its graph was planned."""

    module: str
    method: str
    number: int  # Counts all calls in the trace.
    dynamic: frozenset[int | str] = frozenset()  # The arguments that were nodes, by position or keyword.


@dataclass(frozen=True)
class Origin:
    """``module`` is the one that the node calls, or else the one in whose code it stands, at ``place``."""

    module: str
    place: str
    calls: tuple[Call, ...]  # The calls that enclose the node, outermost first.
    number: int  # Counts all nodes in the trace.

    @property
    def key(self) -> tuple[str, str]:
        return self.module, self.place


def origin_of(node: fx.Node) -> Origin | None:
    """Return None for a node that a pass has added."""
    return node.meta.get("origin")


def arguments_of(node: fx.Node) -> list[object]:
    """Return the arguments of a node, with nested ones spread out."""
    found: list[object] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def set_arguments(node: fx.Node, changes: Mapping[int, object]) -> None:
    """Replace some arguments of a node, given by their index in ``arguments_of``."""
    indices = itertools.count()
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs),
        lambda each: changes.get(next(indices), each),  # type: ignore[arg-type,return-value]
    )


def note_operands(graph: fx.Graph) -> None:
    """Have each node remember what it reads, before quantizers come between."""
    for node in graph.nodes:
        constants = set(fx.map_arg([node.kwargs.get(name) for name in ("scale", "shift")], lambda each: each.name))
        names = (each.name if isinstance(each, fx.Node) else None for each in arguments_of(node))
        node.meta["operands"] = tuple(None if "fused" in node.meta and name in constants else name for name in names)
