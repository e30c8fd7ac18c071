"""The proxies that stand for values during tracing. Unlike torch's own, they keep in-place operators in place."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from torch import fx

from fxquant.graph import cpython
from fxquant.graph.cpython import Untraceable
from fxquant.graph.ops import IN_PLACE_ARITHMETIC, augmented, unpack

if TYPE_CHECKING:
    from fxquant.graph.tracing.tracer import SoundTracer


class Value(fx.Proxy):
    """Stands for whatever a node computes."""

    tracer: "SoundTracer"

    def __getattr__(self, name: str) -> object:  # type: ignore[override]
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        self.tracer.monitor.check_attribute(cpython.caller(), self, name)
        return self.tracer.attribute(self, name)

    def __bool__(self) -> bool:
        frame = cpython.caller()
        if cpython.is_asserting(frame):
            self.tracer.create_proxy("call_function", check, (self, f"assert in {frame.f_code.co_name}"), {})
            return True
        if self.node.op == "get_attr" and str(self.node.target).endswith("training"):
            raise Untraceable("it branches on self.training")
        raise Untraceable("it branches on a shape, a value or an argument")

    def __iter__(self) -> Iterator[fx.Proxy]:
        count = cpython.unpacked_count(cpython.caller())
        if count is None:
            raise Untraceable("it loops over an input")
        # Indexing would not do: unpacking a dict gives its keys, and a wrong length must still fail.
        items = self.tracer.create_proxy("call_function", unpack, (self, count), {})
        return (items[index] for index in range(count))  # type: ignore[index]

    def __repr__(self) -> str:
        self.tracer.monitor.check_text(cpython.caller())
        return "Proxy"

    def __len__(self) -> NoReturn:
        raise Untraceable("it takes the len() of an input")

    def __hash__(self) -> NoReturn:
        raise Untraceable("it uses an input as a key")

    def __setitem__(self, index: object, value: object) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> fx.Proxy:
        # fx looks for arguments of the class that it is called on, and those may be of any of our classes.
        return fx.Proxy.__torch_function__(*args, **kwargs)  # type: ignore[arg-type]


class Member(Value):
    """Stands for an attribute of a value. It becomes a node only if it is used other than by calling it."""

    def __init__(self, owner: Value, name: str) -> None:
        self.tracer, self._owner, self._name = owner.tracer, owner, name

    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        return self.tracer.create_proxy("call_function", getattr, (self._owner, self._name), {}).node

    def __call__(self, *args: object, **kwargs: object) -> fx.Proxy:
        return self.tracer.create_proxy("call_method", self._name, (self._owner, *args), kwargs)


class StaleItem(Value):
    """Stands for an item of a list or dict that untraced code has received, and may have replaced."""

    def __init__(self, tracer: "SoundTracer") -> None:
        self.tracer = tracer

    @property
    def node(self) -> NoReturn:  # type: ignore[override]
        raise Untraceable("it reads a list or dict after passing it to untraced code")


def check(condition: object, message: str) -> None:
    """Do in a graph what an ``assert`` did in the forward."""
    if not condition:
        raise AssertionError(message)


def _recording(function: Callable[..., object], *extra: str) -> Callable[[Value, object], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other, *extra), {})


for _function in IN_PLACE_ARITHMETIC:
    setattr(Value, f"__{_function.__name__}__", _recording(_function))
for _name in ("ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift", "irshift"):
    setattr(Value, f"__{_name}__", _recording(augmented, _name))
