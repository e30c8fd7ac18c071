"""A region is one traced forward: its graph, the module that it belongs to, and what the trace took for granted."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from fxquant.graph.ops import CASTS, Op, function_op, is_random, module_op, name_of, unpack, writes_in_place
from fxquant.graph.user_code import GlobalPath
from fxquant.kinds import ALIASING, ARITHMETIC, Kind
from fxquant.utils.modules import MODULE_STATE, has_hooks, join, user_class

LITERALS = (type(None), bool, int, float, str)
_KNOWN = ("torch.", "fxquant.fake_quantize", "fxquant.observer")  # No module of these hides a write to its input.


@dataclass
class Reads:
    """What a forward read while it was traced. The dicts serve as ordered sets."""

    attributes: dict[tuple[nn.Module, str], None] = field(default_factory=dict)
    shapes: dict[tuple[nn.Module, str], None] = field(default_factory=dict)  # Parameters whose shape it used.
    settings: dict[GlobalPath, None] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # The qualified names of the functions that ran, and all they name.
    called: set[nn.Module] = field(default_factory=set)

    @classmethod
    def of_all(cls, model: nn.Module) -> "Reads":
        """Return all that a forward may have read, for a tracer that does not tell."""
        found = cls(called=set(model.modules()))
        for module in model.modules():
            for name, value in vars(module).items():
                if type(value) in LITERALS and name not in MODULE_STATE:
                    found.attributes[module, name] = None
        return found

    def joined(self, other: "Reads") -> "Reads":
        return Reads(*(mine | theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(eq=False)
class Region:
    """The targets of ``graph`` are relative to ``module``, which stands at ``path`` in the model."""

    path: str
    module: nn.Module
    graph: fx.Graph
    # Nodes whose tensor an in-place operation may change while another node still reads it.
    volatile: set[fx.Node] = field(default_factory=set)
    reads: Reads = field(default_factory=Reads)
    concrete_args: Mapping[str, object] = field(default_factory=dict)
    why_not_retraceable: str | None = None  # Set if tracing the module again would not give this graph.
    bypassed: Container[nn.Module] = ()  # The modules whose hooks the graph was made without.

    def fetch(self, node: fx.Node) -> Any:
        """Return the module that a node calls, or the attribute that it reads."""
        value: object = self.module
        for name in str(node.target).split("."):
            state = vars(value)
            registries = (state.get(kind, {}) for kind in ("_modules", "_parameters", "_buffers"))
            value = next((each for each in registries if name in each), state).get(name)
        return value

    def called(self, node: fx.Node) -> nn.Module | None:
        return self.fetch(node) if node.op == "call_module" else None

    def called_modules(self) -> list[nn.Module]:
        return [module for node in self.graph.nodes if (module := self.called(node)) is not None]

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

    def nodes_of(self, *kinds: Kind) -> Iterator[fx.Node]:
        """Yield the nodes of these kinds. The caller may change the graph meanwhile."""
        return (node for node in list(self.graph.nodes) if self.kind(node) in kinds)

    def operands(self, node: fx.Node) -> list[fx.Node]:
        """Return the nodes that an operation computes on, without its sizes, masks and options."""
        op = self.op(node)
        if op is None:
            return []
        values = [node.args[index] for index in op.operands if index < len(node.args)]
        if op.kind is Kind.CONCAT:
            values = list(values[0]) if values and isinstance(values[0], list | tuple) else []
        return [value for value in values if isinstance(value, fx.Node)]

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """Return the users that read a node's values, and not just its shape or type."""
        return [user for user in node.users if self.kind(user) is not Kind.METADATA]

    def absorb(self, layer: fx.Node, steps: Sequence[fx.Node]) -> None:
        """Remove the chain of ``steps`` after a layer that now computes them itself."""
        if steps and steps[-1] in self.volatile:
            self.volatile.add(layer)
        for step in reversed(steps):
            step.replace_all_uses_with(layer)
            self.graph.erase_node(step)

    def leads_to_untraced(self, node: fx.Node) -> bool:
        """Return whether a node may be a view that is handed to untraced code or a hook, which may write into it."""
        if self.kind(node) not in ALIASING:
            return False
        modules = (module for user in node.users if not self.kind(user) and (module := self.called(user)) is not None)
        writes = any(has_hooks(each) or not user_class(each).__module__.startswith(_KNOWN) for each in modules)
        return writes or any(map(self.leads_to_untraced, node.users))

    def owner(self, node: fx.Node) -> str:
        """Return the full name of the module that a node calls, or else of the one in whose forward it stands."""
        return join(self.path, str(node.target) if node.op == "call_module" else node.meta.get("owner", ""))

    def name(self, node: fx.Node) -> str:
        """Return the name of a node in the plan."""
        return self.owner(node) if node.op == "call_module" else join(self.owner(node), node.name)

    def is_in_place(self, node: fx.Node) -> bool:
        return writes_in_place(node, self.called(node))

    def is_tensor(self, node: fx.Node, depth: int = 8) -> bool:
        """Return whether a node is sure to be a tensor."""
        if node.op == "get_attr":
            return isinstance(self.fetch(node), Tensor)
        if node.meta.get("is_tensor"):
            return True
        kind = self.kind(node)
        if kind in ARITHMETIC or kind in ALIASING:  # These also apply to sizes, tuples and dicts.
            if node.op == "call_method":
                return True
            operands = self.operands(node) if node.target is not unpack and depth > 0 else []
            return any(self.is_tensor(each, depth - 1) for each in operands)
        if kind is not None:
            return kind is not Kind.METADATA
        # Had it been anything else, a layer that took it would have failed.
        return any(self.kind(user) in (Kind.CONV, Kind.LINEAR) and user.args[:1] == (node,) for user in node.users)

    def constants(self) -> set[fx.Node]:
        """Return the nodes that depend on parameters and buffers alone."""
        found: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node.op in ("placeholder", "output") or node in self.volatile:
                continue
            name = name_of(node)
            if node.op in ("call_function", "call_method") and (is_random(name) or "normal" in name):
                continue
            casts = node.op == "call_method" and node.target in CASTS
            if all(each in found for each in node.all_input_nodes[: 1 if casts else None]):
                found.add(node)
        return found
