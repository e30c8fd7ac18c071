"""Fits a tracking grid to each output channel of a weight and rounds to it, in one kernel."""

import functools

import torch
from torch import Tensor

from fxquant.accel.compiler import Kernel
from fxquant.accel.layouts import dense_view, is_dense, shaped_like
from fxquant.accel.recomputation import StraightThrough, recomputable
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import round_values, rounded, rounds_half_to_even
from fxquant.fake_quantize.tracking import TrackingFakeQuantize, channel_extremes, fit_and_store
from fxquant.scheme import QuantizeScheme
from fxquant.utils.lowering import lowers


@fast_path("fused_tracking")
def applies(quantizer: TrackingFakeQuantize, x: Tensor) -> bool:
    scheme = quantizer.scheme
    has_rows = quantizer.axis == 0 and 1 < len(x) < x.numel() and is_dense(x) and x.dtype == torch.float32
    plain_range = type(quantizer).extremes is TrackingFakeQuantize.extremes and not scheme.pot_scale
    return has_rows and plain_range and rounds_half_to_even(scheme)


@Kernel
def _fit_and_round(rows: Tensor, scheme: QuantizeScheme, *buffers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale, zero_point = fit_and_store(*channel_extremes(rows, 0), scheme, *buffers)
    return rounded(rows, scale[:, None], zero_point[:, None], scheme.quant_min, scheme.quant_max), scale, zero_point


@lowers(TrackingFakeQuantize.quantize, when=applies)
def _quantize(quantizer: TrackingFakeQuantize, x: Tensor) -> Tensor:
    scheme = quantizer.scheme
    with torch.no_grad():
        rows = dense_view(x, x, x.numel() // len(x))
        y, scale, zero_point = _fit_and_round(rows, scheme, quantizer.scale, quantizer.zero_point)
    y = shaped_like(y, x)
    if not torch.is_grad_enabled():
        return y
    y = StraightThrough.apply(x, (y,))
    again = functools.partial(round_values, grid=scheme.grid(scale, zero_point, 0))
    return recomputable(y, again, x) if x._base is None and x.is_leaf else y
