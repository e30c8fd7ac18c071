"""Ranges from the mean, the deviation and the mean magnitude of all batches."""

from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import Observer, check_option


class MomentObserver(Observer):
    """Collects the sums. A subclass chooses the range from them in ``bounds``."""

    summed = ("sums",)
    sums: Tensor

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Of ones, values, squares and magnitudes. In float32, a large mean would cancel the variance.
        self.register_buffer("sums", torch.zeros(4, len(self.min_val), dtype=torch.float64))

    def update(self, rows: Tensor) -> None:
        super().update(rows)
        variance, mean = (each.double() for each in torch.var_mean(rows, 1, correction=0))
        means = torch.stack([torch.ones_like(mean), mean, variance + mean.square(), rows.abs().mean(1).double()])
        self.sums.add_(means, alpha=rows.shape[1])

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the standard deviation and the mean magnitude."""
        mean, square, magnitude = self.sums[1:] / self.sums[0].clamp(min=1)
        return mean.float(), (square - mean.square()).clamp(min=0).sqrt().float(), magnitude.float()


class ClipStdObserver(MomentObserver):
    """Clips at ``std_scale`` standard deviations from the mean."""

    def __init__(self, *args: Any, std_scale: float = 2.6) -> None:
        super().__init__(*args)
        self.std_scale = check_option("std_scale", std_scale, 0.1, 1000)

    def bounds(self) -> tuple[Tensor, Tensor]:
        mean, deviation, _ = self.moments()
        reach = self.std_scale * deviation
        return torch.maximum(self.min_val, mean - reach), torch.minimum(self.max_val, mean + reach)


class LSQObserver(MomentObserver):
    """LSQ's first step: 2 mean|x| / sqrt(quant_max). An asymmetric grid is placed in proportion to the extremes."""

    def bounds(self) -> tuple[Tensor, Tensor]:
        span = 2 * self.moments()[2] * self.scheme.quant_max**0.5
        if self.scheme.symmetry:
            return -span, span
        below, above = (-self.min_val).clamp(min=0), self.max_val.clamp(min=0)
        low = -span * below / (below + above).clamp(min=1e-30)
        return low, low + span


class LSQPlusObserver(MomentObserver):
    """LSQ+'s first range: three standard deviations from the mean. An asymmetric grid stays within the extremes."""

    def bounds(self) -> tuple[Tensor, Tensor]:
        mean, deviation, _ = self.moments()
        low, high = mean - 3 * deviation, mean + 3 * deviation
        return (low, high) if self.scheme.symmetry else (low.maximum(self.min_val), high.minimum(self.max_val))
