"""A tensor of any rank and layout as the [blocks, rows, channels] that the fused kernels take."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.accel.compiler import LONG_SUM

_Sizes = tuple[int, ...]
_ROWS, _ELEMENTS_IN_CACHE, _MOST_BLOCKS = 64, 8192, 1024  # For sums by channel.


class Blocks(NamedTuple):
    """How to view one tensor, and the dense ones that have its shape and its order of axes."""

    shape: _Sizes
    strides: _Sizes
    dense_strides: _Sizes
    original_shape: _Sizes
    original_strides: _Sizes
    original_dense_strides: _Sizes

    def of(self, x: Tensor) -> Tensor:
        """Return the blocks of the tensor itself. Detaching hides its shape, on which the compiler would specialize."""
        if x.stride() != self.original_strides:  # A hook for saved tensors may return another layout.
            return self.of_other(x)
        return x.as_strided(self.shape, self.strides).detach()

    def of_other(self, other: Tensor) -> Tensor:
        """Return the blocks of another tensor of the same shape."""
        return _with_strides(other, self.original_dense_strides).as_strided(self.shape, self.dense_strides).detach()

    def restored(self, result: Tensor) -> Tensor:
        """Return a kernel's result in the original shape."""
        dense = _with_strides(result, self.dense_strides)
        return dense.as_strided(self.original_shape, self.original_dense_strides).detach()


def _with_strides(x: Tensor, strides: _Sizes) -> Tensor:
    """Return ``x``, or a copy if its elements lie otherwise in memory."""
    own = x.stride()
    if own == strides or all(size == 1 or a == b for size, a, b in zip(x.shape, own, strides, strict=True)):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


@functools.lru_cache(4096)
def blocks_of(shape: _Sizes, strides: _Sizes, axis: int | None, sums: str | None, on_cpu: bool = True) -> Blocks | None:
    """Return None unless the tensor is dense, or is evenly spaced dense rows. ``axis`` holds the channels, if any.

    ``sums`` is "channels" if sums are taken by channel, and "samples" if they are taken by channel and sample.
    """
    blank = torch.empty_strided(shape, strides, device="meta")
    dense = (blank / blank.new_ones(1)).stride()  # As the reference gives them, for axes of size 1 too.
    runs = _runs(shape, strides, dense)
    if not 1 <= len(runs) <= 2 or runs[0][1] != 1 or (sums == "samples" and dense[0] * shape[0] != math.prod(shape)):
        return None
    count, width = math.prod(shape), runs[0][0]
    if axis is None and len(runs) == 1:
        columns = _divisor(count, LONG_SUM, 0)
        return Blocks(
            (count // columns, 1, columns), (columns, columns, 1), (columns, columns, 1), shape, strides, dense
        )
    channels = width if axis is None else shape[axis]
    if axis is not None and (inner := dense[axis]) > 1 and channels > 1:  # A block is a sample, as in NCHW.
        blocks = count // (channels * inner)
        if len(runs) == 2 or (sums == "samples" and blocks != shape[0]):
            return None
        by_sample = channels * inner, 1, inner
        return Blocks((blocks, inner, channels), by_sample, by_sample, shape, strides, dense)
    total, spacing = count // channels, runs[1][1] if len(runs) == 2 else channels
    if len(runs) == 2 and not spacing > width == channels:
        return None
    if sums == "samples":
        rows = total // shape[0]
    elif sums is None:
        rows = _divisor(total, LONG_SUM // 2 // channels, 1)
    elif on_cpu:  # A block is read by columns, and so must fit the first cache.
        rows = _divisor(total, min(_ROWS, max(_ROWS // 4, _ELEMENTS_IN_CACHE // channels)), 1)
    else:
        rows = _divisor(total, max(_ROWS, total // _MOST_BLOCKS), 1)
    steps = [(rows * each, each, 1) for each in (spacing, channels)]
    return Blocks((total // rows, rows, channels), steps[0], steps[1], shape, strides, dense)


def _runs(shape: _Sizes, strides: _Sizes, dense: _Sizes) -> list[list[int]]:
    """Return the size and the stride of each run of axes that has no gap, from the innermost."""
    runs: list[list[int]] = []
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=dense.__getitem__):
        if runs and strides[dim] == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= shape[dim]
        else:
            runs.append([shape[dim], strides[dim]])
    return runs


def _divisor(count: int, wanted: int, slack: int) -> int:
    """Return a divisor of ``count`` near ``wanted``, and not above it without ``slack``.

    Sizes of 1 and sums beyond ``LONG_SUM`` need compilations of their own, and so are the last choice.
    """
    small = [size for size in range(2, math.isqrt(count) + 1) if count % size == 0]
    wanted = max(wanted, 2)

    def cost(size: int) -> tuple[bool, bool, float]:
        return size > (LONG_SUM if slack else wanted), count > size * LONG_SUM, max(size / wanted, wanted / size)

    return min(small + [count // size for size in small], key=cost, default=count)
