"""Ranges that minimize the mean of |quantized - float|^p."""

from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import check_option
from fxquant.observer.histogram import BINS, HistogramObserver, bin_centres, count_bins
from fxquant.observer.minmax import AveragingObserver, EMAMinMaxObserver
from fxquant.scheme import QuantizeScheme

_CANDIDATES = 96
_WORKING_SET = 1 << 19  # Elements per step of the search, so that it stays in cache.


def search_range(
    values: Tensor, counts: Tensor | None, low: Tensor, high: Tensor, scheme: QuantizeScheme, p: float
) -> tuple[Tensor, Tensor]:
    """Return the best clip of ``low..high`` [channels] for ``values`` [channels, n], weighted by ``counts`` [n]."""
    if not scheme.format.is_integer:  # The relative error is then the same at any range, so clipping cannot help.
        return low, high
    # Fine steps near the full range, where 8-bit optima lie, down to 2 % of it for few bits or far outliers.
    shares = torch.exp(-4 * torch.linspace(0, 1, _CANDIDATES, device=values.device) ** 1.5)
    largest = torch.maximum(-low, high).clamp(min=1e-30)
    clips = shares[:, None] * largest
    lows, highs = torch.maximum(low, -clips), torch.minimum(high, clips)
    scales, zero_points = (each[..., None] for each in scheme.fit(lows, highs))
    errors = []
    step = max(1, _WORKING_SET // values.numel())
    for scale, zero_point in zip(scales.split(step), zero_points.split(step), strict=True):
        steps = values / scale
        codes = steps.round().clamp_(scheme.quant_min - zero_point, scheme.quant_max - zero_point)
        error = codes.sub_(steps).abs_().pow_(p)
        total = error.sum(-1) if counts is None else (error * counts).sum(-1)
        errors.append(total * (scale[..., 0] / largest) ** p)
    best = torch.cat(errors).argmin(0, keepdim=True)
    return lows.gather(0, best)[0], highs.gather(0, best)[0]


def _search_histogram(
    counts: Tensor, limit: Tensor, low: Tensor, high: Tensor, scheme: QuantizeScheme, p: float
) -> tuple[Tensor, Tensor]:
    if scheme.bit > 10:  # The steps are finer than the bins, and so fine that clipping does not pay.
        return low, high
    return search_range(bin_centres(limit, BINS).clamp(low, high)[None], counts, low, high, scheme, p)


class MSEObserver(AveragingObserver):
    """The mean of each batch's best range."""

    def __init__(self, *args: Any, p: float = 2.0) -> None:
        super().__init__(*args)
        self.p = check_option("p", p, 0.5, 8)

    def measure(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super().measure(rows)
        if len(rows) > 1 or rows.numel() <= BINS:
            return search_range(rows, None, low, high, self.scheme, self.p)
        limit = torch.maximum(-low, high)
        return _search_histogram(count_bins(rows, limit, BINS), limit, low, high, self.scheme, self.p)


class EMAMSEObserver(EMAMinMaxObserver, MSEObserver):
    """A moving average of each batch's best range."""

    def __init__(self, *args: Any, p: float = 2.0, ema_ratio: float = 0.9) -> None:
        super().__init__(*args, ema_ratio=ema_ratio)
        self.p = check_option("p", p, 0.5, 8)


class HistogramMSEObserver(HistogramObserver):
    """The best range for all batches together."""

    def __init__(self, *args: Any, p: float = 2.0) -> None:
        super().__init__(*args)
        self.p = check_option("p", p, 0.5, 8)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return _search_histogram(self.histogram, self.limit, self.min_val, self.max_val, self.scheme, self.p)
