"""A moving average of each batch's quantile."""

from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import check_option
from fxquant.observer.histogram import clip_at_quantile, count_bins
from fxquant.observer.minmax import EMAMinMaxObserver


class EMAQuantileObserver(EMAMinMaxObserver):
    """Clips each batch where ``threshold`` of its magnitudes lie below, to the precision of ``bins`` bins."""

    supports_per_channel = False

    def __init__(self, *args: Any, threshold: float = 0.99999, bins: int = 2048, ema_ratio: float = 0.9) -> None:
        super().__init__(*args, ema_ratio=ema_ratio)
        self.threshold = check_option("threshold", threshold, 0, 1)
        self.bins = int(check_option("bins", bins, 2, 1 << 20))

    def measure(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super().measure(rows)
        limit = torch.maximum(-low, high)
        clip = clip_at_quantile(count_bins(rows, limit, 2 * self.bins), limit, self.threshold)
        return torch.maximum(low, -clip), torch.minimum(high, clip)
