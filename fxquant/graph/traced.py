"""Modules that run a graph, and survive copying and pickling with nothing lost."""

import copy
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph.chains import grouped
from fxquant.graph.region import Region
from fxquant.graph.untraced import paused
from fxquant.utils.modules import plain_attributes


@dataclass(frozen=True)
class _Reference:
    name: str


def _flatten(graph: fx.Graph) -> list[tuple[Any, ...]]:
    """A graph as plain rows. fx pickles source code and traces it again, which would bake in ``self.training``."""

    def target(node: fx.Node) -> Any:
        # Some of torch's functions are closures, which pickle cannot find by their own name.
        local = "<locals>" in getattr(node.target, "__qualname__", "")
        name = torch.overrides.resolve_name(node.target) if local else None
        return _Reference(name) if name else node.target

    def refer(node: fx.Node) -> Any:
        return _Reference(node.name)

    return [(node.op, target(node), fx.map_arg((node.args, node.kwargs), refer), node.name) for node in graph.nodes]


def _rebuild(rows: list[tuple[Any, ...]]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for op, target, arguments, name in rows:
        args, kwargs = fx.node.map_aggregate(arguments, lambda a: nodes[a.name] if isinstance(a, _Reference) else a)
        target = pkgutil.resolve_name(target.name) if isinstance(target, _Reference) else target
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
    return graph


_GRAPH_STATE = frozenset(plain_attributes(fx.GraphModule(nn.Module(), fx.Graph())))


class TracedModule(fx.GraphModule):
    """A GraphModule that keeps all children, hooks and plain attributes of the model that it was traced from."""

    @classmethod
    def over(cls, model: nn.Module, graph: fx.Graph) -> "TracedModule":
        """A module that runs ``graph`` on the very children and parameters of ``model``."""
        self = _blank(type(model).__name__)
        vars(self).update({name: value for name, value in vars(model).items() if name not in _GRAPH_STATE})
        vars(self).setdefault("_model_class", None if isinstance(model, fx.GraphModule) else type(model))
        self.graph = graph
        return self

    def recompile(self) -> Any:
        """``graph`` and ``code`` show every step. The forward pass runs some of them together."""
        code = super().recompile()
        if (faster := grouped(Region("", self, self.graph))) is not None:
            type(self).forward = _function(faster)
        return code

    @staticmethod
    def can_hold(model: nn.Module) -> bool:
        """False if the model uses a name that GraphModule needs for itself."""
        return isinstance(model, fx.GraphModule) or not any(hasattr(model, name) for name in ("graph", "code", "meta"))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            state = vars(self)
            if name.startswith("__") or not state.get("_model_class"):
                raise
            member = inspect.getattr_static(state["_model_class"], name, self)
            if member is self:
                raise
            if inspect.isfunction(member) and name not in state.get("_preserved_methods", ()):
                raise AttributeError(f"To keep the method {name!r}, list it in 'preserve_attr'.") from None
            return member.__get__(self, state["_model_class"]) if hasattr(member, "__get__") else member

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
        own = {name: value for name, value in vars(self).items() if name not in _GRAPH_STATE}
        own.pop("_compiled_call_impl", None)
        return own, _flatten(self.graph)

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[Any, ...]]]) -> None:
        vars(self).update(state[0])
        self.graph = _rebuild(state[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__name__,), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedModule":
        twin = memo[id(self)] = _blank(type(self).__name__)
        own, rows = self.__getstate__()
        twin.__setstate__((copy.deepcopy(own, memo), rows))
        return twin

    def _replicate_for_data_parallel(self) -> "TracedModule":
        # GraphModule's own would generate the code again for every device in every step.
        replica = object.__new__(type(self))
        vars(replica).update(vars(nn.Module._replicate_for_data_parallel(self)))
        return replica


def _blank(name: str) -> TracedModule:
    return TracedModule(nn.Module(), fx.Graph(), name)


def _function(graph: fx.Graph) -> Any:
    holder = fx.GraphModule(nn.Module(), fx.Graph())
    holder.graph = graph
    return type(holder).forward


class Program:
    """A graph as a function of the module that its targets are relative to. If given, ``faster`` runs in its place."""

    def __init__(self, graph: fx.Graph, faster: fx.Graph | None = None) -> None:
        self.graph, self.faster, self.run = graph, faster, _function(faster or graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return _program, tuple(_flatten(each) for each in (self.graph, self.faster) if each is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self  # It holds no state and never changes.


def _program(*graphs: list[tuple[Any, ...]]) -> Program:
    return Program(*map(_rebuild, graphs))


class TracedForward(nn.Module):
    """Mixed into a traced module that untraced code calls, and may inspect, index or iterate over."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program = vars(self).get("_program")
        if program is None:  # A slice of a Sequential has its class, but not its graph.
            return self.float_class.forward(self, *args, **kwargs)  # type: ignore[union-attr]
        with paused():
            return program.run(self, *args, **kwargs)


def regions_of(model: nn.Module) -> Iterator[Region]:
    """The graphs that a prepared model runs."""
    for path, module in model.named_modules():
        if isinstance(module, TracedModule):
            yield Region(path, module, module.graph)
        elif "_program" in vars(module):
            yield Region(path, module, vars(module)["_program"].graph)
