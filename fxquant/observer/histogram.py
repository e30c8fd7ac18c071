"""Observers that keep one histogram across all batches, so that batch size and order do not matter.

The histogram spans -limit..limit, where limit is the next power of two above every magnitude seen. When the limit
doubles, neighbouring bins merge exactly; for the same reason histograms from several processes add up exactly.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import Observer, Statistics, check_option
from fxquant.utils.lowering import lowerable

BINS = 8192


def count_bins(values: Tensor, limit: Tensor, bins: int) -> Tensor:
    """Return the counts of ``values``, which lie within -limit..limit, in equal bins over that range."""
    factor = bins / 2 / limit.clamp(min=1e-30)
    # In parts, since float32 counters stop at 2^24, which the zeros after a ReLU can reach.
    counts = [count_part(part, factor, bins) for part in values.reshape(-1).split(1 << 20)]
    return counts[0] if len(counts) == 1 else torch.stack(counts).sum(0)


@lowerable
def count_part(values: Tensor, factor: Tensor, bins: int) -> Tensor:
    """Return the histogram of ``values * factor``, in bins of width one around zero."""
    positions = (values * factor).add_(bins / 2).clamp_(0, bins - 1)
    if not torch.are_deterministic_algorithms_enabled():
        return torch.histc(positions, bins, 0, bins)
    edges = torch.arange(bins + 1, dtype=positions.dtype, device=positions.device)  # CUDA's histc would raise.
    return torch.searchsorted(positions.sort().values, edges).diff().to(positions.dtype)


def bin_centres(limit: Tensor, bins: int) -> Tensor:
    return ((torch.arange(bins, device=limit.device) + 0.5) * (2 / bins) - 1) * limit


def magnitudes(counts: Tensor) -> Tensor:
    """Return the histogram of absolute values, with half as many bins."""
    negative, positive = counts.chunk(2)
    return negative.flip(0) + positive


def clip_at_quantile(counts: Tensor, limit: Tensor, share: float) -> Tensor:
    """Return the upper edge of the bin below which ``share`` of the magnitudes lie."""
    beyond = magnitudes(counts).flip(0).cumsum(0)  # Summed from the tail, where the counts are small and exact.
    kept = (beyond > (1 - share) * beyond[-1]).sum().clamp(min=1)
    return kept / len(beyond) * limit


def _limit(low: Tensor, high: Tensor) -> Tensor:
    largest = torch.maximum(-low, high).nan_to_num(1.0, 1.0).clamp(1e-30, 1e37)
    return torch.exp2(largest.log2().floor() + 1)


def _widened(counts: Tensor, old_limit: Tensor, new_limit: Tensor) -> Tensor:
    positions = (bin_centres(old_limit / new_limit, BINS) * (BINS // 2)).floor().clamp(-BINS // 2, BINS // 2 - 1)
    return torch.zeros_like(counts).index_add_(0, positions.long() + BINS // 2, counts)


class HistogramObserver(Observer):
    """Collects the histogram. A subclass chooses the range from it in ``bounds``."""

    supports_per_channel = False
    histogram: Tensor

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.register_buffer("histogram", torch.zeros(BINS))

    @property
    def limit(self) -> Tensor:
        return _limit(self.min_val, self.max_val)

    def update(self, rows: Tensor) -> None:
        limit = self.widen(rows)
        self.histogram.add_(count_bins(rows, limit, BINS))

    @lowerable
    def widen(self, rows: Tensor) -> Tensor:
        """Extend the range and the histogram so that they cover ``rows``, and return the new limit."""
        old_limit = self.limit
        super().update(rows)
        limit = self.limit
        self.histogram.copy_(_widened(self.histogram, old_limit, limit))
        return limit

    def merge(self, parts: Sequence[Statistics]) -> None:
        super().merge(parts)
        limit = self.limit.cpu()
        widened = [_widened(part["histogram"], _limit(part["min_val"], part["max_val"]), limit) for part in parts]
        self.histogram.copy_(torch.stack(widened).sum(0))

    def clipped(self, clip: Tensor) -> tuple[Tensor, Tensor]:
        return torch.maximum(self.min_val, -clip), torch.minimum(self.max_val, clip)


class PercentileObserver(HistogramObserver):
    """Clips where ``percentile`` per cent of all magnitudes lie below."""

    def __init__(self, *args: Any, percentile: float = 99.999) -> None:
        super().__init__(*args)
        self.percentile = check_option("percentile", percentile, 1, 100)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.clipped(clip_at_quantile(self.histogram, self.limit, self.percentile / 100))
