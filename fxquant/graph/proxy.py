"""Stand-ins for values during tracing. Unlike torch's own, they keep in-place operators in place."""

import dis
import operator
import sys
from itertools import pairwise
from typing import Any, NoReturn

from torch import fx

from fxquant.graph.bytecode import instruction_at
from fxquant.graph.ops import register_op
from fxquant.kinds import Kind


class Untraceable(BaseException):
    """A forward does something that a graph cannot hold. Not an Exception, so that user code cannot swallow it."""


# fx would write operator.iadd as "a += b", which also rebinds a size that other nodes still read.
def iadd(input: Any, other: Any) -> Any:
    return operator.iadd(input, other)


def isub(input: Any, other: Any) -> Any:
    return operator.isub(input, other)


def imul(input: Any, other: Any) -> Any:
    return operator.imul(input, other)


def itruediv(input: Any, other: Any) -> Any:
    return operator.itruediv(input, other)


def augmented(input: Any, other: Any, name: str) -> Any:
    return getattr(operator, name)(input, other)


_ARITHMETIC = {iadd: Kind.ADD, isub: Kind.SUB, imul: Kind.MUL, itruediv: Kind.DIV}
IN_PLACE_FUNCTIONS = frozenset({*_ARITHMETIC, augmented, operator.setitem})


class Value(fx.Proxy):
    """Whatever a node computes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return self.tracer.attribute(self, name)  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        following = [instruction_at(frame, ahead) for ahead in range(3)]
        for jump, target in pairwise(following):
            if jump.opname.endswith("IF_TRUE") and _loads_assertion_error(target):
                self.tracer.create_proxy("call_function", check, (self, f"assert in {frame.f_code.co_name}"), {})
                return True
        if self.node.op == "get_attr" and str(self.node.target).endswith("training"):
            raise Untraceable("it branches on self.training")
        raise Untraceable("it branches on a shape, a value or an argument")

    def __iter__(self) -> Any:
        instruction = instruction_at(sys._getframe(1))
        if instruction.opname != "UNPACK_SEQUENCE":
            raise Untraceable("it loops over an input")
        # Not by indexing: unpacking a dict gives its keys, and a wrong length must still fail.
        items = self.tracer.create_proxy("call_function", unpack, (self, instruction.argval), {})
        return (items[index] for index in range(instruction.argval))  # type: ignore[index]

    def __len__(self) -> NoReturn:
        raise Untraceable("it takes the len() of an input")

    def __hash__(self) -> NoReturn:
        raise Untraceable("it uses an input as a key")

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = None, kwargs: Any = None) -> Any:
        return fx.Proxy.__torch_function__(function, types, args, kwargs)


class Member(Value):
    """An attribute of a value. It becomes a node only if it is used other than by calling it."""

    def __init__(self, owner: Value, name: str) -> None:
        self.tracer, self._owner, self._name = owner.tracer, owner, name

    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        return self.tracer.create_proxy("call_function", getattr, (self._owner, self._name), {}).node

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", self._name, (self._owner, *args), kwargs)


class Lent(Value):
    """An item of a list or dict that untraced code has received, and may have replaced."""

    def __init__(self, tracer: Any) -> None:
        self.tracer = tracer

    @property
    def node(self) -> NoReturn:  # type: ignore[override]
        raise Untraceable("it reads a list or dict after passing it to untraced code")


def check(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def _loads_assertion_error(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_ASSERTION_ERROR" or instruction.argrepr == "AssertionError"


def _record(function: Any, *extra: str) -> Any:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other, *extra), {})


for _function, _kind in _ARITHMETIC.items():
    register_op(_function, _kind, ("input", "other"), (0, 1))
    setattr(Value, f"__{_function.__name__}__", _record(_function))
for _name in ("ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift", "irshift"):
    setattr(Value, f"__{_name}__", _record(augmented, _name))
register_op(unpack, Kind.RESHAPE)
