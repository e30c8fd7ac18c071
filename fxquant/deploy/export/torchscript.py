"""The TorchScript exporter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Written(torch.autograd.Function):
    @staticmethod
    def forward(context: object, write: object, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return compute(*inputs)

    @staticmethod
    def symbolic(graph: object, write: Callable[..., object], compute: object, *inputs: object) -> object:
        return write(graph, *inputs)


def traced_as(write: Callable[..., Any], compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return ``compute(*inputs)``, for which the TorchScript exporter calls ``write(graph, *values)``."""
    return _Written.apply(write, compute, *inputs)
