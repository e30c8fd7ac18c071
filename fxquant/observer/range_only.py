"""Ranges of tensors that are not quantized, but that a calibration table has to list."""

from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import Observer, all_values
from fxquant.utils.lowering import lowerable
from fxquant.utils.replicas import original_of

_DECAY = 0.1


def follow(low: Tensor, high: Tensor, min_val: Tensor, max_val: Tensor, count: Tensor) -> None:
    """Widen a range to ``low..high`` at once, or narrow it by a share of the way there."""
    low, high = low.float(), high.float()
    # A step that overflowed in half precision is skipped by the optimizer, and must leave no trace here.
    finite = low.isfinite() & high.isfinite()
    min_val.copy_(torch.where(finite, torch.minimum(low, min_val.lerp(low, _DECAY)), min_val))
    max_val.copy_(torch.where(finite, torch.maximum(high, max_val.lerp(high, _DECAY)), max_val))
    count.add_(finite)


def extremes_of(values: Tensor) -> Tensor:
    return torch.stack(torch.aminmax(values))


class RangeObserver(Observer):
    """Passes its input on and keeps its range current.

    Calibration gives the running extremes. In training the range grows at once and shrinks slowly, so that at
    export it fits the final weights. Plain evaluation changes nothing. With a ``smoothing_scale``, the range is
    that of the input times that scale.

    A tensor that is ``masked`` gets no range at all, so that the runtime leaves it in float.
    """

    smoothing_scale: Tensor | None
    observer_enabled: Tensor  # Carries ``observing`` through a state dict.

    def __init__(self, masked: bool = False) -> None:
        super().__init__()
        self.masked, self.observing = masked, True
        self.register_buffer("smoothing_scale", None)
        self.register_buffer("observer_enabled", torch.ones(1, dtype=torch.uint8))

    @lowerable
    def forward(self, x: Any) -> Any:
        if self.masked or not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
            return x
        # In eval mode only a backward pass tells training with fixed BN from evaluation.
        if not (self.training or self.observing or (x.requires_grad and not torch.compiler.is_compiling())):
            return x
        values = all_values(x.detach() if self.smoothing_scale is None else x.detach() * self.smoothing_scale)
        if self.training and not self.is_replica:
            with torch.no_grad():
                follow(*torch.aminmax(values), self.min_val, self.max_val, self.count)
        elif self.training or self.observing:
            self.take(extremes_of(values), calibrating=not self.training)
        else:
            extremes = extremes_of(values)
            x.register_hook(lambda _: self.take(extremes, calibrating=False))
        return x

    def take(self, extremes: Tensor, calibrating: bool) -> None:
        """Update the range with the least and the greatest value of one batch."""
        if self.is_replica:
            with original_of(self) as original:
                original.take(extremes.to(original.count.device), calibrating)
        elif calibrating:
            super().forward(extremes)
        else:
            follow(extremes[0], extremes[1], self.min_val, self.max_val, self.count)

    def reset(self) -> None:
        """Forget the range, but keep the smoothing scale."""
        for buffer in (self.min_val, self.max_val, self.count):
            buffer.zero_()

    def _save_to_state_dict(self, *args: Any) -> None:
        self.observer_enabled.fill_(self.observing)
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.match_optional(state_dict, prefix, "smoothing_scale")
        if (count := state_dict.get(prefix + "count")) is not None:
            # In a state that lacks the switch, a range that has seen data is taken as final.
            self.observing = bool(state_dict.setdefault(prefix + "observer_enabled", (count == 0).to(torch.uint8)))
        super()._load_from_state_dict(state_dict, prefix, *args)
