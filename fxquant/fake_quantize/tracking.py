"""A weight grid that always spans the present weights."""

from torch import Tensor

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.scheme import Grid


def channel_extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value of each channel along ``axis``, or of the whole tensor."""
    others = [dim for dim in range(x.dim()) if dim != axis]
    return x.amin(others).float(), x.amax(others).float()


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

    def quantize(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self._fit(x), clips=False)

    def _fit(self, x: Tensor) -> Grid:
        scale, zero_point = (each.reshape(-1) for each in self.scheme.fit(*self.extremes(x.detach())))
        self.scale.copy_(scale)
        self.zero_point.copy_(zero_point)
        return self.scheme.grid(scale, zero_point, self.axis)
