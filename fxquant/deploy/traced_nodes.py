"""Decides which nodes the TorchScript exporter writes for a call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(context: object, write: object, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return compute(*inputs)

    @staticmethod
    def symbolic(graph: object, write: Callable[..., object], compute: object, *inputs: object) -> object:
        return write(graph, *inputs)


def traced_as(write: Callable[..., object], compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return ``compute(*inputs)``, for which the TorchScript exporter calls ``write(graph, *values)``."""
    return _Written.apply(write, compute, *inputs)


class SeparateIndices(TorchFunctionMode):
    """Traces ``torch.where(condition)`` as the columns of ``nonzero``.

    Where the exporter merges two equal calls of it, as in torchvision's pooling, it gives the indices an axis too many.
    """

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if func is torch.where and len(args) == 1 and not kwargs and torch.jit.is_tracing() and args[0].dim():
            places = args[0].nonzero()
            return tuple(places.select(1, axis) for axis in range(args[0].dim()))
        return func(*args, **(kwargs or {}))
