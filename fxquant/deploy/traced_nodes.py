"""Decides which nodes the TorchScript exporter writes for a call."""

from collections.abc import Callable, Mapping, Sequence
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


class SafeSpellings(TorchFunctionMode):
    """Respells two things that the exporter gets right in some code only, and maybe not in a prepared model's.

    - ``torch.where(condition)`` becomes the columns of ``nonzero``. Where the exporter merges two equal calls of it, as
      in torchvision's pooling, it gives the indices an axis too many.
    - A write into a slice is followed by an assignment of that slice. The exporter drops the write unless both stand
      in one line of source, which they do not in a graph's code.
    """

    def __init__(self) -> None:
        super().__init__()
        self._slices: dict[int, tuple[Tensor, Tensor, Any]] = {}  # By id: each slice, its tensor and its index.

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if not torch.jit.is_tracing():
            return func(*args, **(kwargs or {}))
        if func is torch.where and len(args) == 1 and not kwargs and args[0].dim():
            places = args[0].nonzero()
            return tuple(places.select(1, axis) for axis in range(args[0].dim()))
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__ and isinstance(result, Tensor) and result is not args[0]:
            if result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                self._slices[id(result)] = result, args[0], args[1]
        elif args and result is args[0] and _writes(func, kwargs or {}):
            written = result
            while id(written) in self._slices:
                part, written, index = self._slices[id(written)]
                written[index] = part.clone()
        return result


def _writes(function: Callable[..., object], options: Mapping[str, object]) -> bool:
    name = getattr(function, "__name__", "")
    return bool(options.get("inplace")) or (name.endswith("_") and name not in ("requires_grad_", "detach_"))
