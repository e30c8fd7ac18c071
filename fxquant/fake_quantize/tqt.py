"""A threshold that trains, on power-of-two scales (Jain et al., "Trained Quantization Thresholds", 2020).

s = 2^ceil(log2 t) / (quant_max + 1),      dy/dlog2(t) = s ln(2) dy/ds
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import with_gradient_of
from fxquant.observer.base import Observer
from fxquant.scheme import SMALLEST_SCALE, Grid


class TqtFakeQuantize(FakeQuantize):
    """``log2_t`` starts in the middle of the interval that gives the observer's scale."""

    scheme_needs: ClassVar[dict[str, Any]] = {"pot_scale": True}

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.log2_t = nn.Parameter(torch.zeros_like(self.scale))

    def adopt(self, scale: Tensor, zero_point: Tensor) -> None:
        self.log2_t.copy_((scale * (self.quant_max + 1)).log2().round() - 0.5)
        super().adopt(scale, zero_point)

    def grid(self) -> Grid:
        scale = torch.exp2(self.log2_t.detach().ceil()) / (self.quant_max + 1)
        return self.scheme.grid(scale.clamp_(min=SMALLEST_SCALE), self.zero_point.round(), self.axis)

    def learning(self, x: Tensor) -> tuple[Tensor, float]:
        scale = self.grid().scale
        return with_gradient_of(scale, self.log2_t * scale), math.log(2)
