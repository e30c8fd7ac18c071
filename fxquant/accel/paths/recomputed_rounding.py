"""Lets the backward pass recompute a large rounded tensor that no fused step has made, such as a weight."""

import functools

from torch import Tensor, nn

from fxquant.accel.recomputation import is_large_float, recomputable
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import rounding
from fxquant.scheme import Grid
from fxquant.utils.lowering import lowers, reference_of


@fast_path("recomputed_rounding")
def applies(x: Tensor, grid: Grid, learned: object = None, gradient_scale: float = 1.0, clips: bool = True) -> bool:
    is_kept = isinstance(x, nn.Parameter) or (clips and x.requires_grad)  # Else nothing keeps x for the backward pass.
    return is_kept and is_large_float(x) and rounding.rounds_half_to_even(grid) and not grid.block_size


@lowers(rounding.fake_quantize, when=applies)
def _round(
    x: Tensor, grid: Grid, learned: Tensor | None = None, gradient_scale: float = 1.0, clips: bool = True
) -> Tensor:
    again = functools.partial(rounding.round_values, grid=grid)
    return recomputable(reference_of(rounding.fake_quantize)(x, grid, learned, gradient_scale, clips), again, x)
