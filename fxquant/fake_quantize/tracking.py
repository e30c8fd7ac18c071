"""A weight grid that always spans the present weights."""

from typing import Any

import torch
from torch import Tensor

from fxquant.accel.compiler import Kernel
from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.kernels import dense_view, fake_quantize, is_dense, remakeable, rounded
from fxquant.scheme import Grid, QuantizeScheme


def _extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    others = [dim for dim in range(x.dim()) if dim != axis]
    return x.amin(others).float(), x.amax(others).float()


def _spanning(extremes: tuple[Tensor, Tensor], scheme: QuantizeScheme, *buffers: Tensor) -> tuple[Tensor, ...]:
    """Return the scale and zero point that span ``extremes``, and write them into ``buffers``."""
    found = tuple(each.reshape(-1) for each in scheme.fit(*extremes))
    for buffer, value in zip(buffers, found, strict=True):
        buffer.copy_(value)
    return found


@Kernel
def _fit_and_round(rows: Tensor, scheme: QuantizeScheme, *buffers: Tensor) -> tuple[Tensor, ...]:
    scale, zero_point = _spanning(_extremes(rows, 0), scheme, *buffers)
    return *rounded(rows, scale[:, None], zero_point[:, None], scheme.quant_min, scheme.quant_max), scale, zero_point


class _Straight(torch.autograd.Function):
    """A result that passes its gradient to ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: tuple[Tensor]) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class TrackingFakeQuantize(FakeQuantize):
    """Fits the grid to the weight's minimum and maximum in every forward pass, whatever the observer switch says.

    TensorRT derives weight scales in the same way when it is given a calibration table, so it arrives at the very
    integers that were trained. Nothing is clipped, so the gradient is the identity.
    """

    needs_calibration = False

    def observe(self, x: Tensor) -> None:
        self.observations = 1
        self.activation_post_process.count.fill_(1)
        self._fit(x)

    def refresh(self) -> None:
        """The observer has no say."""

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range that the grid must span, for each of its channels."""
        return _extremes(x, self.axis)

    def quantize(self, x: Tensor) -> Tensor:
        scheme = self.scheme
        by_rows = self.axis == 0 and 1 < len(x) < x.numel() and is_dense(x) and x.dtype == torch.float32
        by_rows = by_rows and type(self).extremes is TrackingFakeQuantize.extremes
        if (
            not by_rows
            or not scheme.format.is_integer
            or scheme.ties_up
            or scheme.pot_scale
            or torch.compiler.is_compiling()
        ):
            return fake_quantize(x, self._fit(x), clips=False)
        with torch.no_grad():
            y, *grid = _fit_and_round(dense_view(x, x, x.numel() // len(x)), scheme, self.scale, self.zero_point)
        y = y.as_strided(x.shape, x.stride())
        y = _Straight.apply(x, (y,)) if torch.is_grad_enabled() else y
        return remakeable(y, x, scheme.grid(grid[0], grid[1], 0)) if x._base is None and x.is_leaf else y

    def _fit(self, x: Tensor) -> Grid:
        scale, zero_point = _spanning(self.extremes(x.detach()), self.scheme, self.scale, self.zero_point)
        return self.scheme.grid(scale, zero_point, self.axis)
