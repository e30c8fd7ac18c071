"""Rounding, its gradients and the update of a range observer, each as one compiled kernel.

A kernel sees a vector, or one row per channel. So it is built once for all ranks, sizes and layouts.
"""

from typing import Any

from torch import Tensor

from fxquant.accel.compiler import LONG_SUM, BackwardKernel, Kernel, worth_compiling
from fxquant.accel.layouts import dense_view, is_dense, shaped_like
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import gradients, round_gradients, round_values, rounded
from fxquant.observer.range_only import follow_values
from fxquant.scheme import Grid
from fxquant.utils.lowering import lowers, reference_of

_ROUNDED, _GRADIENTS, _FOLLOW = Kernel(rounded), BackwardKernel(gradients), Kernel(reference_of(follow_values))


@fast_path("compiled_quantizers")
def applies(kernel: Kernel[Any], x: Tensor, channels: int = 1, axis: int | None = None) -> bool:
    has_rows = axis == 0 and x.numel() > channels
    is_vector = channels == 1 and (x.is_cuda or x.numel() > LONG_SUM)
    return (is_vector or (channels > 1 and has_rows)) and worth_compiling(kernel, x)


@lowers(round_values, when=lambda x, grid: applies(_ROUNDED, x, grid.scale.numel(), grid.axis))
def _round(x: Tensor, grid: Grid) -> Tensor:
    x, columns, arguments = _as_rows(x, grid)
    return shaped_like(_ROUNDED.compiled(dense_view(x, x, columns), *arguments), x).detach()


@lowers(round_gradients, when=lambda x, grid, grad: applies(_GRADIENTS, x, grid.scale.numel(), grid.axis))
def _gradients(x: Tensor, grid: Grid, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, columns, arguments = _as_rows(x, grid)
    of_x, of_scale = _GRADIENTS.compiled(dense_view(x, x, columns), *arguments, dense_view(grad, x, columns))
    return shaped_like(of_x, x).detach(), of_scale


lowers(follow_values, when=lambda values, *state: applies(_FOLLOW, values))(_FOLLOW.compiled)


def _as_rows(x: Tensor, grid: Grid) -> tuple[Tensor, int, tuple[object, ...]]:
    """Return a dense ``x``, the columns of its ``dense_view``, and the grid as a kernel's arguments for that view."""
    ends = grid.quant_min, grid.quant_max
    if grid.scale.numel() == 1:
        return x if is_dense(x) else x.clone(), 0, (grid.scale, grid.zero_point, *ends)
    arguments = grid.scale[:, None].detach(), grid.zero_point[:, None].detach(), *ends
    return x if is_dense(x) else x.contiguous(), x.numel() // grid.scale.numel(), arguments
