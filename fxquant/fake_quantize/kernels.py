"""Rounding to a grid, and its gradients.

With q = x / s and c = clamp(round(q), quant_min - z, quant_max - z):

    y = c * s
    dy/dx = 1 where nothing was clamped, else 0            (straight-through estimator)
    dy/ds = c - q where nothing was clamped, else c        (Esser et al., "Learned Step Size Quantization", 2020)

Every operation of the forward pass is exactly rounded, so the eager and the compiled form give the same bits.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fxquant.accel.compiler import BackwardKernel, Kernel
from fxquant.accel.recipes import with_recipe
from fxquant.accel.saving import keep, kept, stand_in
from fxquant.scheme import Grid, along


def _steps(x: Tensor, scale: Tensor) -> Tensor:
    return x / scale if x.dtype.itemsize >= 4 else x.float() / scale


def rounded(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> tuple[Tensor]:
    return (_steps(x, scale).round_().clamp_(low - zero_point, high - zero_point).mul_(scale).to(x.dtype),)


def gradients(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``scale``. An infinity counts as any other clamped value."""
    steps = _steps(x, scale)
    nearest = steps.round()
    codes = nearest.clamp(low - zero_point, high - zero_point)
    inside = nearest.eq_(codes)
    grad_scale = codes.sub_(steps.mul_(inside).nan_to_num_(0)).mul_(grad).sum_to_size(scale.shape)
    return inside.mul_(grad).to(x.dtype), grad_scale


_ROUNDED, _GRADIENTS = Kernel(rounded), BackwardKernel(gradients)


def is_dense(x: Tensor) -> bool:
    """Whether ``x`` has no gaps in memory, and its first axis outermost."""
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def dense_view(tensor: Tensor, like: Tensor, columns: int) -> Tensor:
    """``tensor`` in the memory order of the dense tensor ``like``: as rows of ``columns``, or else as a vector."""
    if tensor.stride() != like.stride():
        tensor = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
    count = tensor.numel()
    view = (
        tensor.as_strided((count // columns, columns), (columns, 1)) if columns else tensor.as_strided((count,), (1,))
    )
    return view.detach()  # This hides the original shape, on which torch.compile would specialize.


def _run(kernel: Kernel, x: Tensor, scale: Tensor, zero_point: Tensor, grid: tuple[Any, ...], *like_x: Tensor) -> Any:
    """Apply ``kernel``, whose first result has the shape of ``x``.

    The compiled form sees a vector, or one row per channel. So it is built once for all ranks, sizes and layouts.
    """
    low, high, axis = grid
    channels = scale.numel()
    flattens = channels == 1 or (axis == 0 and x.numel() > channels)
    if not flattens or not kernel.worth_compiling(x, channels == 1):
        if channels > 1 or not x.dim():
            scale, zero_point = along(scale, axis, x.dim()), along(zero_point, axis, x.dim())
        return kernel.eager(x, scale, zero_point, low, high, *like_x)
    if not is_dense(x):
        x = x.clone() if channels == 1 else x.contiguous()
    columns = 0
    if channels > 1:
        columns, scale, zero_point = x.numel() // channels, scale[:, None].detach(), zero_point[:, None].detach()
    flat = [dense_view(each, x, columns) for each in (x, *like_x)]
    first, *rest = kernel.compiled(flat[0], scale, zero_point, low, high, *flat[1:])
    return first.as_strided(x.shape, x.stride()).detach(), *rest


def _rounded(x: Tensor, scale: Tensor, zero_point: Tensor, grid: tuple[Any, ...]) -> Tensor:
    return _run(_ROUNDED, x, scale, zero_point, grid)[0]


def scale_gradient(raw: Tensor, sign: Tensor | None, gain: float) -> Tensor | None:
    """The gradient of a learned scale whose magnitude the grid uses."""
    return None if sign is None else (raw.reshape(-1) * sign).mul_(gain)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, learned: Tensor | None, scale: Tensor, zero_point: Tensor, options: tuple[Any, ...]
    ) -> Tensor:
        ctx.grid, ctx.gain, ctx.clips, remade = options
        if ctx.clips:
            keep(ctx, remade or x, None if learned is None else learned.sign(), scale, zero_point)
        y = _rounded(x, scale, zero_point, ctx.grid)
        # In torch 2.11, torch.compile gives zero gradients if the result is a tensor that was written in place.
        return y.clone() if torch.compiler.is_compiling() else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.clips:
            return grad, None, None, None, None
        x, sign, scale, zero_point = kept(ctx)
        grad, raw = _run(_GRADIENTS, x.detach(), scale, zero_point, ctx.grid, grad)
        return grad, scale_gradient(raw, sign, ctx.gain), None, None, None


def fake_quantize(
    x: Tensor, grid: Grid, learned: Tensor | None = None, gain: float = 1.0, clips: bool = True
) -> Tensor:
    """``x`` rounded to ``grid``, in its own dtype and layout.

    ``learned`` [channels], whose magnitude is the grid's scale, receives that scale's gradient times ``gain``.
    Pass ``clips=False`` if the grid covers ``x``: the backward pass is then free.
    """
    if not grid.format.is_integer or grid.block_size or grid.ties_up:
        return _by_autograd(x, grid, learned, gain)
    codes = grid.quant_min, grid.quant_max, grid.axis
    if not torch.is_grad_enabled():
        return _rounded(x, grid.scale, grid.zero_point, codes)
    remade = stand_in(x) if clips else None
    y = _FakeQuantize.apply(x, learned, grid.scale, grid.zero_point, (codes, gain, clips, remade))
    if not clips and not x.is_leaf:  # Nothing else keeps that tensor.
        return y
    return remakeable(y, remade.recipe if remade else x, grid)


def remakeable(y: Tensor, x: Any, grid: Grid) -> Tensor:
    """``y``, with the recipe of rounding ``x`` to ``grid``."""
    make = functools.partial(_rounded, grid=(grid.quant_min, grid.quant_max, grid.axis))
    return with_recipe(y, make, x, grid.scale, grid.zero_point)


def _by_autograd(x: Tensor, grid: Grid, learned: Tensor | None, gain: float) -> Tensor:
    """The same formulas for the rarer formats, which have no kernel."""
    if learned is not None:
        grid = grid.trained_by(gain * learned.abs())
    scale, low, high = grid.broadcast(x.dim())
    steps = _steps(x, scale).clamp(low, high)
    return (with_gradient_of(grid.nearest(steps.detach()), steps) * scale).to(x.dtype)


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """Exactly ``value`` in the forward pass, and ``other`` in the backward pass."""
    return value.detach() + (other - other.detach())
