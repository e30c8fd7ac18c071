"""Catching each operation with weights as it runs, however it is spelled."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.graph.ops import Op, function_op
from fxquant.kinds import LAYERS, PRODUCTS
from fxquant.nn.weights import Operands
from fxquant.ptq.probes import LayerCall, intercepting_layers
from fxquant.utils.matmul import linear


@dataclass(frozen=True)
class Product:
    """A convolution or matrix product that is about to run, on the float operands of ``call``."""

    call: LayerCall
    op: Op
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    own_bias: bool

    @property
    def input(self) -> Tensor:
        return self.args[self.op.operands[0]]

    def run(self, operands: Operands | None = None, input: Tensor | None = None) -> Tensor:
        """The result, with other operands or another input if they are given."""
        args = list(self.args)
        if input is not None:
            args[self.op.operands[0]] = input
        if operands is not None:
            args[self.op.operands[1]] = operands.weight
            if self.own_bias:
                args[2] = operands.bias
        if len({each.dtype for each in args if isinstance(each, Tensor)}) > 1:  # Autocast may be off by now.
            args = [each.float() if isinstance(each, Tensor) else each for each in args]
        return _call(self.function, args, self.kwargs)

    def option(self, name: str, default: Any) -> Any:
        """An argument of a convolution."""
        position = 3 + ("stride", "padding", "dilation", "groups").index(name)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (linear if function is F.linear else function)(*args, **kwargs)


class FastProducts(TorchFunctionMode):
    """A probed layer runs its own operation. This gives a linear one the faster kernel back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})


class _Watcher(TorchFunctionMode):
    def __init__(self, handle: Callable[[Product], Tensor]) -> None:
        super().__init__()
        self.handle = handle
        self.pending: dict[int, tuple[LayerCall, Operands]] = {}  # By the weight that the layer was handed.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.pending and (op := function_op(func, args, kwargs)) and op.kind in PRODUCTS:
            ordered, named = op.positional(args, kwargs)
            if len(ordered) > op.operands[1] and (found := self.pending.pop(id(ordered[op.operands[1]]), None)):
                own_bias = op.kind in LAYERS and found[1].bias is not None
                return self.handle(Product(found[0], op, func, ordered, named, own_bias))
        return func(*args, **kwargs)


Watch = Callable[[Callable[[Product], Tensor]], TorchFunctionMode]


@contextmanager
def watchable(model: nn.Module) -> Iterator[Watch]:
    """Yields ``watch``. Within ``with watch(handle)``, ``handle`` computes the products of the calling thread."""
    local = threading.local()

    def watch(handle: Callable[[Product], Tensor]) -> TorchFunctionMode:
        local.watcher = _Watcher(handle)
        return local.watcher

    def operands(call: LayerCall) -> Operands:
        plain = call.detached_operands()
        local.watcher.pending[id(plain.weight)] = call, plain
        return plain

    with intercepting_layers(model, operands):
        yield watch
