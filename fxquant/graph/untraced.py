"""Finds the convolutions and matrix products of untraced code while it runs.

A torch function mode looks each call up in the op table, and hands products to the ``Sites`` of the module whose
method is running, with the place of the call. A loop is one place, and so gets one set of quantizers.
"""

import functools
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.errors import ConfigError
from fxquant.graph.bytecode import is_user_file
from fxquant.graph.ops import function_op, module_op
from fxquant.graph.places import DEPTH, Place, Step, digest, function_digest, step_of
from fxquant.kinds import LAYERS, PRODUCTS
from fxquant.utils.modules import join

# torch hands this function to a mode whole. A twin that sees no mode runs the body, whose calls do reach ours.
_OPEN_ATTENTION = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
_CASTS = (Tensor.to, Tensor.type_as)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Source(NamedTuple):
    """The parameter or buffer that a constant is computed from."""

    name: str
    in_float: bool = False  # It belongs to a layer that the plan leaves in float.
    added: bool = False  # It belongs to a layer that was put into the model after preparing.


Constants = Iterable[tuple[Tensor, Source]]


@dataclass
class Invocation:
    """One running method of a module, or one running ``fx.wrap`` function."""

    sites: Any
    method: str
    in_forward: bool  # Whether it is a forward, or runs under one.
    caller: "Invocation | None" = None  # Of a method other than forward.
    # By Sites, what the calls of this pass have been matched with. They are checked together when the pass ends.
    claims: dict[Any, Any] = field(default_factory=dict)
    outer: Place = ()  # When a checkpoint is recomputed, the steps that led to it.


class _Thread(threading.local):
    mode: "_Interceptor | None" = None


_thread = _Thread()


class _Interceptor(TorchFunctionMode):
    def __init__(self, invocation: Invocation, pending: Callable[[], Constants]) -> None:
        super().__init__()
        self.invocation = invocation
        self.inner_calls: int | None = None  # Counts the products inside one multi-head attention.
        self._pending: Callable[[], Constants] | None = pending  # Many methods compute nothing, and need no list.
        # Parameters, buffers and what is computed from them alone, by id. A method may run for long, so none is kept.
        self._constants: dict[int, tuple[weakref.ref[Tensor], Source]] = {}

    def source_of(self, value: object) -> Source | None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            self.add_constants(pending())
        known = self._constants.get(id(value))
        return known[1] if known and known[0]() is value else None

    def add_constants(self, constants: Constants) -> None:
        """Of the names of a tied tensor the first counts, unless a later one is that of a layer in float."""
        for tensor, source in constants:
            known = self.source_of(tensor)
            if known is None or (source.in_float and not known.in_float):
                self._constants[id(tensor)] = weakref.ref(tensor), source

    def constants(self) -> Constants:
        return [(tensor, source) for held, source in self._constants.values() if (tensor := held()) is not None]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _thread.mode is not self:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            self.inner_calls = 0
            try:
                with self:
                    return _OPEN_ATTENTION(*args, **kwargs)
            finally:
                self.inner_calls = None
        if func in _BACKWARD:  # torch has taken the mode off its stack, and a checkpoint may start another.
            _thread.mode = None
            try:
                return func(*args, **kwargs)
            finally:
                _thread.mode = self
        op = function_op(func, args, kwargs)
        if op is not None and op.kind in PRODUCTS:
            if self.inner_calls is not None:
                self.inner_calls += 1
            result = self.invocation.sites.call_function(func, op, *op.positional(args, kwargs), self.source_of)
        else:
            result = func(*args, **kwargs)
            self._follow_constants(func, args, kwargs, result)
        return result

    def _follow_constants(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        inputs = _tensors(args[:1] if func in _CASTS else (*args, *kwargs.values()))
        if inputs and (source := self.source_of(inputs[0])):
            if all(map(self.source_of, inputs[1:])):
                self.add_constants((each, source) for each in _tensors([result]) if not self.source_of(each))
            elif result is inputs[0] or func is Tensor.__setitem__:
                del self._constants[id(inputs[0])]  # Something that depends on the input was written into it.


def _tensors(values: Any) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, Tensor)]


def _intercepted(
    invocation: Invocation, constants: Callable[[], Constants], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run ``function`` with its products going to the sites of ``invocation``. Places count from this frame."""
    outer = _thread.mode
    if outer is not None:
        earlier, outer.invocation = outer.invocation, invocation
        try:
            return function(*args, **kwargs)
        finally:
            outer.invocation = earlier
    mode = _thread.mode = _Interceptor(invocation, constants)
    try:
        with mode:
            return function(*args, **kwargs)
    finally:
        _thread.mode = None


def _invoke(
    sites: Any, method: str, constants: Callable[[], Constants], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a method of the module that ``sites`` serves, and check the matches of its calls if it ends a pass."""
    outer = _thread.mode and _thread.mode.invocation
    if outer and outer.sites is sites and method != "forward":  # A helper is part of the method that calls it.
        return function(*args, **kwargs)
    invocation = Invocation(sites, method, method == "forward" or bool(outer and outer.in_forward))
    if outer and method != "forward":
        invocation.caller = outer
    if outer and outer.in_forward == invocation.in_forward:
        invocation.claims = outer.claims
        return _intercepted(invocation, constants, function, *args, **kwargs)
    result = _intercepted(invocation, constants, function, *args, **kwargs)
    for claims in invocation.claims.values():
        claims.check()
    for claims in invocation.claims.values():
        claims.keep()
    return result


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile would rewrite the frames by which calls are known."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def is_intercepting() -> bool:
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


@dataclass(frozen=True)
class Call:
    """A running call of a layer or a product."""

    place: Place
    invocation: Invocation | None  # None for a layer that is called from outside the model's untraced code.
    inner_call: int | None = None  # Which product it is of one multi-head attention.


def running_frames(past_methods: bool = False) -> Iterator[types.FrameType]:
    """Yield the frames of the calling thread, from the innermost up to that which started the running method."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and (past_methods or frame.f_code is not _intercepted.__code__):
        if frame.f_code.co_filename.startswith("<eval_with_key>"):  # The code of a graph.
            return
        yield frame
        frame = frame.f_back


def is_checkpoint(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename == torch.utils.checkpoint.__file__


def running_call() -> Call:
    """Describe the call that is being made."""
    mode = _thread.mode
    steps: list[Step] = []
    checkpoints: dict[int, list[types.FrameType]] = {}  # By the number of steps inside them.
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
        _recompute_in_mode(frames, mode, tuple(steps[inside:]))
    method = function_digest(mode.invocation.method)
    last = max((index for index, step in enumerate(steps) if step.function == method), default=len(steps))
    del steps[last + 1 :]  # What is further out than the method itself is its decorators.
    if mode.inner_calls is not None:
        steps.insert(0, Step(function_digest("attention"), digest("attention"), 0, mode.inner_calls))
    return Call(tuple(steps[:DEPTH]), mode.invocation, mode.inner_calls)


def _recompute_in_mode(frames: list[types.FrameType], mode: _Interceptor, outer: Place) -> None:
    """Have the backward pass, which runs a checkpoint again from another stack, find the same places."""
    # torch has no public way to change how a checkpoint that is already running will be recomputed.
    holders: list[tuple[Any, str]] = []
    for variables in (frame.f_locals for frame in frames):
        if "gen" in variables and "new_frame" in variables["gen"].gi_frame.f_locals:
            holders.append((variables["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"))
        elif "preserve_rng_state" in variables and "ctx" in variables:
            holders.append((variables["ctx"], "run_function"))
    if not holders and any(frame.f_code.co_name == "checkpoint" for frame in frames):
        raise ConfigError(
            f"With torch {torch.__version__}, fxquant cannot quantize a function under torch.utils.checkpoint. "
            "Checkpoint a module in its place, or turn checkpointing off."
        )
    for holder, name in holders:
        if getattr(function := getattr(holder, name), "func", None) is not _intercepted:
            again = replace(mode.invocation, outer=outer)
            setattr(holder, name, functools.partial(_intercepted, again, mode.constants, function))


def is_added_layer(module: nn.Module) -> bool:
    """Return whether a module that untraced code can reach is a layer that preparing has not seen."""
    if not isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or hasattr(type(module), "float_class"):
        return False
    op = module_op(module)
    return op is None or op.kind in LAYERS


def _constants_of(root: nn.Module, root_path: str) -> Iterator[tuple[Tensor, Source]]:
    for path, module in root.named_modules():
        # DataParallel's replicas hold their parameters apart.
        for held in (module._parameters, module._buffers, vars(module).get("_former_parameters", {})):
            for name, tensor in held.items():
                if tensor is not None:
                    in_float, added = isinstance(module, FloatLayer), is_added_layer(module)
                    yield tensor, Source(join(root_path, path, name), in_float, added)


class PythonForward(nn.Module):
    """Mixed into a module whose forward stays Python. Its other methods are ways into the same quantizers."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        base = vars(cls).get("float_class")
        for name in dir(base) if base else ():
            method = inspect.getattr_static(base, name)
            own = inspect.isfunction(method) and is_user_file(inspect.unwrap(method).__code__.co_filename)
            if own and not name.startswith("__") and not hasattr(nn.Module, name):
                setattr(cls, name, _entry_point(name, method))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_method("forward", *args, **kwargs)

    def call_method(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        function = functools.partial(getattr(self.float_class, method), self)
        return _uncompiled(_invoke_method)(self, method, function, *args, **kwargs)


class ReplacedForward(PythonForward):
    """Mixed into a module whose forward was replaced on the instance. That may go on to call the class's forward."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "float_class" in vars(cls):
            cls.forward = _InstanceForward(cls.forward)  # type: ignore[method-assign,assignment]


class _InstanceForward:
    """Gives ``forward`` when it is read from the class, and the replacement when it is read from the module."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def __get__(self, module: nn.Module | None, cls: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self.forward
        own = vars(module)["_own_forward"]
        call = functools.partial(_uncompiled(_invoke_method), module, "forward", own)
        return functools.update_wrapper(call, own, updated=())  # Libraries look at signatures.


def _entry_point(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)  # Libraries look at signatures.
    def entry_point(self: PythonForward, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_method(name, *args, **kwargs)

    return entry_point


def _invoke_method(module: nn.Module, method: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = vars(module)["_sites_path"]
    try:
        sites: Any = module.get_submodule(path)
    except AttributeError:
        raise ConfigError(
            f"The part {path.rpartition('.')[0]!r} of this {type(module).__name__} held its quantizers, and has been "
            "replaced. Replace it in the float model, and prepare that."
        ) from None
    constants = functools.partial(_constants_of, module, sites.path)
    first = next(module.parameters(), None)
    if _thread.mode is not None and first is not None and not _thread.mode.source_of(first):
        _thread.mode.add_constants(constants())  # FSDP has only now gathered the parameters of this block.
    return _invoke(sites, method, constants, function, *args, **kwargs)


class FloatLayer(nn.Module):
    """Mixed into a layer that stays in float and that untraced code can call, whatever its weight is tied to."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with paused():
            return self.float_class.forward(self, *args, **kwargs)  # type: ignore[union-attr]


class PythonCall(nn.Module):
    """A function that a graph calls without seeing into it. ``names`` gives the arguments that are constants."""

    def __init__(self, function: Callable[..., Any], names: dict[int | str, str]) -> None:
        super().__init__()
        self.function, self.names = function, names

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def constants() -> Constants:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            return [(given[key], Source(name)) for key, name in self.names.items() if torch.is_tensor(given[key])]

        return _uncompiled(_invoke)(self.sites, "forward", constants, self.function, *args, **kwargs)

    def extra_repr(self) -> str:
        return self.function.__name__
