"""Rounding to a grid, and its gradients.

With q = x / s and c = clamp(round(q), quant_min - z, quant_max - z):

    y = c * s
    dy/dx = 1 where nothing was clamped, else 0            (straight-through estimator)
    dy/ds = c - q where nothing was clamped, else c        (Esser et al., "Learned Step Size Quantization", 2020)

Every operation of the forward pass is exactly rounded, so a compiled form of it gives the same bits.
"""

from typing import Protocol

import torch
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.formats import BlockScaled
from fxquant.scheme import Grid, QuantizeScheme, along, split_blocks
from fxquant.utils.lowering import lowerable

_Settings = tuple[Grid, float, bool]
_Code = int | Tensor
_BEYOND_ANY_VALUE = 2.0**126  # Infinities are clamped to it, which every format with blocks can round.


class Context[State](Protocol):
    """The ``ctx`` of an autograd function, which keeps all but its saved tensors in ``state``."""

    state: State
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


@lowerable
def fake_quantize(
    x: Tensor, grid: Grid, learned: Tensor | None = None, gradient_scale: float = 1.0, clips: bool = True
) -> Tensor:
    """Return ``x`` rounded to ``grid``, in its own dtype.

    ``learned`` [channels], whose magnitude is the grid's scale, receives that scale's gradient times
    ``gradient_scale``. Pass ``clips=False`` if the grid covers ``x``, so that the gradient is the identity.
    """
    if grid.dynamic is not None:
        return _round_in_own_range(x, grid)
    if grid.is_dynamic:
        return _round_in_own_blocks(x, grid)
    if not rounds_half_to_even(grid) or grid.block_size:
        return _round_in_any_format(x, grid, learned, gradient_scale)
    return _Round.apply(x, learned, grid, gradient_scale, clips) if torch.is_grad_enabled() else round_values(x, grid)


def rounds_half_to_even(grid: Grid | QuantizeScheme) -> bool:
    """Return whether the codes are integers that ``torch.round`` finds, with a scale that is known beforehand."""
    return grid.format.is_integer and not grid.ties_up and not grid.dynamic


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """Return a tensor that is exactly ``value`` in the forward pass, and ``other`` in the backward pass."""
    return value.detach() + (other - other.detach())


def rounded(x: Tensor, scale: Tensor, zero_point: Tensor, low: _Code, high: _Code) -> Tensor:
    """Return y. The scale and the zero point must broadcast against ``x``."""
    # On a CPU, one clamp between two tensors takes four times as long as these two.
    codes = _steps(x, scale).round_().clamp_min_(low - zero_point).clamp_max_(high - zero_point)
    return codes.mul_(scale).to(x.dtype)


def gradient_terms(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: _Code, high: _Code, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient of ``x``, and each element's term of the scale's. An infinity counts as clamped."""
    steps = _steps(x, scale)
    nearest = steps.round()
    codes = nearest.clamp_min(low - zero_point).clamp_max_(high - zero_point)
    inside = nearest.eq_(codes)
    # The clamp keeps infinity * 0 from giving NaN. ``nan_to_num`` would compile to a loop over single elements.
    terms = codes.sub_(steps.clamp_(-1e30, 1e30).mul_(inside)).mul_(grad)
    return inside.mul_(grad), terms


def gradients(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``x`` and of ``scale``."""
    of_x, terms = gradient_terms(x, scale, zero_point, low, high, grad)
    return of_x.to(x.dtype), terms.sum_to_size(scale.shape)


@lowerable
def round_values(x: Tensor, grid: Grid) -> Tensor:
    return rounded(x, *_arguments(grid, x))


@lowerable
def round_gradients(x: Tensor, grid: Grid, grad: Tensor) -> tuple[Tensor, Tensor]:
    return gradients(x, *_arguments(grid, x), grad)


def learned_gradient(grad_scale: Tensor, sign: Tensor | None, gradient_scale: float) -> Tensor | None:
    """Return the gradient of the parameter, if any, whose magnitude is the grid's scale and whose sign is given."""
    return None if sign is None else (grad_scale.reshape(-1) * sign).mul_(gradient_scale)


def _steps(x: Tensor, scale: Tensor) -> Tensor:
    return x / scale if x.dtype.itemsize >= 4 else x.float() / scale


def _arguments(grid: Grid, x: Tensor) -> tuple[Tensor, Tensor, int, int]:
    scale, zero_point = grid.scale, grid.zero_point
    if scale.numel() > 1 or not x.dim():
        scale, zero_point = along(scale, grid.axis, x.dim()), along(zero_point, grid.axis, x.dim())
    return scale, zero_point, grid.quant_min, grid.quant_max


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[_Settings], x: Tensor, learned: Tensor | None, grid: Grid, gradient_scale: float, clips: bool
    ) -> Tensor:
        ctx.state = grid, gradient_scale, clips
        if clips:  # The grid's tensors are saved too, so that autograd notices a write to them.
            ctx.save_for_backward(x, None if learned is None else learned.sign(), grid.scale, grid.zero_point)
        y = round_values(x, grid)
        # In torch 2.11, torch.compile gives zero gradients if the result is a tensor that was written in place.
        return y.clone() if torch.compiler.is_compiling() else y

    @staticmethod
    def backward(ctx: Context[_Settings], grad: Tensor) -> tuple[Tensor | None, ...]:
        grid, gradient_scale, clips = ctx.state
        if not clips:
            return grad, None, None, None, None
        x, sign, *_ = ctx.saved_tensors
        grad, grad_scale = round_gradients(x.detach(), grid, grad)
        return grad, learned_gradient(grad_scale, sign, gradient_scale), None, None, None


def _round_in_own_range(x: Tensor, grid: Grid) -> Tensor:
    """Round to dynamic integers. Nothing is clipped, so the gradient is the identity."""
    own, values = grid.in_blocks(x), x.detach()
    if own.block_size:
        blocks = split_blocks(values, own.block_size)
        y = rounded(blocks, own.scale[..., None], own.zero_point[..., None], own.quant_min, own.quant_max)
        y = y.flatten(-2)[..., : own.length].contiguous()
    else:
        y = round_values(values, own)
    return _StraightThrough.apply(x, y) if x.requires_grad else y


class _StraightThrough(torch.autograd.Function):
    """Does what ``with_gradient_of`` does, in one pass over the values."""

    @staticmethod
    def forward(ctx: Context[None], x: Tensor, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Context[None], grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _round_in_own_blocks(x: Tensor, grid: Grid) -> Tensor:
    """Round to a dynamic grid. Its scales follow the values, so the gradient is the identity."""
    number = grid.format
    assert isinstance(number, BlockScaled)
    if not x.dim() or x.shape[-1] % number.block_size:
        raise ConfigError(
            f"{grid.number} needs a last axis that is a multiple of {number.block_size}, and the tensor has the shape "
            f"{list(x.shape)}. Leave this operation in float, or give it another format."
        )
    largest = torch.finfo(x.dtype).max if x.dtype == torch.float16 else _BEYOND_ANY_VALUE
    blocks = number.split(x.detach()).clamp(-largest, largest)
    y = number.round_blocks(blocks, number.block_scales(blocks.abs().amax(-1, keepdim=True), grid.scale), grid)
    y = y.clamp_(-largest, largest).flatten(-2).to(x.dtype)
    return with_gradient_of(y, x.clamp(-largest, largest)) if x.requires_grad else y


def _round_in_any_format(x: Tensor, grid: Grid, learned: Tensor | None, gradient_scale: float) -> Tensor:
    scale, low, high = grid.trained_by(learned, gradient_scale).broadcast(x.dim())
    steps = _steps(x, scale).clamp(low, high)
    return (with_gradient_of(grid.format.nearest(steps.detach(), grid), steps) * scale).to(x.dtype)
