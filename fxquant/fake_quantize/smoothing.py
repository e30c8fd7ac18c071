"""The factors per channel that SmoothQuant and equalization leave on a quantizer."""

from torch import Tensor

from fxquant.observer.base import KeepsPrecision

SMOOTHING_BUFFERS = ("smoothing_scale", "offset", "inverse_smoothing_scale", "input_factor")


class Smoothing(KeepsPrecision):
    """The part of a fake quantizer that rescales its input, so that all channels fill the one grid.

        y = round(x * smoothing_scale + offset) * inverse_smoothing_scale

    Each term may be None. Without an inverse, the weights of the layers after the quantizer undo the smoothing scale.
    The offset moves a one-sided tensor onto both halves of a symmetric grid, and those layers' biases undo it.
    """

    smoothing_scale: Tensor | None
    inverse_smoothing_scale: Tensor | None
    offset: Tensor | None
    input_factor: Tensor | None  # [channels]: equalization has multiplied the input by it, and the readers undo it.

    def __init__(self) -> None:
        super().__init__()
        self.rescaling: str | None = None  # Where the plan allows the scale to be undone: "weights" or "output".
        for name in SMOOTHING_BUFFERS:
            self.register_buffer(name, None)

    def smoothed(self, x: Tensor) -> Tensor:
        """Return the tensor that is observed and rounded for the input ``x``."""
        if self.smoothing_scale is None:
            return x
        scaled = x * self.smoothing_scale
        return (scaled if self.offset is None else scaled.add_(self.offset)).to(x.dtype)

    def add_smoothing_scale(self, scale: Tensor, undone_here: bool = False) -> None:
        """Multiply the smoothing scale by ``scale``, which must broadcast against the input."""
        self.smoothing_scale = scale if self.smoothing_scale is None else self.smoothing_scale * scale
        if undone_here:
            inverse = self.inverse_smoothing_scale
            self.inverse_smoothing_scale = 1 / scale if inverse is None else inverse / scale
