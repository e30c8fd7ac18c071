"""Power-of-two steps: the finest that covers the range or one of the next four, by squared error."""

from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import Observer
from fxquant.observer.histogram import BINS, HistogramObserver, bin_centres, count_bins
from fxquant.scheme import QuantizeScheme

_LOWEST, _EXPONENTS = -40, 168


def _range(step: Tensor, low: Tensor, high: Tensor, scheme: QuantizeScheme) -> tuple[Tensor, Tensor]:
    """Return the range to which ``scheme`` fits exactly ``step``. An asymmetric one keeps the ratio of its ends."""
    below, above = (-low).clamp(min=0), high.clamp(min=0)
    zero_point = (below / (below + above).clamp(min=1e-30) * scheme.quant_max).round() * (not scheme.symmetry)
    return -zero_point * step, (scheme.quant_max - zero_point) * step


def _best_exponent(counts: Tensor, limit: Tensor, low: Tensor, high: Tensor, scheme: QuantizeScheme) -> Tensor:
    covering = scheme.fit(low, high)[0].log2().ceil().nan_to_num(0, 0, 0)
    if scheme.bit > 10:  # The steps are finer than the bins.
        return covering
    steps = torch.exp2(covering - torch.arange(5, device=low.device))[:, None]
    zero_points = scheme.fit(*_range(steps, low, high, scheme))[1]
    values = bin_centres(limit, BINS).clamp(low, high)
    codes = (values / steps).round().clamp(scheme.quant_min - zero_points, scheme.quant_max - zero_points)
    return covering - (((codes * steps - values) / steps[0]).square() * counts).sum(1).argmin()


class MinMaxFloorObserver(HistogramObserver):
    """The best step for all batches together."""

    def bounds(self) -> tuple[Tensor, Tensor]:
        exponent = _best_exponent(self.histogram, self.limit, self.min_val, self.max_val, self.scheme)
        return _range(torch.exp2(exponent), self.min_val, self.max_val, self.scheme)


class PoTModeObserver(Observer):
    """The step that is best for the most batches; the coarser one if two tie."""

    supports_per_channel = False
    summed = ("votes",)
    votes: Tensor

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.register_buffer("votes", torch.zeros(_EXPONENTS))

    def update(self, rows: Tensor) -> None:
        super().update(rows)
        low, high = self.measure(rows)
        limit = torch.maximum(-low, high)
        exponent = _best_exponent(count_bins(rows, limit, BINS), limit, low, high, self.scheme)
        # A batch of zeros casts no vote.
        self.votes.index_add_(0, (exponent - _LOWEST).clamp(0, _EXPONENTS - 1).long(), (limit > 0).float())

    def bounds(self) -> tuple[Tensor, Tensor]:
        exponent = _LOWEST + _EXPONENTS - 1 - self.votes.flip(0).argmax(0, keepdim=True)
        step = torch.exp2(exponent.float()) * self.votes.any()
        return _range(step, self.min_val, self.max_val, self.scheme)
