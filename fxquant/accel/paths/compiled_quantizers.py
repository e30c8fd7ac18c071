"""Rounding, its gradients and the update of a range observer, each as one compiled kernel.

A kernel sees a vector, or one row per channel. So it is built once for all ranks, sizes and layouts.
"""

import functools

from torch import Tensor

from fxquant.accel.compiler import BackwardKernel, Kernel, worth_compiling
from fxquant.accel.layouts import dense_view, is_dense, shaped_like
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import CodeRange, gradients, round_gradients, round_values, rounded
from fxquant.observer.range_only import follow_values
from fxquant.utils.lowering import lowers, reference_of

_ROUNDED, _GRADIENTS, _FOLLOW = Kernel(rounded), BackwardKernel(gradients), Kernel(reference_of(follow_values))


@fast_path("compiled_quantizers")
def applies(kernel: Kernel[object], x: Tensor, channels: int = 1, axis: int | None = None) -> bool:
    has_rows = axis == 0 and x.numel() > channels
    return (channels == 1 or has_rows) and worth_compiling(kernel, x, channels == 1)


def _can_round(kernel: Kernel[object], x: Tensor, scale: Tensor, _: Tensor, codes: CodeRange, *grad: Tensor) -> bool:
    return applies(kernel, x, scale.numel(), codes[2])


@lowers(round_values, when=functools.partial(_can_round, _ROUNDED))
def _round(x: Tensor, scale: Tensor, zero_point: Tensor, codes: CodeRange) -> Tensor:
    x, columns, scale, zero_point = _as_rows(x, scale, zero_point)
    return shaped_like(_ROUNDED.compiled(dense_view(x, x, columns), scale, zero_point, *codes[:2]), x).detach()


@lowers(round_gradients, when=functools.partial(_can_round, _GRADIENTS))
def _gradients(x: Tensor, scale: Tensor, zero_point: Tensor, codes: CodeRange, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, columns, scale, zero_point = _as_rows(x, scale, zero_point)
    rows, grad = dense_view(x, x, columns), dense_view(grad, x, columns)
    of_x, of_scale = _GRADIENTS.compiled(rows, scale, zero_point, *codes[:2], grad)
    return shaped_like(of_x, x).detach(), of_scale


@lowers(follow_values, when=lambda values, *state: applies(_FOLLOW, values))
def _follow(values: Tensor, *state: Tensor) -> None:
    _FOLLOW.compiled(values, *state)


def _as_rows(x: Tensor, scale: Tensor, zero_point: Tensor) -> tuple[Tensor, int, Tensor, Tensor]:
    """Return a dense ``x``, the columns of its ``dense_view``, and the scale and zero point shaped for that view."""
    if scale.numel() == 1:
        return x if is_dense(x) else x.clone(), 0, scale, zero_point
    columns = x.numel() // scale.numel()
    return x if is_dense(x) else x.contiguous(), columns, scale[:, None].detach(), zero_point[:, None].detach()
