"""HiSilicon NNIE's format: a sign, and the magnitudes 2^(k/16) for k = 0..127. The negative k = 0 stands for zero."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fxquant.formats.base import GridLike, NumberFormat

_ONNX_FLOAT = 1


class Logarithmic(NumberFormat):
    takes_any_scale = False
    largest = 246  # Just above 2^(127/16).

    def usable_scale(self, scale: Tensor) -> Tensor:
        return torch.exp2(((16 * (scale * self.largest).log2()).round() - 127) / 16)

    def nearest(self, steps: Tensor, grid: GridLike) -> Tensor:
        exponent, lowest = 16 * steps.abs().log2(), (steps < 0).to(steps.dtype)
        magnitude = torch.exp2(exponent.round().clamp(max=127).maximum(lowest) / 16)
        return torch.where(exponent > lowest - 16, magnitude * steps.sign(), 0)

    def onnx_type(self, grid: GridLike) -> None:
        return None

    def nearest_in_onnx[Value](self, op: Callable[..., Value], steps: Value) -> Value:
        exponent = op("Mul", op("Log", op("Max", op("Abs", steps), 0.25)), 16 / math.log(2))
        lowest = op("Cast", op("Less", steps, 0), to=_ONNX_FLOAT)
        magnitude = op("Pow", 2, op("Div", op("Max", op("Min", op("Round", exponent), 127), lowest), 16))
        return op("Where", op("Greater", exponent, op("Sub", lowest, 16)), op("Mul", magnitude, op("Sign", steps)), 0)
