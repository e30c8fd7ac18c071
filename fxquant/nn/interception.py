"""The one way to look into a prepared model while it runs, for PTQ, analysis, the export and its verification.

A handler stands in for a method of each quantizer or layer. It is called with the module's name, the module, the
method that it stands in for, and then that method's arguments. An inner ``intercept`` hides an outer one's handler
for the same method.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Concatenate

from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.embedding import QuantizedEmbedding
from fxquant.nn.recurrent import QuantizedRecurrent, Results
from fxquant.nn.stored import StoredWeights
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.observer import RangeObserver

type Handler[M: nn.Module, R] = Callable[Concatenate[str, M, Callable[..., R], ...], R]


@contextmanager
def intercept(
    model: nn.Module,
    *,
    activation: Handler[FakeQuantize, object] | None = None,
    rounding: Handler[FakeQuantize, Tensor] | None = None,
    operands: Handler[QuantizedWeights, Operands] | None = None,
    range_only: Handler[RangeObserver, object] | None = None,
    lookup: Handler[QuantizedEmbedding, Tensor] | None = None,
    recurrence: Handler[QuantizedRecurrent, Results] | None = None,
) -> Iterator[None]:
    """Let handlers stand in for these methods, in ``model`` and all its submodules.

    - ``activation``: the whole call of an activation quantizer, with the arguments ``(x, on_grid=False)``.
    - ``rounding``: only the rounding of an activation quantizer that is on, with the smoothed ``x``. Range observers
      take nothing meanwhile, since they would mistake a backward pass for training. Embeddings and recurrent layers
      run in float.
    - ``operands``: the making of a layer's weight and bias, with the arguments of its ``operands`` method.
    - ``range_only``: the call of a range observer, with ``x``.
    - ``lookup``: a lookup in an embedding that is on, with the arguments of its ``look_up`` method.
    - ``recurrence``: the work of a recurrent layer that is on, with the arguments of its ``recur`` method.
    """
    with ExitStack() as stack:
        for name, module in model.named_modules():
            handlers: dict[str, Callable[..., object] | None] = {}
            if isinstance(module, FakeQuantize) and not module.for_weight:
                handlers = {"forward": activation, "quantize": rounding}
            elif isinstance(module, RangeObserver):
                handlers = {"forward": range_only, "take": rounding and (lambda *_, **__: None)}
            elif isinstance(module, QuantizedWeights):
                handlers = {"operands": operands}
            elif isinstance(module, StoredWeights):
                handlers = {"rounds": rounding and (lambda *_: False)}
                handlers |= {"look_up": lookup} if isinstance(module, QuantizedEmbedding) else {"recur": recurrence}
            for method, handler in handlers.items():
                if handler is not None:
                    own = functools.partial(getattr(type(module), method), module)
                    stack.enter_context(overriding(module, method, functools.partial(handler, name, module, own)))
        yield


@contextmanager
def overriding(module: nn.Module, method: str, function: Callable[..., object]) -> Iterator[None]:
    """Put ``function`` in place of one method of one module. Overrides nest."""
    earlier, vars(module)[method] = vars(module).get(method), function
    try:
        yield
    finally:
        del vars(module)[method]
        if earlier is not None:
            vars(module)[method] = earlier


def is_intercepted(module: nn.Module) -> bool:
    """Return whether a handler waits for a call of ``module``, which a fast path must then not skip."""
    own = vars(module)
    return "operands" in own or "quantize" in own or "forward" in own or "take" in own
