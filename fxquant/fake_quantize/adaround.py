"""Rounding up or down as learned (Nagel et al., "Up or Down? Adaptive Rounding for Post-Training Quantization", 2020).

    code = floor(w / s) + round(h)      h = clamp(1.2 sigmoid(alpha) - 0.1, 0, 1)      penalty = sum(1 - |2 h - 1|^beta)

The paper computes with h itself and rounds it at the end, which takes thousands of steps to be harmless. Here only the
gradient goes through h, so that every step improves on the real rounding that it started from.
"""

import torch
from torch import Tensor

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import with_gradient_of


class AdaRoundFakeQuantize(FakeQuantize):
    """A fixed grid for weights that ``ptq_reconstruction`` is to round.

    Reconstruction writes the learned choices into the weights themselves, so the state dict keeps its keys.
    """


class SoftRounding:
    """Learns whether each element of a weight, given as w / s, rounds up or down. h starts as the fractional part."""

    def __init__(self, steps: Tensor, low: Tensor, high: Tensor) -> None:
        steps = steps.clamp(low, high)
        self.floor = steps.floor()
        self.room = (high - self.floor).clamp(max=1)
        self.alpha = torch.logit((steps - self.floor + 0.1) / 1.2).requires_grad_()

    def soft(self) -> Tensor:
        return (torch.sigmoid(self.alpha) * 1.2 - 0.1).clamp(0, 1)

    def codes(self) -> Tensor:
        return torch.addcmul(self.floor, with_gradient_of((self.alpha >= 0).float(), self.soft()), self.room)

    def penalty(self, beta: float) -> Tensor:
        return (1 - (2 * self.soft() - 1).abs().pow(beta)).sum()
