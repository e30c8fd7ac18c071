"""Lets the backward pass recompute a large rounded tensor, and its input too where that can be recomputed."""

import torch
from torch import Tensor

from fxquant.accel import recomputation
from fxquant.accel.recomputation import SavingContext, StandIn, recomputable_by_rounding
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import rounding
from fxquant.fake_quantize.rounding import CodeRange, fake_quantize
from fxquant.scheme import Grid
from fxquant.utils.lowering import lowers, reference_of

_State = tuple[CodeRange, float]


@fast_path("recomputed_rounding")
def applies(
    x: Tensor, grid: Grid, learned: Tensor | None = None, gradient_scale: float = 1.0, clips: bool = True
) -> bool:
    if not (recomputation.is_large_float(x) and rounding.rounds_half_to_even(grid)) or grid.block_size:
        return False
    return clips or x.is_leaf  # Else nothing keeps x for the backward pass.


class _RoundRecomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: SavingContext[_State], x: Tensor, learned: Tensor | None, options: tuple[Grid, float, StandIn]
    ) -> Tensor:
        grid, gradient_scale, for_x = options
        codes = grid.quant_min, grid.quant_max, grid.axis
        ctx.state = codes, gradient_scale
        recomputation.save(ctx, for_x, None if learned is None else learned.sign(), grid.scale, grid.zero_point)
        return rounding.round_values(x, grid.scale, grid.zero_point, codes)

    @staticmethod
    def backward(ctx: SavingContext[_State], grad: Tensor) -> tuple[Tensor | None, ...]:
        (codes, gradient_scale), (x, sign, scale, zero_point) = ctx.state, recomputation.restore(ctx)
        grad, grad_scale = rounding.round_gradients(x.detach(), scale, zero_point, codes, grad)
        return grad, rounding.learned_gradient(grad_scale, sign, gradient_scale), None


@lowers(fake_quantize, when=applies)
def _round(
    x: Tensor, grid: Grid, learned: Tensor | None = None, gradient_scale: float = 1.0, clips: bool = True
) -> Tensor:
    if clips and (for_x := recomputation.stand_in(x)):
        y = _RoundRecomputed.apply(x, learned, (grid, gradient_scale, for_x))
        return recomputable_by_rounding(y, for_x.recomputation, grid)
    return recomputable_by_rounding(reference_of(fake_quantize)(x, grid, learned, gradient_scale, clips), x, grid)
