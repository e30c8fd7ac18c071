"""Signed and unsigned integers of 2 to 16 bits."""

from torch import Tensor

from fxquant.formats.base import GridLike, NumberFormat


class Integer(NumberFormat):
    is_integer = True
    bit = None

    def code_range(self, bit: int, signed: bool, symmetric_range: bool) -> tuple[int, int]:
        return (int(symmetric_range) - 2 ** (bit - 1), 2 ** (bit - 1) - 1) if signed else (0, 2**bit - 1)

    def nearest(self, steps: Tensor, grid: GridLike) -> Tensor:
        return (steps + 0.5).floor() if grid.ties_up else steps.round()

    def onnx_type(self, grid: GridLike) -> str:
        """Return the narrowest type that holds the codes. Runtimes take 4-bit types only for weights in blocks."""
        for bit in (4, 8, 16) if grid.block_size else (8, 16):
            for name, signed in ((f"UINT{bit}", False), (f"INT{bit}", True)):
                low, high = self.code_range(bit, signed, symmetric_range=False)
                if low <= grid.quant_min and grid.quant_max <= high:
                    return name
        return "INT32"

    def lowest_opset(self, grid: GridLike) -> int:
        return 21 if grid.quant_max - grid.quant_min > 255 else super().lowest_opset(grid)
