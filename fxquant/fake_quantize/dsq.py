"""A tanh curve for the gradient of each step (Gong et al., "Differentiable Soft Quantization", 2019).

soft(q) = floor(q) + (1 + tanh(k (q - floor(q) - 1/2)) / (1 - alpha)) / 2,      k = ln((2 - alpha) / alpha)
"""

import torch
from torch import Tensor, nn

from fxquant.fake_quantize.learnable import LearnableFakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize, with_gradient_of
from fxquant.observer.base import Observer, check_option


class DSQFakeQuantize(LearnableFakeQuantize):
    """The forward pass rounds. The scale trains, and so does ``alpha``, within 0.01..0.5."""

    def __init__(self, observer: Observer, *, alpha: float = 0.4) -> None:
        super().__init__(observer)
        check_option("alpha", alpha, 0.01, 0.5)
        self.alpha = nn.Parameter(torch.tensor([float(alpha)]))

    def quantize(self, x: Tensor) -> Tensor:
        grid, (learned, gradient_scale) = self.grid(), self.learning(x)
        rounded = fake_quantize(x.detach(), grid)
        if not torch.is_grad_enabled():
            return rounded
        scale, low, high = grid.trained_by(learned, gradient_scale).broadcast(x.dim())
        alpha = with_gradient_of(self.alpha.clamp(0.01, 0.5), self.alpha * gradient_scale)[0]
        steps = (x / scale).clamp(low, high)
        below = steps.detach().floor().clamp(max=high - 1)
        soft = below + (1 + torch.tanh(torch.log(2 / alpha - 1) * (steps - below - 0.5)) / (1 - alpha)) / 2
        return with_gradient_of(rounded, (with_gradient_of(steps.round(), soft) * scale).to(x.dtype))
