"""A clip that trains (Choi et al., "PACT: Parameterized Clipping Activation", 2018).

y = round(clamp(x, lower, alpha)),      dy/dalpha = 1 where x > alpha, else 0
"""

import torch
from torch import Tensor, nn

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize, with_gradient_of
from fxquant.observer.base import Observer, check_option
from fxquant.scheme import Grid, along


class PACTFakeQuantize(FakeQuantize):
    """Calibration sets the clip, to at most the option ``alpha``. An asymmetric grid also trains ``n_alpha``, below."""

    def __init__(self, observer: Observer, *, alpha: float = torch.inf) -> None:
        super().__init__(observer)
        self.largest = check_option("alpha", alpha, 1e-9, torch.inf)
        self.alpha = nn.Parameter(torch.ones_like(self.scale))
        self.n_alpha = None if observer.scheme.symmetry else nn.Parameter(torch.zeros_like(self.scale))

    def adopt(self, scale: Tensor, zero_point: Tensor) -> None:
        self.alpha.copy_(((self.quant_max - zero_point) * scale).clamp(max=self.largest))
        if self.n_alpha is not None:
            self.n_alpha.copy_((-zero_point * scale).clamp(min=-self.largest))
        super().adopt(scale, zero_point)

    def grid(self) -> Grid:
        high = self.alpha.detach().abs().clamp(max=self.ceiling or torch.inf)
        low = torch.zeros_like(high) if self.n_alpha is None else self.n_alpha.detach().clamp(max=0)
        return self.scheme.grid(*self.scheme.fit(low, high), self.axis)

    def quantize(self, x: Tensor) -> Tensor:
        grid = self.grid()
        scale, low, high = grid.broadcast(x.dim())
        upper = along(self.alpha.abs(), self.axis, x.dim())
        lower = -upper * self.scheme.signed if self.n_alpha is None else along(self.n_alpha, self.axis, x.dim())
        bounds = with_gradient_of(low * scale, lower), with_gradient_of(high * scale, upper)
        # A ReLU's zeros lie on the lower bound, and must not pull it.
        clipped = torch.where(x > bounds[1], bounds[1], torch.where(x < bounds[0], bounds[0], x))
        return fake_quantize(clipped, grid, clips=False).to(x.dtype)
