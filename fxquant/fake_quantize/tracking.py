"""A weight grid that always spans the present weights."""

from torch import Tensor

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.scheme import Grid, QuantizeScheme
from fxquant.utils.lowering import lowerable


def channel_extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value of each channel along ``axis``, or of the whole tensor."""
    others = [dim for dim in range(x.dim()) if dim != axis]
    return x.amin(others).float(), x.amax(others).float()


def fit_and_store(low: Tensor, high: Tensor, scheme: QuantizeScheme, *buffers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and zero point that span ``low..high``, and write them into the two ``buffers``."""
    scale, zero_point = (each.reshape(-1) for each in scheme.fit(low, high))
    buffers[0].copy_(scale)
    buffers[1].copy_(zero_point)
    return scale, zero_point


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
        """Do nothing, since the grid does not come from the observer."""

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range that the grid must span, for each of its channels."""
        return channel_extremes(x, self.axis)

    @lowerable
    def quantize(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self._fit(x), clips=False)

    def _fit(self, x: Tensor) -> Grid:
        scale, zero_point = fit_and_store(*self.extremes(x.detach()), self.scheme, self.scale, self.zero_point)
        return self.scheme.grid(scale, zero_point, self.axis)
