"""FP8 with 4 bits of exponent and 3 of mantissa (E4M3)."""

import torch
from torch import Tensor

from fxquant.formats.base import GridLike, NumberFormat


class Float8(NumberFormat):
    largest = 448

    def nearest(self, steps: Tensor, grid: GridLike) -> Tensor:
        return steps.to(torch.float8_e4m3fn).to(steps.dtype)

    def onnx_type(self, grid: GridLike) -> str:
        return "FLOAT8E4M3FN"

    def lowest_opset(self, grid: GridLike) -> int:
        return 21
