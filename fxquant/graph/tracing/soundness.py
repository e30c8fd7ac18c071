"""Stops a trace whose graph would differ from the forward in a way that proxies cannot notice.

A graph would keep one side of ``if mask is None``, drop a side effect, and repeat for ever the random number or the
gradient mode that it met while it was traced. A forward that does any of these stays Python.
"""

import random
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType

import numpy.random
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fxquant.graph import cpython
from fxquant.graph.ops import is_random
from fxquant.graph.region import LITERALS, Reads
from fxquant.graph.tracing.obstacles import Untraceable
from fxquant.graph.user_code import is_user_file

STORES = "it stores a value outside the call"
SWITCHES_MODE = "it switches gradients or autocast"
_DRAWS = "it draws random numbers"
_TESTS_PART = "it tests whether an item or an attribute is present, or which object it is"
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
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_GLOBAL_GENERATORS = {id(getattr(each, "__self__", each)) for each in (random.random, numpy.random.rand)}
_TENSOR = torch.empty(0)
_as_in_format1 = ContextVar("as_in_format1", default=False)


@contextmanager
def tracing_as_in_format1() -> Iterator[None]:
    """Refuse only what was refused when checkpoints had format 1, so that their ranges find their graphs."""
    token = _as_in_format1.set(True)
    try:
        yield
    finally:
        _as_in_format1.reset(token)


def format1_may_have_traced(reason: str) -> bool:
    """Return whether ``tracing_as_in_format1`` may trace a forward that stays Python for this reason."""
    return reason == _TESTS_PART or reason in _REFUSED_OBJECTS.values()


def refuse_changing_state(value: object) -> None:
    """Raise ``Untraceable`` if ``value`` is a source of random numbers, or tells which mode torch is in."""
    if id(value) in _REFUSED_OBJECTS and not _as_in_format1.get():
        raise Untraceable(_REFUSED_OBJECTS[id(value)])
    owner = getattr(value, "__self__", None) if hasattr(type(value), "__self__") else value
    if issubclass(type(owner), _GENERATORS) and (not _as_in_format1.get() or id(owner) in _GLOBAL_GENERATORS):
        raise Untraceable(_DRAWS)


def grad_and_autocast_state() -> tuple[bool, int]:
    """Return a value that changes inside ``no_grad`` and ``autocast`` blocks, which a graph would not record."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), depth


class RefusingDraws(TorchFunctionMode):
    """Refuses a draw from torch's generators that has no proxy among its arguments, and so would not become a node."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        draws = is_random(name) or "dropout" in name
        if _as_in_format1.get():
            draws = is_random(name) and kwargs.get("generator") is None
        if draws and not any(isinstance(each, fx.Proxy) for each in pytree.tree_leaves((args, kwargs))):
            raise Untraceable(_DRAWS)
        return func(*args, **kwargs)


class SoundnessMonitor(cpython.Monitor):
    """Refuses what a graph cannot hold, and adds to ``reads`` the globals and names that the forward uses."""

    def __init__(self, is_tensor: Callable[[fx.Proxy], bool], reads: Reads) -> None:
        super().__init__()
        self.is_tensor, self.reads = is_tensor, reads

    def on_call(self, code: CodeType) -> None:
        if is_user_file(code.co_filename):
            if code.co_name == "forward" and not torch.is_grad_enabled():  # Function.apply turns gradients off.
                is_method = code.co_varnames[:1] == ("self",)
                raise Untraceable(SWITCHES_MODE if is_method else "it calls a custom autograd Function")
            self.reads.names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        elif cpython.is_checkpoint(code):
            raise Untraceable("it uses activation checkpointing")
        elif code in _REFUSED_CODE:
            raise Untraceable(_REFUSED_CODE[code])

    def on_store(self) -> None:
        raise Untraceable(STORES)

    def on_test(self, value: fx.Proxy, of_type: bool, indirect: bool) -> None:
        if (indirect and _as_in_format1.get()) or (not of_type and self.is_tensor(value)):
            return
        raise Untraceable(_TESTS_PART if indirect else "it tests whether an argument is None, or of some type")

    def on_default(self, value: fx.Proxy, name: str) -> None:
        """Handle ``getattr(value, name, default)``, whose default a graph would lose."""
        if not (_as_in_format1.get() or (self.is_tensor(value) and hasattr(_TENSOR, name))):
            raise Untraceable(_TESTS_PART)

    def on_read(self, value: object, global_path: tuple[str, ...] | None) -> None:
        refuse_changing_state(value)
        if global_path and type(value) in LITERALS:
            self.reads.settings[global_path] = None

    def example_of(self, value: fx.Proxy) -> object:
        if not self.is_tensor(value):
            raise Untraceable("it tests the type of an argument")
        return _TENSOR
