"""A traced forward: its graph, the module that the graph's targets are relative to, and what its nodes are."""

import operator
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from fxquant.graph.guards import Reads
from fxquant.graph.ops import Op, function_op, module_op
from fxquant.graph.proxy import IN_PLACE_FUNCTIONS
from fxquant.kinds import ALIASING, ARITHMETIC, Kind
from fxquant.utils.modules import has_hooks, join

_RANDOM = ("rand", "bernoulli", "uniform", "multinomial", "gumbel", "poisson", "exponential", "geometric", "cauchy")


def is_random(function: str) -> bool:
    """Return whether the torch function of this name draws random numbers."""
    return function.rstrip("_").endswith("normal") or any(word in function for word in _RANDOM)


@dataclass(eq=False)
class Region:
    path: str
    module: nn.Module
    graph: fx.Graph
    # Nodes whose tensor an in-place operation may change while another node still reads it.
    volatile: set[fx.Node] = field(default_factory=set)
    reads: Reads = field(default_factory=Reads)
    concrete_args: Mapping[str, Any] = field(default_factory=dict)
    fixed: str | None = None  # Why tracing the module again would not give this graph.
    bypassed: Container[nn.Module] = ()  # The modules whose hooks the graph was made without.

    def fetch(self, node: fx.Node) -> Any:
        """The module that a node calls, or the attribute that it reads."""
        value: Any = self.module
        for name in str(node.target).split("."):
            registered = (vars(value).get(kind, {}) for kind in ("_modules", "_parameters", "_buffers"))
            holder = next((each for each in registered if name in each), None)
            value = vars(value).get(name) if holder is None else holder[name]
        return value

    def called(self, node: fx.Node) -> nn.Module | None:
        return self.fetch(node) if node.op == "call_module" else None

    def op(self, node: fx.Node) -> Op | None:
        if node.op == "call_module":
            module = self.fetch(node)
            op = module_op(module)
            # A hook can do anything to a result. A layer still has weights to quantize.
            return None if has_hooks(module) and "weight" not in dir(module) and module not in self.bypassed else op
        if node.op == "call_method":
            return function_op(getattr(Tensor, str(node.target), None), node.args, node.kwargs)
        return function_op(node.target, node.args, node.kwargs) if node.op == "call_function" else None

    def kind(self, node: fx.Node) -> Kind | None:
        op = self.op(node)
        return None if op is None else op.kind

    def operands(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that an operation computes on: not its sizes, masks or options."""
        op = self.op(node)
        if op is None:
            return []
        values = [node.args[index] for index in op.operands if index < len(node.args)]
        if op.kind is Kind.CONCAT:
            values = list(values[0]) if values and isinstance(values[0], list | tuple) else []
        return [value for value in values if isinstance(value, fx.Node)]

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The users of a node's values, as opposed to its shape."""
        return [user for user in node.users if self.kind(user) is not Kind.METADATA]

    def owner(self, node: fx.Node) -> str:
        """The full name of the module that a node calls, or else of the one in whose forward it stands."""
        return join(self.path, str(node.target) if node.op == "call_module" else node.meta.get("owner", ""))

    def name(self, node: fx.Node) -> str:
        """What a plan calls a node."""
        return self.owner(node) if node.op == "call_module" else join(self.owner(node), node.name)

    def is_in_place(self, node: fx.Node) -> bool:
        """Whether a node writes into its first argument."""
        if node.op == "call_module":
            return getattr(self.fetch(node), "inplace", False) is True
        if node.op not in ("call_function", "call_method"):
            return False
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        if node.target in (operator.and_, operator.or_, operator.not_, operator.is_):
            return False
        by_name = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
        return by_name or node.target in IN_PLACE_FUNCTIONS or bool(node.kwargs.get("inplace"))

    def is_tensor(self, node: fx.Node, depth: int = 8) -> bool:
        """Whether a node is sure to be a tensor."""
        if node.op == "get_attr":
            return isinstance(self.fetch(node), Tensor)
        if node.meta.get("is_tensor"):
            return True
        kind = self.kind(node)
        if kind in ARITHMETIC or kind in ALIASING:  # These also apply to sizes, tuples and dicts.
            if node.op == "call_method":
                return True
            unpacks = getattr(node.target, "__name__", "") == "unpack"
            return not unpacks and depth > 0 and any(self.is_tensor(each, depth - 1) for each in self.operands(node))
        if kind is not None:
            return kind is not Kind.METADATA
        # Had it been anything else, a layer that took it would have failed.
        return any(self.kind(user) in (Kind.CONV, Kind.LINEAR) and user.args[:1] == (node,) for user in node.users)

    def constants(self) -> set[fx.Node]:
        """The nodes that depend on parameters and buffers alone."""
        found: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node.op in ("placeholder", "output") or node in self.volatile:
                continue
            name = getattr(node.target, "__name__", node.target)
            if node.op in ("call_function", "call_method") and (is_random(name) or "normal" in name):
                continue
            casts = node.op == "call_method" and node.target in ("to", "type", "type_as")
            if all(each in found for each in node.all_input_nodes[: 1 if casts else None]):
                found.add(node)
        return found

    def nodes_of(self, *kinds: Kind) -> Iterator[fx.Node]:
        return (node for node in list(self.graph.nodes) if self.kind(node) in kinds)
