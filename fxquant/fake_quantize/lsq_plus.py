"""A step and an offset that both train (Bhalgat et al., "LSQ+", 2020).

    y = s * clamp(round((x - beta) / s), 0, quant_max) + beta,      dy/dbeta = 1 where it clamps, else 0

Runtimes need zero on the grid, so the forward pass takes the offset to the nearest multiple of the step.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fxquant.fake_quantize.learnable import LearnableFakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize, with_gradient_of
from fxquant.observer.base import Observer
from fxquant.scheme import Grid, along


class LSQPlusFakeQuantize(LearnableFakeQuantize):
    scheme_needs: ClassVar[dict[str, Any]] = {"symmetry": False}

    def __init__(self, observer: Observer, *, use_grad_scaling: bool = True) -> None:
        super().__init__(observer, use_grad_scaling=use_grad_scaling)
        self.beta = nn.Parameter(torch.zeros_like(self.zero_point))

    def adopt(self, scale: Tensor, zero_point: Tensor) -> None:
        self.beta.copy_(-zero_point * scale)
        super().adopt(scale, zero_point)

    def grid(self) -> Grid:
        scale = super().grid().scale
        zero_point = (-self.beta.detach() / scale).round().clamp(0, self.quant_max) + 0.0  # Not -0.
        return self.scheme.grid(scale, zero_point, self.axis)

    def quantize(self, x: Tensor) -> Tensor:
        grid, (learned, gradient_scale) = self.grid(), self.learning(x)
        rounded = fake_quantize(x.detach(), grid)
        if not torch.is_grad_enabled():
            return rounded
        scale = along(grid.trained_by(learned, gradient_scale).scale, self.axis, x.dim())
        offset = along(with_gradient_of(-grid.zero_point * grid.scale, self.beta * gradient_scale), self.axis, x.dim())
        steps = (x - offset) / scale
        codes = steps.detach().round()
        codes = torch.where(
            (codes < 0) | (codes > self.quant_max), codes.clamp(0, self.quant_max), with_gradient_of(codes, steps)
        )
        return with_gradient_of(rounded, (codes * scale + offset).to(x.dtype))
