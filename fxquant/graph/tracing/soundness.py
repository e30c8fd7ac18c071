"""Stops a trace whose graph would differ from the forward in a way that proxies cannot notice.

A graph would keep one side of ``if mask is None``, drop a side effect, and repeat for ever the random number or the
gradient mode that it met while it was traced. A forward that does any of these stays Python.
"""

import contextlib
import enum
import functools
import inspect
import logging
import operator
import os
import random
import secrets
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy.random
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fxquant.graph import cpython
from fxquant.graph.cpython import CATCHES, REFLECTS, STORES, TESTS_PART, Function, Untraceable
from fxquant.graph.ops import function_op, is_random
from fxquant.graph.region import LITERALS, Reads
from fxquant.graph.user_code import GlobalPath, is_user_file
from fxquant.kinds import Kind
from fxquant.utils.closures import captured

SWITCHES_MODE = "it switches gradients or autocast"
OUTSIDE_TENSOR = "it uses a tensor that is no parameter, buffer or attribute of its modules"
LISTED_ROOT = "the model's own class is listed in leaf_module"
_DRAWS = "it draws random numbers"
_AMBIENT = "it reads the environment, a context variable or a thread's own data"
_REFUSED_SINCE_FORMAT_1 = {
    functools.singledispatch(print).dispatch.__code__: cpython.TESTS_ARGUMENT,
    inspect.unwrap(torch.manual_seed).__code__: _DRAWS,  # Importing torch.compile replaces the function itself.
}
_REFUSED_CODE = {
    nn.Module.__setattr__.__code__: STORES,
    nn.Module.register_buffer.__code__: STORES,
    nn.Module.named_parameters.__code__: "it goes through its parameters",
    nn.Module.named_buffers.__code__: "it goes through its buffers",
}
_MODE_QUERIES = {
    torch: "is_grad_enabled is_inference_mode_enabled is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype "
    "get_autocast_cpu_dtype get_autocast_gpu_dtype are_deterministic_algorithms_enabled",
    torch.distributed: "is_initialized get_rank get_world_size",
}
_REFUSED_OBJECTS = {id(each): _DRAWS for each in (random, numpy.random, secrets)} | {
    id(getattr(space, name)): f"it asks {space.__name__}.{name}()"
    for space, names in _MODE_QUERIES.items()
    for name in names.split()
    if hasattr(space, name)
}
_REFUSED_OBJECTS |= {id(torch.jit.isinstance): TESTS_PART}
_REFUSED_OBJECTS |= {id(each): TESTS_PART for name, each in vars(operator).items() if name.startswith("is_")}
_REFUSED_OBJECTS |= {id(each): "it reads the clock" for each in (time.time, time.perf_counter, time.monotonic)}
_REFUSED_OBJECTS |= {id(each): REFLECTS for each in (id, vars, locals, globals)}
_REFUSED_OBJECTS |= {id(os.environ): _AMBIENT, id(os.getenv): _AMBIENT, id(contextlib.suppress): CATCHES}
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_NOT_STATE = (Tensor, fx.Proxy, ModuleType, logging.Logger, enum.Enum)
_GLOBAL_GENERATORS = {id(getattr(each, "__self__", each)) for each in (random.random, numpy.random.rand)}


class TracingRules(enum.IntEnum):
    """What a trace refuses. Saved states hold these numbers."""

    PRESENT = 0
    FORMAT_1 = 1
    FORMAT_1_WITHOUT_TESTS = 2  # On Python 3.13 and later, that release saw no test of an argument, and no store.


_as_in_format1 = ContextVar("as_in_format1", default=TracingRules.PRESENT)


@dataclass(frozen=True)
class Obstacle:
    """Why a forward stays Python, and where in the source."""

    reason: str
    location: str = ""

    @classmethod
    def from_error(cls, error: BaseException, module: nn.Module) -> "Obstacle":
        """Describe the error that ended the trace of ``module``."""
        reason = str(error) if isinstance(error, Untraceable) else f"tracing it fails: {error}".split("\n")[0]
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        frames = [(code, line) for code, line in frames if is_user_file(code.co_filename)]
        if not frames and (code := getattr(inspect.unwrap(type(module).forward), "__code__", None)):
            frames = [(code, code.co_firstlineno)]
        return cls(reason, f"{os.path.basename(frames[-1][0].co_filename)}:{frames[-1][1]}" if frames else "")


@contextlib.contextmanager
def tracing_as_in_format1(rules: TracingRules = TracingRules.FORMAT_1) -> Iterator[None]:
    """Refuse only what was refused when checkpoints had format 1, so that their ranges find their graphs."""
    token = _as_in_format1.set(rules)
    try:
        yield
    finally:
        _as_in_format1.reset(token)


def is_tracing_as_in_format1() -> bool:
    return bool(_as_in_format1.get())


def format1_may_have_traced(reason: str) -> bool:
    """Return whether ``tracing_as_in_format1`` may trace a forward that stays Python for this reason."""
    newer = cpython.TESTS_ARGUMENT, cpython.AS_TEXT, STORES, OUTSIDE_TENSOR, LISTED_ROOT
    return reason in (*newer, *_REFUSED_OBJECTS.values())


def refuse_changing_state(value: object) -> None:
    """Raise ``Untraceable`` if ``value`` gives answers that a graph cannot keep, such as random numbers."""
    if id(value) in _REFUSED_OBJECTS and not _as_in_format1.get():
        raise Untraceable(_REFUSED_OBJECTS[id(value)])
    owner = getattr(value, "__self__", None) if hasattr(type(value), "__self__") else value
    if issubclass(type(owner), _GENERATORS) and (not _as_in_format1.get() or id(owner) in _GLOBAL_GENERATORS):
        raise Untraceable(_DRAWS)
    if issubclass(type(owner), ContextVar | threading.local) and not _as_in_format1.get():
        raise Untraceable(_AMBIENT)


def grad_and_autocast_state() -> tuple[bool, int]:
    """Return a value that changes inside ``no_grad`` and ``autocast`` blocks, which a graph would not record."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), depth


class RefusingDraws(TorchFunctionMode):
    """Refuses a draw from torch's generators that has no proxy among its arguments, and so would not become a node.

    Nor would a write to a tensor that was there before the call, or arithmetic on one of the ``lasting`` tensors.
    """

    def __init__(self, lasting: Container[int]) -> None:
        super().__init__()
        self._lasting = lasting
        self._made: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        draws = is_random(name) or "dropout" in name
        if _as_in_format1.get():
            draws = is_random(name) and kwargs.get("generator") is None
        given = pytree.tree_leaves((args, kwargs))
        is_node = any(isinstance(each, fx.Proxy) for each in given)
        if draws and not is_node:
            raise Untraceable(_DRAWS)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if writes and args and not _as_in_format1.get() else None
        if isinstance(target, Tensor) and id(target if target._base is None else target._base) not in self._made:
            raise Untraceable(STORES)
        result = func(*args, **kwargs)
        if not (is_node or _as_in_format1.get()) and any(id(each) in self._lasting for each in given):
            op = function_op(func)
            if isinstance(result, Tensor) or not (name == "__get__" or (op and op.kind is Kind.METADATA)):
                raise Untraceable(OUTSIDE_TENSOR)
        if isinstance(result, Tensor) and not any(result is each for each in args):
            self._made[id(result)] = result
        return result


def monitor(is_tensor: Callable[[fx.Proxy], bool], reads: Reads, watch: Callable[[object], None]) -> cpython.Monitor:
    """Return a monitor that refuses what a graph cannot hold, and adds to ``reads`` the globals and names used.

    ``watch`` is given each value that is read from a global.
    """

    def on_call(frame: FrameType) -> None:
        code = frame.f_code
        if is_user_file(code.co_filename):
            if code.co_name == "forward" and not torch.is_grad_enabled():  # Function.apply turns gradients off.
                is_method = code.co_varnames[:1] == ("self",)
                raise Untraceable(SWITCHES_MODE if is_method else "it calls a custom autograd Function")
            reads.names.update([code.co_qualname, *code.co_names], (x for x in code.co_consts if type(x) is str))
        elif cpython.is_checkpoint(frame):
            raise Untraceable("it uses activation checkpointing")
        elif reason := _REFUSED_CODE.get(code) or (not rules and _REFUSED_SINCE_FORMAT_1.get(code)):
            raise Untraceable(reason)

    def on_read(value: object, global_path: GlobalPath | None) -> None:
        refuse_changing_state(value)
        if global_path:
            watch(value)
            if not isinstance(value, ModuleType):
                reads.settings[global_path] = None

    rules = _as_in_format1.get()
    return cpython.Monitor(is_tensor, on_call, on_read, not rules, rules != TracingRules.FORMAT_1_WITHOUT_TESTS)


class ContainerSnapshot:
    """The contents, at one moment, of the containers among ``values`` and of those nested in them.

    The ids of the tensors in what is watched are added to ``tensors``.
    """

    def __init__(self, values: Iterable[object], tensors: set[int] | None = None) -> None:
        self._tensors = set() if tensors is None else tensors
        self.saved: list[tuple[Any, Any]] = []  # Each container, with a copy of its contents.
        self._watched: set[int] = set()
        self._collect(tuple(values), depth=4)

    def watch(self, value: object) -> None:
        """Add a value that outlives the call, with the attributes of the objects in it, or what a function holds."""
        if _as_in_format1.get() or type(value) in LITERALS or id(value) in self._watched:
            return
        if isinstance(value, Iterator):
            raise Untraceable(STORES)
        self._watched.add(id(value))
        if isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
            for each in captured(value):
                self.watch(each)
        self._collect(value, depth=4, of_objects=True)

    def _collect(self, value: object, depth: int, of_objects: bool = False) -> None:
        if of_objects and isinstance(value, Tensor):
            self._tensors.add(id(value))
        if of_objects and not (callable(value) or isinstance(value, _NOT_STATE)) and hasattr(value, "__dict__"):
            self._collect(vars(value), depth, of_objects)
        if isinstance(value, list | dict | set) or (of_objects and isinstance(value, deque | numpy.ndarray)):
            self.saved.append((value, _contents(value)))
        if depth and isinstance(value, list | tuple | dict):
            for item in _items(value):
                if not isinstance(item, int | float | str):
                    self._collect(item, depth - 1, of_objects)

    def changed(self) -> bool:
        return any(_differ(now, then) for now, then in self.saved)

    def restore(self) -> None:
        for now, then in reversed(self.saved):  # A container may be listed twice, and the first copy is the oldest.
            if not _differ(now, then):
                continue
            if isinstance(now, numpy.ndarray):
                now[...] = then
            else:
                now.clear()
                (now.extend if isinstance(now, list | deque) else now.update)(then)


def _contents(container: Any) -> object:
    if isinstance(container, numpy.ndarray):
        return container.copy()
    return dict(container) if isinstance(container, dict) else list(container)


def _items(container: Iterable[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, numpy.ndarray):
        return first.tobytes() != second.tobytes()
    return list(map(id, _items(first))) != list(map(id, _items(second)))
