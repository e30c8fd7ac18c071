"""Catches what a proxy cannot see, so that tracing never bakes in one side of a branch or drops a side effect.

``x is None``, ``isinstance(x, ...)`` and ``self.count = ...`` do not reach a proxy's methods. While a forward is
traced, a trace function looks at those instructions just before they run.
"""

import builtins
import functools
import gc
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from fxquant.graph.ambient import NoDraws, refuse_ambient
from fxquant.graph.bytecode import instructions, is_user_file
from fxquant.graph.guards import LITERALS, Reads
from fxquant.graph.proxy import Untraceable
from fxquant.utils.modules import plain_attributes

_STORES = "it stores a value outside the call"
_REFUSED_CODE = {
    nn.Module.__setattr__.__code__: _STORES,
    nn.Module.register_buffer.__code__: _STORES,
    nn.Module.named_parameters.__code__: "it goes through its parameters",
    nn.Module.named_buffers.__code__: "it goes through its buffers",
}
_isinstance, _hasattr = isinstance, hasattr
_TENSOR = torch.empty(0)


@functools.lru_cache(maxsize=4096)
def _hazards(code: CodeType) -> dict[int, tuple[str, tuple[str, ...]]]:
    """By offset: what an instruction does ("store", "test" or "type"), and the local variables it does it to."""
    listed, _ = instructions(code)
    found: dict[int, tuple[str, tuple[str, ...]]] = {}

    def local(index: int) -> tuple[str, ...]:
        each = listed[index]
        if not each.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST")):
            return ()
        return each.argval if _isinstance(each.argval, tuple) else (each.argval,)

    for index, each in enumerate(listed):
        if each.opname == "STORE_GLOBAL" or (each.opname == "STORE_ATTR" and "_init" not in code.co_name):
            hazard: tuple[str, tuple[str, ...]] = ("store", ())
        elif each.opname.endswith(("IF_NONE", "IF_NOT_NONE")):
            hazard = ("test", local(index - 1))
        elif each.opname == "IS_OP":
            hazard = ("test", local(index - 2) + local(index - 1))
        elif each.opname == "LOAD_GLOBAL" and each.argval in ("type", "callable"):
            hazard = ("type", local(index + 1))
        elif each.opname.startswith("MATCH_"):
            hazard = ("type", tuple(code.co_varnames))
        else:
            continue
        # An instruction with a long argument is announced at its prefix.
        found[each.offset - 2 * ((each.arg or 0) > 255)] = hazard
    return found


@functools.lru_cache(maxsize=4096)
def _lookups(code: CodeType) -> dict[int, tuple[bool, tuple[str, ...]]]:
    """By offset: whether an expression such as ``np.random.rand`` starts with a global, and the names in it."""
    listed, _ = instructions(code)
    found = {}
    for index, each in enumerate(listed):
        is_global = each.opname == "LOAD_GLOBAL"
        if is_global or "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":
            names = [each.argval[-1] if _isinstance(each.argval, tuple) else each.argval]
            while listed[index + len(names)].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names.append(listed[index + len(names)].argval)
            found[each.offset - 2 * ((each.arg or 0) > 255)] = is_global, tuple(names)
    return found


class Watch:
    """``is_tensor`` tells whether a proxy is sure to stand for a tensor. ``reads`` gets the globals that are read."""

    def __init__(self, is_tensor: Callable[[Any], bool], reads: Reads) -> None:
        self.is_tensor, self.reads = is_tensor, reads
        self.cancelled = False
        self.newest: fx.Proxy | None = None  # The tracer sets this to each proxy that it makes.
        self._age = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        debugger, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # Finalizers and collector callbacks would pass for the model's own side effects.
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no opcode events unless this comes first.
        builtins.isinstance, builtins.hasattr = self._isinstance, self._hasattr
        self.resume()
        try:
            with NoDraws():
                yield
        finally:
            sys.settrace(debugger)
            builtins.isinstance, builtins.hasattr = _isinstance, _hasattr
            if collecting:
                gc.enable()

    def resume(self) -> None:
        """Python drops a trace function that has raised."""
        sys.settrace(self._on_call)

    def made(self, proxy: fx.Proxy) -> None:
        self.newest, self._age = proxy, 0

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if not is_user_file(code.co_filename):
            if code.co_filename == torch.utils.checkpoint.__file__:
                raise Untraceable("it uses activation checkpointing")
            if code in _REFUSED_CODE:
                raise Untraceable(_REFUSED_CODE[code])
            return None
        if code.co_name == "forward" and _is_autograd_forward(frame):
            raise Untraceable("it calls a custom autograd Function")
        self.reads.names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        if not _hazards(code):
            return self._on_lookup
        self.newest = None
        return self._on_instruction

    def _on_lookup(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.cancelled:
            raise KeyboardInterrupt
        if event == "opcode" and (lookup := _lookups(frame.f_code).get(frame.f_lasti)):
            is_global, (first, *names) = lookup
            value = (frame.f_globals if is_global else frame.f_locals).get(first, _TENSOR)
            refuse_ambient(value)
            for name in names:
                # The tracer sees the attributes of modules, and a property is watched when it runs.
                if _isinstance(value, fx.Proxy | Tensor | nn.Module):
                    return self._on_lookup
                is_global = is_global and _isinstance(value, ModuleType | type)
                state = getattr(value, "__dict__", {})
                refuse_ambient(value := state[name] if name in state else getattr(type(value), name, _TENSOR))
            if is_global and type(value) in LITERALS:
                self.reads.settings[(frame.f_globals.get("__name__", ""), first, *names)] = None
        return self._on_lookup

    def _on_instruction(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._on_lookup(frame, event, arg)
        self._age += 1
        if event == "opcode" and (hazard := _hazards(frame.f_code).get(frame.f_lasti)):
            action, names = hazard
            if action == "store":
                raise Untraceable(_STORES)
            # Without a variable, the operand is the result of the expression that has just run.
            tested = [frame.f_locals.get(name) for name in names] or [self.newest if self._age <= 3 else None]
            for value in tested:
                if _isinstance(value, fx.Proxy) and (action == "type" or not self.is_tensor(value)):
                    raise Untraceable("it tests whether an argument is None, or of some type")
        return self._on_instruction

    def _stand_in(self, value: fx.Proxy) -> Any:
        """What user code should see when it inspects a proxy's type."""
        caller = sys._getframe(2).f_code
        if not is_user_file(caller.co_filename) and caller is not torch.is_tensor.__code__:
            return value
        if not self.is_tensor(value):
            raise Untraceable("it tests the type of an argument")
        return _TENSOR

    def _isinstance(self, value: Any, types: Any) -> bool:
        # Code that asks for proxies by name knows that it is being traced.
        if _isinstance(value, fx.Proxy) and types is not fx.Proxy:
            value = self._stand_in(value)
        return _isinstance(value, types)

    def _hasattr(self, value: Any, name: str) -> bool:
        return _hasattr(self._stand_in(value) if _isinstance(value, fx.Proxy) else value, name)


def _is_autograd_forward(frame: FrameType) -> bool:
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    return not torch.is_grad_enabled() and not _isinstance(first, nn.Module)


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


def grad_and_autocast_state() -> tuple[bool, int]:
    """Changes inside ``no_grad`` and ``autocast`` blocks, which a graph would not record."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), depth


class Containers:
    """The contents of some lists, dicts and sets at one moment."""

    def __init__(self, values: Any) -> None:
        self.saved: list[tuple[Any, Any]] = []
        self._collect(values, depth=4)

    @classmethod
    def held_by(cls, module: nn.Module) -> "Containers":
        return cls(tuple(plain_attributes(module).values()))

    def _collect(self, value: Any, depth: int) -> None:
        if _isinstance(value, list | dict | set):
            self.saved.append((value, dict(value) if _isinstance(value, dict) else list(value)))
        if depth and _isinstance(value, list | tuple | dict):
            for item in _items(value):
                if not _isinstance(item, int | float | str | Tensor):
                    self._collect(item, depth - 1)

    def changed(self) -> list[tuple[Any, Any]]:
        return [(now, then) for now, then in self.saved if list(map(id, _items(now))) != list(map(id, _items(then)))]

    def restore(self) -> None:
        for now, then in self.changed():
            now.clear()
            (now.extend if _isinstance(now, list) else now.update)(then)


def _items(container: Any) -> Any:
    return container.values() if _isinstance(container, dict) else container
