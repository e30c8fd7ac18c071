"""Traces one forward. A child whose own forward cannot be traced stays in the graph as a call."""

import functools
import inspect
import itertools
import os
import sys
import threading
import traceback
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from fxquant.errors import ConfigError, unknown
from fxquant.graph.ambient import refuse_ambient
from fxquant.graph.bytecode import is_user_file
from fxquant.graph.guards import LITERALS, Reads
from fxquant.graph.isolation import isolated
from fxquant.graph.ops import module_op
from fxquant.graph.origin import Call, Origin
from fxquant.graph.proxy import Lent, Member, Untraceable, Value
from fxquant.graph.region import Region
from fxquant.graph.watch import Containers, Watch, grad_and_autocast_state
from fxquant.kinds import ALIASING
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.modules import MODULE_STATE, is_inserted, join, own_modules, plain_attributes, user_class

CONSTANT = "_constant"  # With a number, the name of a buffer that holds a tensor which the forward made.
_BOOKKEEPING = (MODULE_STATE | {"float_class", *dir(nn.Module)}) - {"forward"}


@dataclass(frozen=True)
class Obstacle:
    """Why a forward stays Python, and where in the source."""

    reason: str
    location: str = ""

    @classmethod
    def from_error(cls, error: BaseException, module: nn.Module) -> "Obstacle":
        reason = str(error) if isinstance(error, Untraceable) else f"tracing it fails: {error}".split("\n")[0]
        frames = [(f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__)]
        frames = [(code, line) for code, line in frames if is_user_file(code.co_filename)]
        if not frames and (code := getattr(inspect.unwrap(type(module).forward), "__code__", None)):
            frames = [(code, code.co_firstlineno)]
        return cls(reason, f"{os.path.basename(frames[-1][0].co_filename)}:{frames[-1][1]}" if frames else "")


def expect(value: Any, expected: Any, name: str) -> None:
    """Guards an argument that ``concrete_args`` has fixed."""
    if value is not expected and not (torch.equal(value, expected) if torch.is_tensor(value) else value == expected):
        raise ConfigError(f"{name!r} was fixed to {expected!r} by concrete_args. Prepare again to pass {value!r}.")


class SoundTracer(fx.Tracer):
    """Records a graph that equals the forward for every input and mode, or raises. Each tracer makes one graph.

    It sees the user's code alone: no hook runs, and nothing that preparing has added to a module or its class.
    ``obstacles`` collects the children that turn out to be untraceable. Those in ``apart`` stay calls too, although
    they could be traced. ``labels`` names the modules in origins, if not by their paths.
    """

    def __init__(
        self,
        root: nn.Module,
        is_leaf: Callable[[nn.Module], bool],
        obstacles: dict[nn.Module, Obstacle],
        apart: Collection[nn.Module] = (),
        labels: Mapping[nn.Module, str] | None = None,
    ) -> None:
        super().__init__()
        self._root, self._is_leaf, self._obstacles, self._apart = root, is_leaf, obstacles, apart
        self._paths = {module: path for path, module in own_modules(root).items()}
        self._labels = self._paths if labels is None else labels
        self._owner, self._calls = root, tuple[Call, ...]()
        self._numbers = itertools.count()
        self._constants: dict[str, Tensor] = {}
        self.reads = Reads()
        self._watch = Watch(lambda value: self._region().is_tensor(value.node), self.reads)

    def trace_forward(self, concrete_args: Mapping[str, Any]) -> fx.Graph:
        """Return the graph of the root's forward, with the same signature."""
        return self._trace(self._root, "forward", functools.partial(self._parameters, concrete_args))

    def trace_call(
        self, module: nn.Module, method: str, arguments: Callable[[Callable[[bool], fx.Proxy]], Any]
    ) -> fx.Graph:
        """Return the graph of one call of a part of the root.

        ``arguments(new_input)`` gives its args and kwargs, and tells ``new_input`` whether each input is a tensor.
        """

        def new_input(is_tensor: bool) -> fx.Proxy:
            proxy = self.create_proxy("placeholder", f"input_{len(self.graph.nodes)}", (), {})
            proxy.node.meta["is_tensor"] = is_tensor
            return proxy

        return self._trace(module, method, lambda _: arguments(new_input))

    def _trace(self, module: nn.Module, method: str, arguments: Callable[[Any], Any]) -> fx.Graph:
        self._entry = module, method, arguments
        self._names = dict(reversed(list(self._named_tensors())))

        def trace() -> fx.Graph:
            self._modes = grad_and_autocast_state()
            with self._attributes_watched():
                return self.trace(getattr(user_class(module), method))

        graph = isolated(self, trace, lambda: setattr(self._watch, "cancelled", True))
        for name, constant in self._constants.items():
            self._root.register_buffer(name, constant, persistent=False)
        for node in graph.nodes:
            node.type = None  # Annotations would have to be importable wherever the graph is unpickled.
        return graph

    def _named_tensors(self) -> Iterator[tuple[int, str]]:
        for holder in (lambda m: m._parameters, lambda m: m._buffers, plain_attributes):
            for module, path in self._paths.items():
                for name, value in holder(module).items():
                    if isinstance(value, Tensor) and not (name.startswith(CONSTANT) and module is self._root):
                        yield id(value), join(path, name)

    def _region(self) -> Region:
        return Region("", self._root, self.graph)

    @contextmanager
    def _attributes_watched(self) -> Iterator[None]:
        own, get_ident, plain = threading.get_ident(), threading.get_ident, object.__getattribute__

        def read(module: nn.Module, name: str) -> Any:
            if get_ident() != own or name.startswith("__") or module not in self._paths:
                return plain(module, name)
            return self._read(module, name)

        nn.Module.__getattribute__ = read  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__

    def _read(self, module: nn.Module, name: str) -> Any:
        """``module.name``. The mode and plain tensors are read at run time, as parameters are."""
        if name == "training":
            return self.create_proxy("get_attr", join(self._paths[module], name), (), {})
        if name not in _BOOKKEEPING:
            self.reads.attributes[module, name] = None
        value = object.__getattribute__(module, name)
        if name == "_modules" and any(map(is_inserted, value.values())):
            return {key: child for key, child in value.items() if not is_inserted(child)}
        if type(value) is types.MethodType and value.__self__ is module and name not in vars(module):
            function = getattr(user_class(module), name, None)
            if type(function) is types.FunctionType:
                is_own = name == "forward" or is_user_file(inspect.unwrap(function).__code__.co_filename)
                return _Method(self, module, name, function) if is_own else function.__get__(module)
        refuse_ambient(value)
        return self.getattr(name, value, None)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> tuple[Any, list[Any]]:
        self.root, (module, method, arguments) = self._root, self._entry
        args, kwargs = arguments(root_fn)
        self.reads.attributes[module, method] = None

        def call() -> Any:
            with self._watch.active(), self.inside(module, method, args, kwargs):
                if method == "forward" and (module_op(module) or isinstance(module, QuantizedLayer)):
                    return self.create_proxy("call_module", self._paths[module], args, kwargs)
                given = Containers((args, tuple(kwargs.values())))
                result = self._checked(module, lambda: root_fn(module, *args, **kwargs))
                if given.changed():
                    raise Untraceable("it changes a list or dict that it is given")
                return result

        return call, []

    def _parameters(self, concrete_args: Mapping[str, Any], forward: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        for name in set(concrete_args) - {each.name for each in parameters}:
            raise unknown("argument in concrete_args", name, [each.name for each in parameters])
        values: dict[str, Any] = {}
        defaults: tuple[Any, ...] = ()
        for each in parameters:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise Untraceable("it takes *args or **kwargs")
            if each.default is not each.empty or defaults:
                defaults = (concrete_args.get(each.name, each.default),)
                if not isinstance(defaults[0], LITERALS):
                    raise Untraceable(f"its argument {each.name!r} has no plain default")
            values[each.name] = self.create_proxy("placeholder", each.name, defaults, {})
        for name, value in concrete_args.items():
            self.create_proxy("call_function", expect, (values[name], value, name), {})
            values[name] = value
        return tuple(values.pop(each.name) for each in parameters if each.kind is not each.KEYWORD_ONLY), values

    @contextmanager
    def inside(self, module: nn.Module, method: str, args: Any, kwargs: Any) -> Iterator[None]:
        """Have the nodes that are made meanwhile remember this call."""
        dynamic = frozenset(key for key, each in (*enumerate(args), *kwargs.items()) if type(each) in (Value, Member))
        outer = self._calls
        self.reads.called.add(module)
        self._calls += (Call(self.label(module), method, next(self._numbers), dynamic),)
        try:
            yield
        finally:
            self._calls = outer

    def label(self, module: nn.Module) -> str:
        return self._labels.get(module, f"<new> {self._paths[module]}")

    def _checked(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        held, owner, self._owner = Containers.held_by(module), self._owner, module
        try:
            result = forward()
            if held.changed():
                raise Untraceable("it stores a value outside the call")
            return result
        finally:
            self._owner = owner
            held.restore()

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if m not in self._paths:
            raise Untraceable("it calls a module that is not one of its own")
        self._check_modes()
        given, last = Containers((args, tuple(kwargs.values()))), next(iter(reversed(self.graph.nodes)))
        seen: list[Any] = []  # The result of a module that is kept apart, if its call has no other effect.
        if m not in self._obstacles and not self._is_leaf(m):
            try:
                result = self._checked(m, lambda: m.forward(*args, **kwargs))
                if m not in self._apart:
                    return result
                seen = [] if given.changed() else [pytree.tree_map(self._described, result)]
            except (Exception, Untraceable) as error:
                self._watch.resume()
                self._obstacles[m] = Obstacle.from_error(error, m)
            given.restore()
            while (newest := next(iter(reversed(self.graph.nodes)))) is not last:
                self.graph.erase_node(newest)
        if m not in self._apart and is_user_file(type(m).__call__.__code__.co_filename):
            raise Untraceable("it calls a module that has its own __call__")
        with self.inside(m, "forward", args, kwargs):
            result = self.create_proxy("call_module", self._paths[m], args, kwargs)
        if m in self._apart and (op := module_op(m)) and op.kind not in ALIASING:
            result.node.meta["is_tensor"] = True
        if seen and all(type(each) in (*LITERALS, _Result) for each in pytree.tree_leaves(seen)):
            return pytree.tree_map_with_path(functools.partial(_part_of, result), seen[0])
        self._lend(given)
        return result

    def _described(self, value: Any) -> Any:
        return _Result(self._region().is_tensor(value.node)) if type(value) in (Value, Member) else value

    def _lend(self, given: Containers) -> None:
        for container, _ in given.saved:
            if not container:
                raise Untraceable("it passes an empty list or dict to untraced code, which may fill it")
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                if isinstance(container[key], Value):
                    container[key] = Lent(self)

    def _check_modes(self) -> None:
        if grad_and_autocast_state() != self._modes:
            raise Untraceable("it switches gradients or autocast")

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> fx.Proxy:
        self._check_modes()
        proxy = super().create_proxy(kind, target, args, kwargs, *rest, **named)
        proxy.node.meta["owner"] = self._paths[self._owner]
        written = kwargs.get("out", args[0] if args and self._region().is_in_place(proxy.node) else None)
        if isinstance(written, Tensor) and id(written) not in self._names:
            raise Untraceable("it writes into a tensor that it made from constants")
        self._watch.made(proxy)
        return proxy

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(kind, target, *args, **kwargs)
        if kind != "get_attr":
            place = "" if kind == "call_module" else f"{self._source_line()} {getattr(target, '__name__', target)}"
            module = self._calls[-1].module if self._calls else self.label(self._entry[0])
            node.meta["origin"] = Origin(module, place, self._calls, next(self._numbers))
        return node

    @staticmethod
    def _source_line() -> str:
        """The innermost line of the user's code, counted from the start of its function."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not _Method.__call__.__code__:
            if is_user_file(frame.f_code.co_filename):
                return f"{frame.f_code.co_name}+{frame.f_lineno - frame.f_code.co_firstlineno}"
            frame = frame.f_back
        return ""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Value(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if id(attr_val) in self._names:
            return self.create_proxy("get_attr", self._names[id(attr_val)], (), {})
        return attr_val

    def attribute(self, value: Value, name: str) -> Any:
        """``value.name``. The shape of a parameter is bound now, so that code may branch on it."""
        if name in ("shape", "size", "ndim", "dim") and type(value) is Value and value.node.op == "get_attr":
            parameter = self._region().fetch(value.node)
            if isinstance(parameter, nn.Parameter):
                path, _, own_name = str(value.node.target).rpartition(".")
                self.reads.shapes[self._root.get_submodule(path), own_name] = None
                return getattr(parameter, name)
        member = Member(value, name)
        self._watch.made(member)
        return member

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy):
            return a.node
        if isinstance(a, nn.Module):
            raise Untraceable("it passes a module to untraced code")
        if isinstance(a, Tensor):
            if id(a) in self._names:
                return self.create_node("get_attr", self._names[id(a)], (), {})
            if a.requires_grad:
                raise Untraceable("it uses a parameter that is not one of its own")
            # Each call gets a new tensor, as it did when the forward made one.
            constant = self.create_node("get_attr", self._constant_name(a), (), {})
            return self.create_node("call_method", "clone", (constant,), {})
        if type(a) is OrderedDict:
            return self.create_node("call_function", OrderedDict, (super().create_arg(list(a.items())),), {})
        if isinstance(a, dict | list) and type(a) not in (dict, list):
            raise Untraceable(f"it builds a {type(a).__name__}")
        return super().create_arg(a)

    def _constant_name(self, value: Tensor) -> str:
        """Return the name of a buffer for ``value``: that of an earlier trace, if it has one."""
        earlier = {name: each for name, each in self._root._buffers.items() if name.startswith(CONSTANT)}
        for name, each in earlier.items():
            alike = each is not None and (each.dtype, each.device) == (value.dtype, value.device)
            if alike and torch.equal(each, value):  # type: ignore[arg-type]
                return name
        names = (f"{CONSTANT}{number}" for number in itertools.count(len(self._constants)))
        name = next(each for each in names if each not in earlier and each not in self._constants)
        self._constants[name] = value
        return name


class _Method:
    """A method of the user's class, bound to its module, whose calls the tracer notes."""

    def __init__(self, tracer: SoundTracer, module: nn.Module, name: str, function: types.FunctionType) -> None:
        self.tracer, self.name = tracer, name
        self.__self__, self.__wrapped__ = module, function.__get__(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.tracer.inside(self.__self__, self.name, args, kwargs):
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@dataclass(frozen=True)
class _Result:
    is_tensor: bool


def _part_of(result: fx.Proxy, keys: Any, described: Any) -> Any:
    """Return the proxy for one leaf of the result of a module that is kept apart."""
    if type(described) is not _Result:
        return described
    for key in keys:
        result = key.get(result)
        result = result.tracer.proxy(result.node)
        result.node.meta.pop("origin")
    result.node.meta["is_tensor"] = described.is_tensor
    return result
