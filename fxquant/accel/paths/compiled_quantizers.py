"""Rounding and its gradients as one compiled kernel each, for the quantizers that are no fused step.

A kernel sees rows that have a scale each. So it is built once for all ranks, sizes and layouts.
"""

from typing import Any

from torch import Tensor

from fxquant.accel.blocks import blocks_of
from fxquant.accel.compiler import BackwardKernel, Kernel, worth_compiling
from fxquant.accel.layouts import dense_view, is_dense, shaped_like
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import gradients, round_gradients, round_values, rounded
from fxquant.scheme import Grid
from fxquant.utils.lowering import lowers

_ROUNDED, _GRADIENTS = Kernel(rounded), BackwardKernel(gradients)


@fast_path("compiled_quantizers")
def applies(kernel: Kernel[Any], x: Tensor, grid: Grid) -> bool:
    has_rows = grid.scale.numel() == 1 or grid.axis == 0
    return has_rows and x.numel() > grid.scale.numel() and worth_compiling(kernel, x)


@lowers(round_values, when=lambda x, grid: applies(_ROUNDED, x, grid))
def _round(x: Tensor, grid: Grid) -> Tensor:
    x, columns, arguments = _as_rows(x, grid)
    return shaped_like(_ROUNDED.compiled(dense_view(x, x, columns), *arguments), x).detach()


@lowers(round_gradients, when=lambda x, grid, grad: applies(_GRADIENTS, x, grid))
def _gradients(x: Tensor, grid: Grid, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, columns, arguments = _as_rows(x, grid)
    of_x, of_scale = _GRADIENTS.compiled(dense_view(x, x, columns), *arguments, dense_view(grad, x, columns))
    return shaped_like(of_x, x).detach(), of_scale if grid.scale.numel() > 1 else of_scale.sum()


def _as_rows(x: Tensor, grid: Grid) -> tuple[Tensor, int, tuple[object, ...]]:
    """Return a dense ``x``, the columns of its ``dense_view``, and the grid as a kernel's arguments for that view."""
    if (rows := grid.scale.numel()) > 1:
        x = x if is_dense(x) else x.contiguous()
    else:
        x, flat = x if is_dense(x) else x.clone(), blocks_of((x.numel(),), (1,), None, None)
        assert flat is not None
        rows = flat.shape[0]
    vectors = (each.reshape(-1, 1).expand(rows, 1).detach() for each in (grid.scale, grid.zero_point))
    return x, x.numel() // rows, (*vectors, grid.quant_min, grid.quant_max)
