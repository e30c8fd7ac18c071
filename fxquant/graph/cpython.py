"""All that capture takes from the internals of CPython and of torch's Python code.

Each section says why torch's public mechanisms cannot do its job. Whatever could give a wrong result is checked
before it is trusted, so that a version of Python or torch that works differently is noticed.
"""

import bisect
import builtins
import dis
import functools
import gc
import inspect
import itertools
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError
from fxquant.graph.user_code import GlobalPath, is_user_file, owner_of_globals

Function = Callable[..., object]
VERSIONS = f"Python {sys.version.split()[0]} and torch {torch.__version__}"
STORES = "it stores a value outside the call"
TESTS_ARGUMENT = "it tests whether an argument is None, or of some type"
TESTS_PART = "it tests whether an item or an attribute is present, or which object it is"
AS_TEXT = "it turns an input or a shape into text"
CATCHES = "it uses an input inside a try statement"
REFLECTS = "it looks at objects or variables themselves, as with id(), vars() or __dict__"
_isinstance, _hasattr, _TENSOR = isinstance, hasattr, torch.empty(0)


class Untraceable(BaseException):
    """A forward does something that a graph cannot hold. It is no Exception, so that user code cannot swallow it."""


# Reading bytecode
#
# Python calls a proxy's ``__bool__`` for ``if`` and ``assert`` alike, and its ``__iter__`` for loops and unpacking
# alike. Only the instruction of the caller tells them apart. torch.fx reads it for the same reason.

_LOCAL, _STORED, _GLOBAL, _CONSTANT, _ATTRIBUTE = "local", "stored", "global", "constant", "attribute"
_ACTIONS = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"), _LOCAL),
    **dict.fromkeys(("STORE_FAST", "STORE_DEREF"), _STORED),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), _CONSTANT),
    "LOAD_ATTR": _ATTRIBUTE,
    "LOAD_GLOBAL": _GLOBAL,
}
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_RAW_ACCESS = ("__dict__", "__getattribute__", "__setattr__", "__delattr__")


class _Instruction(NamedTuple):
    offset: int  # With its EXTENDED_ARG prefix, since that is where a trace function is told of it.
    action: str  # A value of _ACTIONS, or else Python's name for the instruction.
    value: Any
    text: str
    stack_effect: int


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[_Instruction]:
    """Return the instructions that do something, with the differences between versions of Python evened out."""
    found = []
    for each in dis.get_instructions(code):
        offset, name = each.offset - 2 * ((each.arg or 0) > 255), each.opname
        if name.count("FAST") == 2:  # Python 3.13 joins two loads or stores into one instruction.
            for is_store, variable in zip((name[:5] == "STORE", name[-10:] == "STORE_FAST"), each.argval, strict=True):
                found.append(_Instruction(offset, _STORED if is_store else _LOCAL, variable, "", -1 if is_store else 1))
        elif name not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            effect = dis.stack_effect(each.opcode, each.arg)
            found.append(_Instruction(offset, _ACTIONS.get(name, name), each.argval, each.argrepr, effect))
    return found


def _running(frame: FrameType) -> tuple[list[_Instruction], int]:
    """Return the instructions of a frame, and the index of the one that it is executing."""
    listed = _instructions(frame.f_code)
    return listed, bisect.bisect_right(listed, frame.f_lasti, key=lambda each: each.offset) - 1


def caller() -> FrameType:
    """Return the frame that has called the function which asks."""
    return sys._getframe(2)


def is_asserting(frame: FrameType) -> bool:
    """Return whether the truth value that a frame asks for is the condition of an ``assert``."""
    listed, index = _running(frame)
    return any(
        jump.action.endswith("IF_TRUE") and (after.action == "LOAD_ASSERTION_ERROR" or after.text == "AssertionError")
        for jump, after in itertools.pairwise(listed[index : index + 3])
    )


def unpacked_count(frame: FrameType) -> int | None:
    """Return the number of targets if a frame is unpacking, as in ``n, c = x.shape``, and otherwise None."""
    listed, index = _running(frame)
    return listed[index].value if listed[index].action == "UNPACK_SEQUENCE" else None


@functools.lru_cache(maxsize=4096)
def _is_in_try(code: CodeType, offset: int) -> bool:
    """Return whether an ``except`` clause could catch an error of the instruction at ``offset``."""
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:  # Generators, comprehensions, with and finally have handlers too.
            handler = [each.action for each in _instructions(code) if each.offset >= entry.target]
            tests = "CHECK_EXC_MATCH" in itertools.takewhile(lambda each: each != "RERAISE", handler)
            return tests or handler[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or _is_in_try(code, entry.target)
    return False


def assigned_attributes(code: CodeType) -> set[str]:
    return {each.value for each in _instructions(code) if each.action == "STORE_ATTR"}


# Telling calls apart
#
# A torch function mode is told what is called, but not from where. Each call in a Python forward has a range of its
# own, and two calls can stand on one line.


def stack() -> Iterator[FrameType]:
    """Yield the frames of this thread, from the innermost on."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def call_position(code: CodeType, offset: int) -> int:
    """Return a number that identifies the call at an offset of the code, and grows in the order of its calls."""
    # While a call runs, its frame may point to any of the instructions that make it. All have one span of source.
    spans = list(code.co_positions())
    position = offset // 2
    while position + 1 < len(spans) and spans[position + 1] == spans[position]:
        position += 1
    return position


def compiled_form(code: CodeType) -> bytes:
    """Return bytes that change with what the code does, but not with its comments or formatting."""
    return code.co_code + repr((code.co_name, code.co_names, code.co_varnames)).encode()


def call_number(frame: FrameType) -> int:
    """Return how many calls stand before the one that a frame is making. Format 1 names calls by this number."""
    listed, index = _running(frame)
    return sum(each.action in _CALLS or each.text == "@" for each in listed[:index])


# Monitoring a forward while it is traced
#
# ``x is None``, ``type(x)``, ``state.count = 1``, ``random.random()`` and the read of a global reach neither a proxy
# nor torch, so a trace function has to see them. ``isinstance`` and ``hasattr`` must also be given an answer, so they
# are replaced. A proxy cannot answer through ``__class__``: torch's C++ then takes it for a tensor and crashes.
# torch.fx sees only the reads of parameters, buffers and children, so ``nn.Module.__getattribute__`` is replaced too.


class _Test(NamedTuple):
    """An instruction that tests the identity or the type of a value."""

    variables: tuple[str, ...]  # The local variables that are tested.
    of_type: bool = False
    operands: tuple[list[_Instruction], ...] = ()  # The instructions that compute each operand of an identity test.


class _Events(NamedTuple):
    """The instructions of a function that a monitor is told of, by their offsets."""

    refusals: dict[int, tuple[str, bool]]  # The reason, and whether format 1 refused it too.
    tests: dict[int, _Test]
    reads: dict[int, list[tuple[bool, tuple[str, ...]]]]  # Whether a dotted name is global, and its parts.


@functools.lru_cache(maxsize=4096)
def _events(code: CodeType) -> _Events:
    listed, events = _instructions(code), _Events({}, {}, {})

    def variables(start: int, end: int) -> tuple[str, ...]:
        return tuple(each.value for each in listed[start:end] if each.action in (_LOCAL, _STORED))

    for index, (offset, action, value, _, _) in enumerate(listed):
        if action == "STORE_GLOBAL" or (action == "STORE_ATTR" and "_init" not in code.co_name):
            events.refusals[offset] = STORES, True
        elif action in ("DELETE_GLOBAL", "DELETE_ATTR") or (action == _STORED and value in code.co_freevars):
            events.refusals[offset] = STORES, False
        elif action == _ATTRIBUTE and value in _RAW_ACCESS and "_init" not in code.co_name:
            events.refusals[offset] = REFLECTS, False
        elif action.endswith(("IF_NONE", "IF_NOT_NONE")):
            events.tests[offset] = _Test(variables(index - 1, index), operands=(_operand(listed, index),))
        elif action == "IS_OP":
            right = _operand(listed, index)
            operands = _operand(listed, index - len(right)), right
            events.tests[offset] = _Test(variables(index - 2, index), operands=operands)
        elif action == _GLOBAL and value in ("type", "callable"):
            argument = list(itertools.takewhile(lambda each: each.action not in _CALLS, listed[index + 1 :]))
            events.tests[offset] = _Test(variables(index + 1, index + 2), of_type=True, operands=(argument,))
        elif action == _ATTRIBUTE and value == "__class__":
            events.tests[offset] = _Test((value,), operands=(_operand(listed, index),))  # Only its operand is tested.
        elif action.startswith("MATCH_"):
            events.tests[offset] = _Test(code.co_varnames, of_type=True)
        if action in (_GLOBAL, _LOCAL):
            attributes = itertools.takewhile(lambda each: each.action == _ATTRIBUTE, listed[index + 1 :])
            names = value, *(each.value for each in attributes)
            events.reads.setdefault(offset, []).append((action == _GLOBAL, names))
    return events


def _operand(listed: list[_Instruction], end: int) -> list[_Instruction]:
    """Return the instructions that compute the value on top of the stack before ``listed[end]``."""
    start, height = end, 0
    while start > 0 and height < 1:
        start -= 1
        height += 0 if listed[start].action == "COPY" else listed[start].stack_effect
    for index, each in enumerate(listed[:start]):  # The other side of a conditional expression jumps over this one.
        if each.action.startswith("JUMP") and listed[start].offset < each.value <= listed[end].offset:
            start = min(start, index - len(_operand(listed, index)))
    return listed[start:end]


def _is_proxy(value: object) -> TypeGuard[fx.Proxy]:
    return _isinstance(value, fx.Proxy)


def _held_value(frame: FrameType, operand: list[_Instruction]) -> object:
    """Return the value of an operand such as ``options["mask"]`` or ``batch.mask``, without running any code."""
    if not operand or operand[0].action != _LOCAL:
        return None
    value = frame.f_locals.get(operand[0].value)
    if _is_proxy(value) and len(operand) > 1:
        return None  # The operand is a new proxy.
    for each in operand[1:]:
        if _is_proxy(value):
            break
        if each.action == _ATTRIBUTE and each.value != "get":
            value = (getattr if _isinstance(value, tuple) else inspect.getattr_static)(value, each.value, None)
        elif each.action in (_CONSTANT, _LOCAL):
            value = _item(value, each.value if each.action == _CONSTANT else frame.f_locals.get(each.value))
    return value


def _may_pick(operand: list[_Instruction]) -> bool:
    """Return whether an operand may be any value that it mentions, like ``options.pop("mask")`` or ``(x, mask)[1]``."""
    gets = any(each.value == "get" for each in operand[:2])
    for before, each in itertools.pairwise(operand[:1] + operand):
        is_lookup = each.text == "[]" or (gets and each.action in _CALLS)
        has_plain_key = before.action in (_LOCAL, _CONSTANT) and type(before.value) is not slice
        if each.action not in (_LOCAL, _STORED, _GLOBAL, _CONSTANT, _ATTRIBUTE) and not (is_lookup and has_plain_key):
            return True
    return False


def _proxies_in(value: object, depth: int = 3) -> list[object]:
    """Return the proxies that a value is or holds, in containers and plain objects."""
    if _is_proxy(value):
        return [value]
    if not depth or callable(value) or _isinstance(value, Tensor | ModuleType):
        return []
    parts = gc.get_referents(value)
    return [each for part in parts for each in _proxies_in(part, depth - 1)]


def _item(container: object, key: object) -> object:
    if isinstance(container, dict) and isinstance(key, int | str):
        return dict.get(container, key)
    if isinstance(container, list | tuple | deque) and isinstance(key, int) and -len(container) <= key < len(container):
        return container[key]
    return None


@dataclass
class Monitor:
    """Raises ``Untraceable`` when the user's code in this thread tests a proxy or stores a value."""

    is_tensor: Callable[[fx.Proxy], bool]  # Tells whether a proxy is sure to stand for a tensor.
    on_call: Callable[[FrameType], None]  # Is told of the start of every Python function.
    on_read: Callable[[object, GlobalPath | None], None]  # Is told of each value read, with its path if global.
    checks_parts: bool = True  # Whether to refuse what format 1 did not, such as tests of items and attributes.
    checks_instructions: bool = True  # Whether to refuse any test or store.
    cancelled: bool = False  # Another thread sets this to interrupt the monitored one.
    # A trace function cannot see the stack, so the newest proxy stands for the result of the last expression.
    _newest: fx.Proxy | None = None
    _age: int = 0  # The number of instructions since that proxy was made.
    _loaded: dict[str, list[object]] = field(default_factory=dict)  # What each variable held when it was last read.

    @contextmanager
    def active(self, read_attribute: Callable[[nn.Module, str], object]) -> Iterator[None]:
        """Monitor this thread, and answer its reads of any module's attributes by ``read_attribute``."""
        thread, get_ident, read_plainly = threading.get_ident(), threading.get_ident, object.__getattribute__

        def read(module: nn.Module, name: str) -> object:
            return read_attribute(module, name) if get_ident() == thread else read_plainly(module, name)

        debugger, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # Finalizers would pass for the model's own side effects.
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no opcode events unless this comes first.
        vars(builtins).update(isinstance=self._isinstance, hasattr=self._hasattr)
        nn.Module.__getattribute__ = read  # type: ignore[method-assign,assignment]
        self.resume()
        try:
            yield
        finally:
            sys.settrace(debugger)
            del nn.Module.__getattribute__
            vars(builtins).update(isinstance=_isinstance, hasattr=_hasattr)
            if collecting:
                gc.enable()

    def resume(self) -> None:
        """Go on monitoring after a handler has raised, which makes Python drop the trace function."""
        sys.settrace(self._enter)  # type: ignore[arg-type]

    def check_running(self) -> None:
        """Refuse a forward that has swallowed a refusal with a bare ``except``, and has run unmonitored since."""
        if self.checks_parts and sys.gettrace() is None:
            raise Untraceable(CATCHES)

    def note_proxy(self, proxy: fx.Proxy) -> None:
        self._newest, self._age = proxy, 0

    def _enter(self, frame: FrameType, event: str, argument: object) -> Function | None:
        self.on_call(frame)
        if not is_user_file(frame.f_code.co_filename):
            return None
        # Python 3.13 turns opcode events on only for a frame that has its trace function already.
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._step, False, True
        if _events(frame.f_code).tests:
            self._newest = None
        return self._step

    def _step(self, frame: FrameType, event: str, argument: object) -> Function:
        if self.cancelled:
            raise KeyboardInterrupt
        events = _events(frame.f_code)
        self._age += bool(events.tests)
        if event == "opcode":
            for is_global, names in events.reads.get(frame.f_lasti, ()):
                self._read(frame, is_global, names)
            reason, in_format1 = events.refusals.get(frame.f_lasti, ("", False))
            if self.checks_instructions and reason and (in_format1 or self.checks_parts):
                raise Untraceable(reason)
            if self.checks_instructions and (test := events.tests.get(frame.f_lasti)):
                self._test(frame, test)
        elif event == "return" and self.checks_parts and _is_proxy(argument):
            self.note_proxy(argument)
        return self._step

    def _read(self, frame: FrameType, is_global: bool, names: tuple[str, ...]) -> None:
        scope = frame.f_globals if is_global else frame.f_locals
        value = scope.get(names[0], vars(builtins).get(names[0]))
        is_global &= names[0] in scope
        if self.checks_parts and _is_in_try(frame.f_code, frame.f_lasti) and _proxies_in(value):
            raise Untraceable(CATCHES)
        if not is_global and _events(frame.f_code).tests:
            self._loaded[names[0]] = _proxies_in(value)
        path = owner_of_globals(frame.f_globals), *names
        for count, name in enumerate(names[1:], 2):
            self.on_read(value, path[:count] if is_global else None)
            if _isinstance(value, fx.Proxy | Tensor | nn.Module):
                return  # The tracer sees these attributes.
            state = getattr(value, "__dict__", {})  # A property is not run here. It is monitored when it runs.
            value = state[name] if name in state else getattr(type(value), name, NotImplemented)
        self.on_read(value, path if is_global else None)

    def _test(self, frame: FrameType, test: _Test) -> None:
        direct = [frame.f_locals.get(name) for name in test.variables] or [self._newest if self._age <= 3 else None]
        if any(test.of_type or not self.is_tensor(each) for each in direct if _is_proxy(each)):
            raise Untraceable(TESTS_ARGUMENT)
        parts = [_held_value(frame, operand) for operand in test.operands]
        for operand in filter(_may_pick, test.operands):
            parts += [x for each in operand if each.action == _LOCAL for x in self._loaded.get(each.value, ())]
        if any(len(each) > 1 for each in test.operands) and self._age <= sum(map(len, test.operands[1:])) + 1:
            parts.append(self._newest)
        # A tensor is never None or a global, but only running the code shows whether it is another tensor.
        varying = sum(any(each.action == _LOCAL for each in operand) for operand in test.operands)
        if self.checks_parts and any(varying > 1 or not self.is_tensor(each) for each in parts if _is_proxy(each)):
            raise Untraceable(TESTS_PART)

    def check_attribute(self, frame: FrameType, value: fx.Proxy, name: str) -> None:
        """Refuse ``getattr(value, name, default)``, whose default a graph would lose."""
        if self.checks_parts and "getattr" in frame.f_code.co_names and is_user_file(frame.f_code.co_filename):
            listed, index = _running(frame)
            has_default = listed[index].action in _CALLS and listed[index].value == 3
            if has_default and not (self.is_tensor(value) and _hasattr(_TENSOR, name)):
                raise Untraceable(TESTS_PART)

    def check_text(self, frame: FrameType) -> None:
        """Refuse ``str(proxy)`` and the like, other than for the message of ``torch._assert``."""
        if self.checks_parts and is_user_file(frame.f_code.co_filename) and "_assert" not in frame.f_code.co_names:
            raise Untraceable(AS_TEXT)

    def _seen_by_caller(self, value: object) -> object:
        """Return the object that answers ``isinstance`` and ``hasattr`` for ``value``."""
        code = sys._getframe(2).f_code if _is_proxy(value) else None
        if code is None or not (is_user_file(code.co_filename) or code is torch.is_tensor.__code__):
            return value
        if _is_proxy(value) and not self.is_tensor(value):
            raise Untraceable("it tests the type of an argument")
        return _TENSOR

    def _isinstance(self, value: object, types: type) -> bool:
        # Code that asks for proxies by name knows that it is being traced.
        is_question = _is_proxy(value) and types is not fx.Proxy
        return _isinstance(self._seen_by_caller(value) if is_question else value, types)

    def _hasattr(self, value: object, name: str) -> bool:
        return _hasattr(self._seen_by_caller(value), name)


_SAMPLE = """
class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

class Sample(torch.nn.Module):
    def forward(self, x):
        """
_TRACEABLE = "return x + 1"
_UNTRACEABLE = (
    "return x if x is None else x + 1",
    "flag = x is True; return x + flag",
    "return x if x.mode is None else x + 1",
    "held = {'mask': x}; return x if held['mask'] is None else x + 1",
    "return x if type(x) is int else x + 1",
    "return x if isinstance(x, list) else x + 1",
    "return x if hasattr(x, 'shape') else x + 1",
    "return x + getattr(x, 'shift', 1)",
    "return x if x else x + 1",
    "return x if self.training else x + 1",
    "return [each for each in x]",
    "global count; count = 1; return x",
    "Identity.count = 1; return x",
    "setattr(self, 'count', 1); return x",
    "return random.random and x",
    "return Identity.apply(x)",
    "\n        try: return x + 1\n        except TypeError: return x",
)


def misjudged_sample(is_traceable: Callable[[nn.Module], bool]) -> str | None:
    """Return the body of a sample forward on which a tracer that uses ``Monitor`` goes wrong, if there is one."""
    for body in (_TRACEABLE, *_UNTRACEABLE):
        scope: dict[str, Any] = {"torch": torch, "random": random}
        exec(compile(_SAMPLE + body, "<sample>", "exec"), scope)
        if is_traceable(scope["Sample"]()) != (body == _TRACEABLE):
            return body
    return None


# Seeing into multi-head attention
#
# torch hands this function to a mode as one call. ``redispatch_function`` runs its body under the mode, but torch 2.11
# lacks it. There a copy of the function runs, which is told that no mode is active. The mode raises if it then
# sees no product.


def attention_body(*args: object, **kwargs: object) -> object:
    """Run ``F.multi_head_attention_forward`` so that the active mode sees the products inside it."""
    function = F.multi_head_attention_forward
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, (), args, kwargs)
    scope = vars(F) | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)(*args, **kwargs)


# Reaching a running checkpoint
#
# The backward pass runs a checkpointed function again, outside our mode. torch's ``context_fn`` could enter the mode,
# but only the user's call can pass one. Saved-tensor hooks do not help, since the checkpoint's own take precedence. So
# the object that keeps the function for later is taken from the local variables of the checkpoint.


def is_checkpoint(frame: FrameType) -> bool:
    return frame.f_code.co_filename == torch.utils.checkpoint.__file__


def wrap_recomputation(frames: list[FrameType], wrap: Callable[[Function], Function]) -> None:
    """Have the checkpoint that runs in ``frames`` recompute ``wrap(function)`` in place of its function, or raise."""
    # An export changes how torch runs in all threads. It runs the model plainly first, which makes this check.
    if not torch.compiler.is_exporting() and not _reaches_checkpoints():
        raise ConfigError(
            f"With {VERSIONS}, fxquant cannot quantize a function under torch.utils.checkpoint. "
            "Checkpoint a module in its place, or turn checkpointing off."
        )
    _wrap_recomputation(frames, wrap)


def _wrap_recomputation(frames: Iterable[FrameType], wrap: Callable[[Function], Function]) -> None:
    for variables in (frame.f_locals for frame in frames):
        if "gen" in variables and (state := variables["gen"].gi_frame.f_locals.get("new_frame")):
            state.recompute_fn = wrap(state.recompute_fn)
        elif "preserve_rng_state" in variables and (context := variables.get("ctx")):  # use_reentrant=True
            context.run_function = wrap(context.run_function)


@functools.cache
def _reaches_checkpoints() -> bool:
    """Try both kinds of checkpoint, in a new thread, where none of the caller's modes and hooks are active."""

    def recomputes_wrapper(reentrant: bool) -> bool:
        wrapped: list[bool] = []

        def wrapper(function: Function, *args: object) -> object:
            wrapped.append(True)
            return function(*args)

        def sample(x: Tensor) -> Tensor:
            frames = [] if wrapped else filter(is_checkpoint, stack())
            _wrap_recomputation(frames, lambda function: functools.partial(wrapper, function))
            return x.sin()

        x = torch.ones(1, requires_grad=True)
        torch.utils.checkpoint.checkpoint(sample, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
        return bool(wrapped)

    with ThreadPoolExecutor(1) as pool:
        trials = [pool.submit(recomputes_wrapper, reentrant) for reentrant in (False, True)]
    return all(each.exception() is None and each.result() for each in trials)
