"""A tensor of any rank and layout as the [blocks, rows, channels] that the fused kernels take."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.accel.compiler import LONG_SUM

_Sizes = tuple[int, ...]
_ROWS, _MOST_BLOCKS = 64, 1024  # For sums by channel.


class Blocks(NamedTuple):
    """How to view one tensor, and the dense ones that have its shape and its order of axes."""

    shape: _Sizes
    strides: _Sizes
    original_shape: _Sizes
    dense_strides: _Sizes

    def of(self, x: Tensor) -> Tensor:
        """Return the blocks of the tensor itself. Detaching hides its shape, on which the compiler would specialize."""
        return x.as_strided(self.shape, self.strides).detach()

    def of_other(self, other: Tensor) -> Tensor:
        """Return the blocks of another tensor of the same shape, which is copied if it lies otherwise in memory."""
        strides = other.stride()
        if strides != self.dense_strides and not _agree(self.original_shape, strides, self.dense_strides):
            other = other.new_empty_strided(self.original_shape, self.dense_strides).copy_(other)
        _, rows, channels = self.shape
        return other.as_strided(self.shape, (rows * channels, channels, 1)).detach()

    def restored(self, result: Tensor) -> Tensor:
        """Return a kernel's dense result in the original shape."""
        return result.as_strided(self.original_shape, self.dense_strides).detach()


def _agree(shape: _Sizes, ours: _Sizes, theirs: _Sizes) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, ours, theirs, strict=True))


@functools.lru_cache(4096)
def blocks_of(shape: _Sizes, strides: _Sizes, axis: int | None, sums: str | None) -> Blocks | None:
    """Return None unless the tensor is evenly spaced dense rows, and has the channels of ``axis`` innermost.

    ``sums`` is "channels" if sums are taken by channel, and "samples" if they are taken by channel and sample.
    """
    dense = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    runs: list[list[int]] = []  # The size and the stride of each run of axes without a gap, from the innermost.
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=dense.__getitem__):
        if runs and strides[dim] == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= shape[dim]
        else:
            runs.append([shape[dim], strides[dim]])
    if not 1 <= len(runs) <= 2 or runs[0][1] != 1 or (axis is not None and dense[axis] != 1):
        return None
    count, width = math.prod(shape), runs[0][0]
    if len(runs) == 2 and ((axis is not None and shape[axis] != width) or runs[1][1] < width):
        return None
    if axis is None and len(runs) == 1:
        columns = _divisor(count, LONG_SUM, 0)
        return Blocks((count // columns, 1, columns), (columns, columns, 1), shape, dense)
    channels = width if axis is None else shape[axis]
    total, spacing = count // channels, runs[1][1] if len(runs) == 2 else channels
    if sums == "samples":
        if dense[0] * shape[0] != count:
            return None
        rows = total // shape[0]
    else:
        rows = _divisor(total, max(_ROWS, total // _MOST_BLOCKS), 1) if sums else _divisor(total, 2048 // channels, 1)
    return Blocks((total // rows, rows, channels), (rows * spacing, spacing, 1), shape, dense)


def _divisor(count: int, wanted: int, slack: int) -> int:
    """Return a divisor of ``count`` near ``wanted``, and not above it without ``slack``.

    Sizes of 1 and sums beyond ``LONG_SUM`` need compilations of their own, and so are the last choice.
    """
    small = [size for size in range(2, math.isqrt(count) + 1) if count % size == 0]
    wanted = max(wanted, 2)

    def cost(size: int) -> tuple[bool, bool, float]:
        return size > (LONG_SUM if slack else wanted), count > size * LONG_SUM, max(size / wanted, wanted / size)

    return min(small + [count // size for size in small], key=cost, default=count)
