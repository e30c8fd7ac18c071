"""Ranges from the extreme values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.observer.base import Observer, Statistics, check_option
from fxquant.scheme import QuantizeScheme


class MinMaxObserver(Observer):
    """The smallest and largest value seen."""


class AveragingObserver(Observer):
    """The mean of each forward pass's range. Tensors that share the observer count as one batch."""

    pass_range: Tensor

    def __init__(self, scheme: QuantizeScheme | None = None, axis: int | None = None, channels: int = 1) -> None:
        super().__init__(scheme, axis, channels)
        # The range of the pass in progress (low, high), and the average before that pass (low, high).
        self.register_buffer("pass_range", torch.zeros(4, channels), persistent=False)

    def share(self, earlier_passes: Tensor) -> Tensor:
        """Return the weight of the newest pass in the average."""
        return 1 / (earlier_passes + 1)

    def update(self, rows: Tensor) -> None:
        low, high = self.measure(rows)
        starting = torch.stack([low, high, self.min_val, self.max_val])
        continuing = torch.stack(
            [torch.minimum(low, self.pass_range[0]), torch.maximum(high, self.pass_range[1]), *self.pass_range[2:]]
        )
        self.pass_range.copy_(torch.where(self.count % self.calls == 0, starting, continuing))
        average = torch.lerp(self.pass_range[2:], self.pass_range[:2], self.share(self.count // self.calls))
        self.min_val.copy_(average[0])
        self.max_val.copy_(average[1])

    def merge(self, parts: Sequence[Statistics]) -> None:
        super().merge(parts)
        for name in ("min_val", "max_val"):
            total = torch.stack([part[name] * part["count"] for part in parts]).sum(0)
            self.get_buffer(name).copy_(total.to(self.count.device) / self.count)


class EMAMinMaxObserver(AveragingObserver):
    """The first batch sets the range; then r <- ema_ratio * r + (1 - ema_ratio) * the batch's range."""

    def __init__(
        self,
        scheme: QuantizeScheme | None = None,
        axis: int | None = None,
        channels: int = 1,
        *,
        ema_ratio: float = 0.9,
    ) -> None:
        super().__init__(scheme, axis, channels)
        self.ema_ratio = check_option("ema_ratio", ema_ratio, 0, 1)

    def share(self, earlier_passes: Tensor) -> Tensor:
        return torch.where(earlier_passes == 0, 1.0, 1.0 - self.ema_ratio)
