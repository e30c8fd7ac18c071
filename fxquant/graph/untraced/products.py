"""Finds the convolutions and matrix products of untraced code while it runs.

A torch function mode looks each call up in the op table. It hands each product to the ``Sites`` of the module whose
method is running, which hold the quantizers of that module's call sites (``custom_quantizer/call_sites/``).
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.errors import ConfigError
from fxquant.graph import cpython
from fxquant.graph.cpython import Function, is_checkpoint
from fxquant.graph.ops import CASTS, ITEM_ASSIGNMENTS, function_op
from fxquant.graph.untraced.places import DEPTH, Caller, Place, digest, function_digest, step_of
from fxquant.graph.user_code import GRAPH_CODE, is_user_file
from fxquant.kinds import PRODUCTS, Kind
from fxquant.nn.stored import StoredWeights
from fxquant.utils.lowering import expect_hidden_writes

_UNTRACKED = (vars(torch._C.TensorBase)["data"].__get__, Tensor.numpy)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Source(NamedTuple):
    """The parameter or buffer that a constant is computed from."""

    name: str
    in_float: bool = False  # It belongs to a layer that the plan leaves in float.
    added: bool = False  # It belongs to a layer that was put into the model after preparing.


# What observes the steps that may yet follow a layer, in their order, each with the kinds that it stands for.
Followers = Sequence[tuple[frozenset[Kind], Callable[[Tensor], Tensor]]]
Constants = Iterable[tuple[Tensor, Source]]


@dataclass
class Invocation:
    """One running method of a module, or one running ``fx.wrap`` function."""

    sites: Any
    method: str
    in_forward: bool  # Whether it is a forward, or runs under one.
    caller: "Invocation | None" = None  # It is set for a method other than forward.
    # For each Sites, what the calls of this pass have been matched with. They are checked together when the pass ends.
    claims: dict[Any, Any] = field(default_factory=dict)
    outer: Place = ()  # When a checkpoint is recomputed, the steps that led to it.
    stored: StoredWeights | None = None  # The method's module, if that is a quantized embedding or recurrent layer.


@dataclass(frozen=True)
class Call:
    """A running call of a layer or a product."""

    place: Place
    invocation: Invocation | None  # None for a layer that is called from outside the model's untraced code.
    inner_call: int | None = None  # Which product it is of one multi-head attention.


class _Thread(threading.local):
    mode: "_ProductMode | None" = None


_thread = _Thread()


class _ProductMode(TorchFunctionMode):
    """Sends products to the sites of the running invocation, and tracks which tensors are constants."""

    def __init__(self, invocation: Invocation, constants: Callable[[], Constants]) -> None:
        super().__init__()
        self.invocation = invocation
        self.inner_calls: int | None = None  # Counts the products inside one multi-head attention.
        self._pending: Callable[[], Constants] | None = constants  # Many methods compute nothing, and need no list.
        # Parameters, buffers and what is computed from them alone, by id. A method may run for long, so none is kept.
        self._constants: dict[int, tuple[weakref.ref[Tensor], Source]] = {}
        self._followed: dict[int, tuple[weakref.ref[Tensor], Followers]] = {}

    def follow(self, tensor: Tensor, followers: Followers) -> None:
        if followers:
            self._followed[id(tensor)] = weakref.ref(tensor), followers

    def _observed(self, kind: Kind, x: object, result: Tensor) -> Tensor:
        """Return the ``result`` of a step on ``x``, after showing it to the follower that waits for it, if any."""
        held, followers = self._followed.get(id(x), (None, ()))
        index = next((index for index, (kinds, _) in enumerate(followers) if kind in kinds), None)
        if held is None or held() is not x or index is None:
            return result
        del self._followed[id(x)]
        observed = followers[index][1](result)
        if result is x:  # An export's marker is a new tensor, and the code may go on with the old one.
            observed = result.copy_(observed) if torch.compiler.is_exporting() and observed is not x else result
        self.follow(observed, followers[index + 1 :])
        return observed

    def source_of(self, value: object) -> Source | None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            self.add_constants(pending())
        known = self._constants.get(id(value))
        return known[1] if known and known[0]() is value else None

    def add_constants(self, constants: Constants) -> None:
        """Record constants. A tied tensor keeps its first source, unless a later one is a layer in float."""
        for tensor, source in constants:
            known = self.source_of(tensor)
            if known is None or (source.in_float and not known.in_float):
                self._constants[id(tensor)] = weakref.ref(tensor), source

    def constants(self) -> Constants:
        return [(tensor, source) for held, source in self._constants.values() if (tensor := held()) is not None]

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if _thread.mode is not self:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._attend(args, kwargs)
        if func in _BACKWARD:  # torch has taken the mode off its stack, and a checkpoint may start another.
            _thread.mode = None
            try:
                return func(*args, **kwargs)
            finally:
                _thread.mode = self
        if func in _UNTRACKED:
            expect_hidden_writes()
        if (stored := self.invocation.stored) is not None and stored.takes(func, args):
            return stored.call(func, *args, **kwargs)
        op = function_op(func, args, kwargs)
        if op is not None and op.kind in PRODUCTS:
            if self.inner_calls is not None:
                self.inner_calls += 1
            return self.invocation.sites.call_function(func, op, *op.positional(args, kwargs), self.source_of)
        result = func(*args, **kwargs)
        if self._followed and op is not None and args and isinstance(result, Tensor):
            result = self._observed(op.kind, args[0], result)
        inputs = _tensors(args[:1] if func in CASTS else (*args, *kwargs.values()))
        if torch.jit.is_tracing():  # Sizes are tensors then, and a slice of a weight by one is still a weight.
            inputs = [each for each in inputs if each.dim() or each.dtype != torch.int64]
        if inputs and (source := self.source_of(inputs[0])):
            if all(map(self.source_of, inputs[1:])):
                self.add_constants((each, source) for each in _tensors([result]) if not self.source_of(each))
            elif result is inputs[0] or func in ITEM_ASSIGNMENTS:
                del self._constants[id(inputs[0])]  # Something that depends on the input was written into it.
        return result

    def _attend(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if self.inner_calls is None:  # Otherwise torch has handed the function back whole.
            self.inner_calls = 0
            try:
                with self:
                    result = cpython.attention_body(*args, **kwargs)
                if self.inner_calls:
                    return result
            finally:
                self.inner_calls = None
        raise ConfigError(
            f"With {cpython.VERSIONS}, fxquant cannot quantize nn.MultiheadAttention. "
            "Use F.scaled_dot_product_attention in its place."
        )


def _tensors(values: Iterable[object]) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, Tensor)]


def _run_in_mode(
    invocation: Invocation, constants: Callable[[], Constants], function: Function, /, *args: object, **kwargs: object
) -> object:
    """Run ``function`` with its products going to the sites of ``invocation``. Places count from this frame."""
    outer = _thread.mode
    if outer is not None:
        earlier, outer.invocation = outer.invocation, invocation
        try:
            return function(*args, **kwargs)
        finally:
            outer.invocation = earlier
    mode = _thread.mode = _ProductMode(invocation, constants)
    try:
        with mode:
            return function(*args, **kwargs)
    finally:
        _thread.mode = None


def invoke(
    module: object, sites: object, method: str, constants: Callable[[], Constants], call: Callable[[], object]
) -> object:
    """Run a method of the module that ``sites`` serves, and check the matches of its calls if it ends a pass."""
    outer = _thread.mode and _thread.mode.invocation
    if outer and outer.sites is sites and method != "forward":  # A helper is part of the method that calls it.
        return call()
    invocation = Invocation(sites, method, method == "forward" or bool(outer and outer.in_forward))
    invocation.stored = module if isinstance(module, StoredWeights) else None
    if outer and method != "forward":
        invocation.caller = outer
    if outer and outer.in_forward == invocation.in_forward:
        invocation.claims = outer.claims
        return _run_in_mode(invocation, constants, call)
    result = _run_in_mode(invocation, constants, call)
    for claims in invocation.claims.values():
        claims.check()
    for claims in invocation.claims.values():
        claims.keep()
    return result


def add_constants_if_unknown(parameter: Tensor, constants: Callable[[], Constants]) -> None:
    """Tell the running mode of ``constants``, unless it knows ``parameter`` already."""
    if _thread.mode is not None and not _thread.mode.source_of(parameter):
        _thread.mode.add_constants(constants())


def follow(result: Tensor, followers: Followers) -> Tensor:
    """Have ``followers`` observe the steps that untraced code applies to a layer's ``result``, and return that."""
    if not torch.compiler.is_dynamo_compiling() and _thread.mode is not None:
        _thread.mode.follow(result, followers)
    return result


def in_untraced_code() -> bool:
    """Return whether the caller is untraced code of a prepared model."""
    return _thread.mode is not None


@contextmanager
def paused() -> Iterator[None]:
    """Leave the mode while code runs that has its quantizers already."""
    mode = None if torch.compiler.is_dynamo_compiling() else _thread.mode
    if mode is None:
        yield
        return
    _thread.mode = None
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
        _thread.mode = mode


def running_frames(past_methods: bool = False) -> Iterator[FrameType]:
    """Yield the frames of the calling thread, from the innermost up to that which started the running method."""
    for frame in cpython.stack():
        code = frame.f_code
        if (code is _run_in_mode.__code__ and not past_methods) or code.co_filename.startswith(GRAPH_CODE):
            return
        yield frame


def running_call() -> Call:
    """Describe the call that is being made."""
    mode = _thread.mode
    steps: list[Caller] = []
    checkpoints: dict[int, list[FrameType]] = {}  # By the number of steps inside them.
    for frame in running_frames():
        if mode is None and (steps or is_checkpoint(frame)):
            break  # The frames further up are the user's script.
        if is_checkpoint(frame):
            checkpoints.setdefault(len(steps), []).append(frame)
        elif is_user_file(frame.f_code.co_filename):
            steps.append(step_of(frame)._replace(checkpoints=1) if len(steps) in checkpoints else step_of(frame))
    if mode is None:
        return Call(tuple(steps), None)
    steps += mode.invocation.outer
    for inside, frames in checkpoints.items():
        cpython.wrap_recomputation(frames, functools.partial(_recomputed_in_mode, mode, tuple(steps[inside:])))
    method = function_digest(mode.invocation.method)
    last = max((index for index, step in enumerate(steps) if step.function == method), default=len(steps))
    del steps[last + 1 :]  # What is further out than the method itself is its decorators.
    if mode.inner_calls is not None:
        steps.insert(0, Caller(function_digest("attention"), digest("attention"), 0, mode.inner_calls))
    return Call(tuple(steps[:DEPTH]), mode.invocation, mode.inner_calls)


def _recomputed_in_mode(mode: _ProductMode, outer: Place, function: Function) -> Function:
    """Wrap a checkpointed function, so that the backward pass finds the same places although its stack is another."""
    if getattr(function, "func", None) is _run_in_mode:
        return function
    return functools.partial(_run_in_mode, replace(mode.invocation, outer=outer), mode.constants, function)
