"""Traces one forward. A child whose own forward cannot be traced stays in the graph as a call."""

import contextvars
import functools
import inspect
import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target
from torch.utils import _pytree as pytree

from fxquant.errors import ConfigError, unknown
from fxquant.graph import cpython
from fxquant.graph.cpython import Untraceable
from fxquant.graph.ops import module_op
from fxquant.graph.origin import MethodCall, Origin
from fxquant.graph.region import LITERALS, Reads, Region
from fxquant.graph.tracing import soundness
from fxquant.graph.tracing.isolation import isolated
from fxquant.graph.tracing.proxy import Member, StaleItem, Value
from fxquant.graph.tracing.soundness import ContainerSnapshot, Obstacle
from fxquant.graph.user_code import is_user_file, user_code
from fxquant.kinds import ALIASING
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.logger import logger
from fxquant.utils.modules import MODULE_STATE, is_inserted, join, own_modules, plain_attributes, user_class

CONSTANT = "_constant"  # With a number, the name of a buffer that holds a tensor which the forward made.
_BOOKKEEPING = (MODULE_STATE | {"float_class", *dir(nn.Module)}) - {"forward"}

Args = tuple[object, ...]
Kwargs = dict[str, object]
NewInput = Callable[[bool], fx.Proxy]  # Adds an input to the graph, given whether that is sure to be a tensor.


def expect(value: object, expected: Any, name: str) -> None:
    """Raise if an argument differs from the value that ``concrete_args`` has fixed."""
    if value is expected or (torch.equal(value, expected) if isinstance(value, Tensor) else value == expected):
        return
    raise ConfigError(f"{name!r} was fixed to {expected!r} by concrete_args. Prepare again to pass {value!r}.")


class SoundTracer(fx.Tracer):
    """Records a graph that equals the forward for every input and mode, or raises. Each tracer makes one graph.

    It sees the user's code alone: no hook runs, and nothing that preparing has added to a module or its class.
    ``obstacles`` collects the children that turn out to be untraceable. Those in ``not_inlined`` stay calls too,
    although they could be traced. ``labels`` names the modules in origins, if not by their paths.
    """

    _checks_itself = True

    def __init__(
        self,
        root: nn.Module,
        is_leaf: Callable[[nn.Module], bool],
        obstacles: dict[nn.Module, Obstacle],
        not_inlined: Collection[nn.Module] = (),
        labels: Mapping[nn.Module, str] | None = None,
    ) -> None:
        super().__init__()
        self._root, self._is_leaf, self._obstacles, self._not_inlined = root, is_leaf, obstacles, not_inlined
        self._paths = {module: path for path, module in own_modules(root).items()}
        self._labels = self._paths if labels is None else labels
        self._tensor_names = dict(reversed(list(self._named_tensors())))  # By id. A tied tensor keeps its first name.
        self._lasting = set(self._tensor_names)  # These, and the other tensors that outlive a call.
        self._owner, self._calls = root, tuple[MethodCall, ...]()
        self._numbers = itertools.count()
        self._constants: dict[str, Tensor] = {}
        self.reads = Reads()
        self._held = ContainerSnapshot(())  # What the innermost running forward must leave as it is.
        self.monitor = soundness.monitor(
            lambda value: self._region().is_tensor(value.node), self.reads, lambda value: self._held.watch(value)
        )

    def trace_forward(self, concrete_args: Mapping[str, object]) -> fx.Graph:
        """Return the graph of the root's forward, with the same signature."""
        return self._trace(self._root, "forward", functools.partial(self._placeholders, concrete_args))

    def trace_call(
        self, module: nn.Module, method: str, arguments: Callable[[NewInput], tuple[Args, Kwargs]]
    ) -> fx.Graph:
        """Return the graph of one call of a part of the root. ``arguments`` makes the arguments of that call."""

        def new_input(is_tensor: bool) -> fx.Proxy:
            proxy = self.create_proxy("placeholder", f"input_{len(self.graph.nodes)}", (), {})
            proxy.node.meta["is_tensor"] = is_tensor
            return proxy

        return self._trace(module, method, lambda: arguments(new_input))

    def _trace(self, module: nn.Module, method: str, arguments: Callable[[], tuple[Args, Kwargs]]) -> fx.Graph:
        if self._checks_itself and not _passes_self_check():
            raise Untraceable(f"tracing is not reliable with {cpython.VERSIONS}")
        self._entry = module, method, arguments
        function = getattr(user_class(module), method)
        graph = isolated(self, lambda: self.trace(function), lambda: setattr(self.monitor, "cancelled", True))
        for name, constant in self._constants.items():
            self._root.register_buffer(name, constant, persistent=False)
        for node in graph.nodes:
            node.type = None  # Annotations would have to be importable wherever the graph is unpickled.
        return graph

    def _named_tensors(self) -> Iterator[tuple[int, str]]:
        for tensors_of in (lambda m: m._parameters, lambda m: m._buffers, plain_attributes):
            for module, path in self._paths.items():
                for name, value in tensors_of(module).items():
                    if isinstance(value, Tensor) and not (name.startswith(CONSTANT) and module is self._root):
                        yield id(value), join(path, name)

    def _region(self) -> Region:
        return Region("", self._root, self.graph)

    def label(self, module: nn.Module) -> str:
        return self._labels.get(module, f"<new> {self._paths[module]}")

    def create_args_for_root(
        self, root_fn: Callable[..., object], is_module: bool, concrete_args: object = None
    ) -> tuple[Callable[[], object], list[object]]:
        self.root, (module, method, arguments) = self._root, self._entry
        self._modes = soundness.grad_and_autocast_state()
        args, kwargs = arguments()
        self.reads.attributes[module, method] = None

        def call() -> object:
            refusing = soundness.RefusingDraws(self._lasting)
            with self.monitor.active(self._read), refusing, self.inside(module, method, args, kwargs):
                if method == "forward" and (module_op(module) or isinstance(module, QuantizedLayer)):
                    return self.create_proxy("call_module", self._paths[module], args, kwargs)
                given = ContainerSnapshot((args, tuple(kwargs.values())))
                result = self._run_without_effects(module, method, lambda: root_fn(module, *args, **kwargs))
                if given.changed():
                    raise Untraceable("it changes a list or dict that it is given")
                return result

        return call, []

    def _placeholders(self, concrete_args: Mapping[str, object]) -> tuple[Args, Kwargs]:
        parameters = list(inspect.signature(user_class(self._root).forward).parameters.values())[1:]
        for name in set(concrete_args) - {each.name for each in parameters}:
            raise unknown("argument in concrete_args", name, [each.name for each in parameters])
        values: Kwargs = {}
        defaults: Args = ()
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

    def _read(self, module: nn.Module, name: str) -> object:
        """Return ``module.name``. The graph reads ``training`` and plain tensors at run time, as it does parameters."""
        if name.startswith("__") or module not in self._paths:
            return object.__getattribute__(module, name)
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
                if name != "forward":  # That is read from every child, traced or not.
                    self._held.watch(function)
                is_own = name == "forward" or user_code(function)
                return _RecordedMethod(self, module, name, function) if is_own else function.__get__(module)
        soundness.refuse_changing_state(value)
        if name not in _BOOKKEEPING:
            self._held.watch(value)
        return self.getattr(name, value, None)

    def getattr(self, attr: str, attr_val: object, parameter_proxy_cache: object) -> object:
        if id(attr_val) in self._tensor_names:
            return self.create_proxy("get_attr", self._tensor_names[id(attr_val)], (), {})
        return attr_val

    def attribute(self, value: Value, name: str) -> object:
        """Return ``value.name``. The shape of a parameter is read now, so that code may branch on it."""
        if name in ("shape", "size", "ndim", "dim") and type(value) is Value and value.node.op == "get_attr":
            parameter = self._region().fetch(value.node)
            if isinstance(parameter, nn.Parameter):
                path, _, own_name = str(value.node.target).rpartition(".")
                self.reads.shapes[self._root.get_submodule(path), own_name] = None
                return getattr(parameter, name)
        member = Member(value, name)
        self.monitor.note_proxy(member)
        return member

    @contextmanager
    def inside(self, module: nn.Module, method: str, args: Args, kwargs: Kwargs) -> Iterator[None]:
        """Put this call into the origins of the nodes that are made meanwhile."""
        given: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
        dynamic = frozenset(key for key, each in given if type(each) in (Value, Member))
        outer = self._calls
        self.reads.called.add(module)
        self._calls += (MethodCall(self.label(module), method, next(self._numbers), dynamic),)
        try:
            yield
        finally:
            self._calls = outer

    def _run_without_effects(self, module: nn.Module, method: str, call: Callable[[], object]) -> object:
        """Return ``call()``, or raise if it changes a container that ``module`` holds, or an object it reads."""
        held, outer = ContainerSnapshot(plain_attributes(module).values(), self._lasting), (self._owner, self._held)
        self._owner, self._held = module, held
        try:
            held.watch(getattr(user_class(module), method))
            result = call()
            self.monitor.check_running()
            if held.changed():
                raise Untraceable(soundness.STORES)
            return result
        finally:
            self._owner, self._held = outer
            held.restore()

    def call_module(self, m: nn.Module, forward: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if m not in self._paths:
            raise Untraceable("it calls a module that is not one of its own")
        self._check_modes()
        given, last = ContainerSnapshot((args, tuple(kwargs.values()))), next(iter(reversed(self.graph.nodes)))
        outline: list[object] = []  # The structure of the result, if the module is traced only to learn that.
        if m not in self._obstacles and not self._is_leaf(m):
            settings, names = dict(self.reads.settings), set(self.reads.names)
            try:
                inlined = self._run_without_effects(m, "forward", lambda: m.forward(*args, **kwargs))
                if m not in self._not_inlined:
                    return inlined
                outline = [] if given.changed() else [pytree.tree_map(self._outlined, inlined)]
            except (Exception, Untraceable) as error:
                self.monitor.resume()
                self._obstacles[m] = Obstacle.from_error(error, m)
                self.reads.settings, self.reads.names = settings, names  # Python code may change what it reads.
            given.restore()
            while (newest := next(iter(reversed(self.graph.nodes)))) is not last:
                self.graph.erase_node(newest)
        if m not in self._not_inlined and is_user_file(type(m).__call__.__code__.co_filename):
            raise Untraceable("it calls a module that has its own __call__")
        with self.inside(m, "forward", args, kwargs):
            result = self.create_proxy("call_module", self._paths[m], args, kwargs)
        if m in self._not_inlined and (op := module_op(m)) and op.kind not in ALIASING:
            result.node.meta["is_tensor"] = True
        if outline and all(type(each) in (*LITERALS, _Computed) for each in pytree.tree_leaves(outline)):
            return pytree.tree_map_with_path(functools.partial(_part_of, result), outline[0])
        self._mark_stale(given)
        return result

    def _outlined(self, value: object) -> object:
        return _Computed(self.monitor.is_tensor(value)) if type(value) is Value or type(value) is Member else value

    def _mark_stale(self, given: ContainerSnapshot) -> None:
        """Make the items of the containers that untraced code has received unreadable for the rest of the trace."""
        for container, _ in given.saved:
            if not container:
                raise Untraceable("it passes an empty list or dict to untraced code, which may fill it")
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                if isinstance(container[key], Value):
                    container[key] = StaleItem(self)

    def _check_modes(self) -> None:
        if soundness.grad_and_autocast_state() != self._modes:
            raise Untraceable(soundness.SWITCHES_MODE)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Value(node, self)

    def create_proxy(self, kind: str, target: Target, args: Args, kwargs: Kwargs, *rest: Any, **named: Any) -> fx.Proxy:
        self._check_modes()
        proxy = super().create_proxy(kind, target, args, kwargs, *rest, **named)
        proxy.node.meta["owner"] = self._paths[self._owner]
        written = kwargs.get("out", args[0] if args and self._region().is_in_place(proxy.node) else None)
        if isinstance(written, Tensor) and id(written) not in self._tensor_names:
            raise Untraceable("it writes into a tensor that it made from constants")
        self.monitor.note_proxy(proxy)
        return proxy

    def create_node(self, kind: str, target: Target, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(kind, target, *args, **kwargs)
        if kind != "get_attr":
            place = "" if kind == "call_module" else f"{_source_line()} {getattr(target, '__name__', target)}"
            module = self._calls[-1].module if self._calls else self.label(self._entry[0])
            node.meta["origin"] = Origin(module, place, self._calls, next(self._numbers))
        return node

    def create_arg(self, a: object) -> Argument:
        if isinstance(a, fx.Proxy):
            return a.node
        if isinstance(a, nn.Module):
            raise Untraceable("it passes a module to untraced code")
        if isinstance(a, Tensor):
            if id(a) in self._tensor_names:
                return self.create_node("get_attr", self._tensor_names[id(a)], (), {})
            if a.requires_grad:
                raise Untraceable("it uses a parameter that is not one of its own")
            if id(a) in self._lasting:
                raise Untraceable(soundness.OUTSIDE_TENSOR)
            # Each call gets a new tensor, as it did when the forward made one.
            constant = self.create_node("get_attr", self._constant_name(a), (), {})
            return self.create_node("call_method", "clone", (constant,), {})
        if type(a) is OrderedDict:
            return self.create_node("call_function", OrderedDict, (super().create_arg(list(a.items())),), {})
        if isinstance(a, dict | list) and type(a) not in (dict, list):
            raise Untraceable(f"it builds a {type(a).__name__}")
        return super().create_arg(a)

    def _constant_name(self, value: Tensor) -> str:
        """Return the name of a buffer for ``value``, which is that of an earlier trace if one holds the same."""
        earlier = {name: each for name, each in self._root._buffers.items() if name.startswith(CONSTANT)}
        for name, each in earlier.items():
            if each is not None and (each.dtype, each.device) == (value.dtype, value.device) and each.equal(value):
                return name
        names = (f"{CONSTANT}{number}" for number in itertools.count(len(self._constants)))
        name = next(each for each in names if each not in earlier and each not in self._constants)
        self._constants[name] = value
        return name


class _RecordedMethod:
    """A method of the user's class, bound to its module, whose calls go into the origins of nodes."""

    def __init__(self, tracer: SoundTracer, module: nn.Module, name: str, function: types.FunctionType) -> None:
        self.tracer, self.name = tracer, name
        self.__self__, self.__wrapped__ = module, function.__get__(module)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with self.tracer.inside(self.__self__, self.name, args, kwargs):
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)


def _source_line() -> str:
    """Return the innermost line of the user's code in the running method, counted from the start of its function."""
    for frame in cpython.stack():
        if frame.f_code is _RecordedMethod.__call__.__code__:
            break
        if is_user_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_name}+{frame.f_lineno - frame.f_code.co_firstlineno}"
    return ""


@dataclass(frozen=True)
class _Computed:
    """Marks the part of a module's result that a node computes."""

    is_tensor: bool


def _part_of(result: fx.Proxy, keys: pytree.KeyPath, leaf: object) -> object:
    """Return the proxy for the leaf at ``keys`` in the result of a module that is not inlined."""
    if type(leaf) is not _Computed:
        return leaf
    for key in keys:
        result = result.tracer.proxy(key.get(result).node)
        result.node.meta.pop("origin")
    result.node.meta["is_tensor"] = leaf.is_tensor
    return result


@functools.cache
def _passes_self_check() -> bool:
    """Return whether the tracer judges the samples of ``cpython.py`` rightly, and warn if not."""

    def is_traceable(sample: nn.Module) -> bool:
        tracer = SoundTracer(sample, lambda _: False, {})
        tracer._checks_itself = False
        try:
            tracer.trace_forward({})
        except (Exception, Untraceable):
            return False
        return True

    misjudged = contextvars.Context().run(cpython.misjudged_sample, is_traceable)
    if misjudged:
        logger.warning(
            f"With {cpython.VERSIONS}, fxquant's tracer misjudges the forward {misjudged!r}, so every forward stays "
            "Python. Layers are still quantized, but no BN is folded. Use an earlier Python, or upgrade fxquant."
        )
    return not misjudged
