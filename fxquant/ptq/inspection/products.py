"""Intercepting each convolution or matrix product together with its input, however the model spells it.

The layer is given its float operands, and a ``TorchFunctionMode`` then recognizes the operation by that weight.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.graph.ops import Op, function_op
from fxquant.kinds import LAYERS, PRODUCTS
from fxquant.nn.weights import Operands
from fxquant.ptq.inspection.layers import LayerCall, intercepting_layers
from fxquant.utils.matmul import linear


@dataclass(frozen=True)
class Product:
    """A convolution or matrix product that is about to run, on the float operands of ``call``."""

    call: LayerCall
    op: Op
    function: Callable[..., Tensor]
    args: list[Any]
    kwargs: dict[str, object]
    takes_bias: bool  # Whether the layer's bias is the third argument.

    @property
    def input(self) -> Tensor:
        return self.args[self.op.operands[0]]

    def run(self, operands: Operands | None = None, input: Tensor | None = None) -> Tensor:
        """Return the result, with other operands or another input if they are given."""
        args = list(self.args)
        if input is not None:
            args[self.op.operands[0]] = input
        if operands is not None:
            args[self.op.operands[1]] = operands.weight
            if self.takes_bias:
                args[2] = operands.bias
        if len({each.dtype for each in args if isinstance(each, Tensor)}) > 1:  # Autocast may be off by now.
            args = [each.float() if isinstance(each, Tensor) else each for each in args]
        return self.function(*args, **self.kwargs)

    def option(self, name: str, default: int) -> Any:
        """Return an argument of a convolution."""
        position = 3 + ("stride", "padding", "dilation", "groups").index(name)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


ProductHandler = Callable[[Product], Tensor]


@contextmanager
def intercepting_products(model: nn.Module, handle: ProductHandler) -> Iterator[None]:
    """Let ``handle`` compute every product with weights that ``model`` makes in this thread."""
    products = ProductInterceptor()
    with intercepting_layers(model, products.operands), products.handled_by(handle):
        yield


class ProductInterceptor(threading.local):
    """The two halves of ``intercepting_products``, for passes that run in several threads."""

    def handled_by(self, handle: ProductHandler) -> TorchFunctionMode:
        """Return a context in which ``handle`` computes the products of the calling thread."""
        self._mode = _ProductMode(handle)
        return self._mode

    def operands(self, call: LayerCall) -> Operands:
        """Return the float operands, and expect their product. This is the handler for ``intercepting_layers``."""
        plain = call.detached_operands()
        self._mode.expected[id(plain.weight)] = call, plain
        return plain


class _ProductMode(TorchFunctionMode):
    def __init__(self, handle: ProductHandler) -> None:
        super().__init__()
        self.handle = handle
        self.expected: dict[int, tuple[LayerCall, Operands]] = {}  # By the id of the weight.

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        function = linear if func is F.linear else func  # The same operation, with a lowering.
        if self.expected and (op := function_op(func, args, kwargs)) and op.kind in PRODUCTS:
            ordered, named = op.positional(args, kwargs)
            if len(ordered) > op.operands[1] and (found := self.expected.pop(id(ordered[op.operands[1]]), None)):
                takes_bias = op.kind in LAYERS and found[1].bias is not None
                return self.handle(Product(found[0], op, function, ordered, named, takes_bias))
        return func(*args, **kwargs)
