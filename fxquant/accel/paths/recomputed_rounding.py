"""Lets the backward pass recompute a large rounded tensor, and its input too where that can be recomputed."""

import functools

import torch
from torch import Tensor

from fxquant.accel import recomputation
from fxquant.accel.recomputation import Recomputation, SavingContext, is_large_float, recomputable, stand_in
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import rounding
from fxquant.scheme import Grid
from fxquant.utils.lowering import lowers, reference_of

_State = tuple[Grid, float]


@fast_path("recomputed_rounding")
def applies(x: Tensor, grid: Grid, learned: object = None, gradient_scale: float = 1.0, clips: bool = True) -> bool:
    is_kept = clips or (x._base is None and x.is_leaf)  # Else nothing keeps x for the backward pass.
    return is_kept and is_large_float(x) and rounding.rounds_half_to_even(grid) and not grid.block_size


class _RoundRecomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: SavingContext[_State], x: Tensor, learned: Tensor | None, for_x: Recomputation, state: _State
    ) -> Tensor:
        grid, _ = ctx.state = state
        recomputation.save(ctx, for_x, None if learned is None else learned.sign(), grid.scale, grid.zero_point)
        return rounding.round_values(x, grid)

    @staticmethod
    def backward(ctx: SavingContext[_State], grad: Tensor) -> tuple[Tensor | None, ...]:
        (grid, gradient_scale), (x, sign, *_) = ctx.state, recomputation.restore(ctx)
        grad, grad_scale = rounding.round_gradients(x.detach(), grid, grad)
        return grad, rounding.learned_gradient(grad_scale, sign, gradient_scale), None, None


@lowers(rounding.fake_quantize, when=applies)
def _round(
    x: Tensor, grid: Grid, learned: Tensor | None = None, gradient_scale: float = 1.0, clips: bool = True
) -> Tensor:
    again = functools.partial(rounding.round_values, grid=grid)
    if clips and (for_x := stand_in(x)):
        y = _RoundRecomputed.apply(x, learned, for_x, (grid, gradient_scale))
        return recomputable(y, again, for_x)
    return recomputable(reference_of(rounding.fake_quantize)(x, grid, learned, gradient_scale, clips), again, x)
