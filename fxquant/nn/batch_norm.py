"""Batch normalization with fixed statistics, and its form as a scale and a shift."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Statistics = tuple[Tensor, Tensor]  # The variance and the mean of each channel.
FORMER_CLASS = "_class_in_float"  # The attribute in which a norm that has been given another class keeps its own.


class FrozenBatchNorm(nn.Module):
    """Normalizes axis 1 with stored statistics, in train and in eval mode alike."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features, self.eps = num_features, eps
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((num_features,), value))

    def forward(self, input: Tensor) -> Tensor:
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


def has_statistics(norm: nn.Module) -> bool:
    return getattr(norm, "running_mean", None) is not None


def is_fixed(norm: nn.Module) -> bool:
    """Return whether a batch norm with running statistics is using them now."""
    return not norm.training or isinstance(norm, FrozenBatchNorm)


def freeze(norm: nn.Module) -> None:
    """Fix the statistics of a batch norm, in place. Its weight and bias go on training."""
    if not isinstance(norm, FrozenBatchNorm):
        vars(norm).setdefault(FORMER_CLASS, type(norm))
        norm.__class__ = FrozenBatchNorm


def scale_and_shift(norm: Any, statistics: Statistics | None = None) -> tuple[Tensor, Tensor]:
    """Return (a, b), each [channels] in at least float32, such that the norm is a * x + b.

    ``statistics`` are used in place of the running ones.
    """
    variance, mean = statistics or (norm.running_var, norm.running_mean)
    factor = torch.rsqrt(variance.to(torch.promote_types(variance.dtype, torch.float32)) + norm.eps)
    if norm.weight is not None:
        factor = factor * norm.weight
    shift = -mean * factor
    return factor, shift if norm.bias is None else shift + norm.bias
