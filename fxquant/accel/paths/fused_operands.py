"""Makes a layer's operands in one kernel: it fits the weight's tracking grid, rounds, folds BN, and rounds the bias.

With w the rounded weight, and both roundings passing their gradients straight through:

    factor = gamma / std * equalizing
    weight = w * factor
    bias = (own bias - mean) * factor + beta * equalizing - input offset * sum(weight)
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.accel import recomputation
from fxquant.accel.compiler import BackwardKernel, Kernel
from fxquant.accel.conditions import autocast_type, is_plain_float, may_skip
from fxquant.accel.fusion import constants
from fxquant.accel.layouts import dense_view, is_dense, shaped_like
from fxquant.accel.recomputation import (
    Recomputation,
    SavingContext,
    is_large_float,
    recomputable,
    stand_in,
    straight_through,
)
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import rounded, rounds_half_to_even, with_gradient_of
from fxquant.fake_quantize.tracking import TrackingFakeQuantize, channel_extremes
from fxquant.nn import QuantizedLayer
from fxquant.nn.batch_norm import FrozenBatchNorm, scale_and_shift
from fxquant.nn.folding import Constant
from fxquant.nn.weights import BIAS_LIMIT, Operands, QuantizedWeights, fit_bias
from fxquant.scheme import Grid, QuantizeScheme, usable_scale
from fxquant.utils.lowering import lowers
from fxquant.utils.modules import user_class


class _Folded(NamedTuple):
    """The vectors that enter the operands besides the weight, each of which may be None. The first three train."""

    own_bias: Any = None
    weight: Any = None  # This and the next four are the BN's.
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    eps: Any = None
    equalizing: Any = None
    input_offset: Any = None


@functools.cache
def _only_tracks(cls: type) -> bool:
    """Return whether a quantizer's class is the tracking one, or changes no more than the range that it spans."""
    return all(getattr(cls, name) is getattr(TrackingFakeQuantize, name) for name in ("forward", "quantize", "grid"))


@fast_path("fused_operands")
def applies(layer: QuantizedWeights, weight: Tensor) -> bool:
    own = layer.weight_fake_quant
    cls: type = user_class(own)
    if not _only_tracks(cls):
        return False
    if own.observing or not (own.quantizing and own.observations and may_skip(own) and may_skip(layer)):
        return False
    has_rows = is_plain_float(weight) and own.axis == 0 and 1 < len(weight) < weight.numel() and is_dense(weight)
    scheme = own.scheme
    is_free = scheme.quant_min == -scheme.quant_max and not (scheme.pot_scale or scheme.block_size)
    return has_rows and is_free and layer.output_axis == 0 and rounds_half_to_even(scheme) and layer.bias_bit != 8


def _affine(vectors: _Folded) -> tuple[Any, Any]:
    """Return the factor and the bias before the input's offset, or None for either if there is none."""
    factor, bias = vectors.equalizing, vectors.own_bias
    if vectors.eps is None:
        return factor, bias if bias is None or factor is None else bias * factor
    scale, shift = scale_and_shift(vectors)
    if factor is not None:
        scale, shift = scale * factor, shift * factor
    return scale, shift if bias is None else bias * scale + shift


def _on_grid(rows: Tensor, scale: Tensor, scheme: QuantizeScheme) -> Tensor:
    return rounded(rows, scale[:, None], torch.zeros_like(scale[:, None]), scheme.quant_min, scheme.quant_max)


@Kernel
def _operands(
    rows: Tensor, scheme: QuantizeScheme, dtype: torch.dtype, bias_bit: int, *tensors: Any
) -> tuple[Tensor, ...]:
    """Return the weight, its grid's scale and the plain weight's, and then the bias and its scale if there are such."""
    stored_scale, low, high, input_scale, *folded = tensors
    rows, vectors = rows.float(), _Folded(*folded)
    extremes = channel_extremes(rows, 0) if low is None else (low, high)
    scale = own_scale = scheme.fit(*extremes)[0]
    stored_scale.copy_(scale)
    weight, (factor, bias) = _on_grid(rows, scale, scheme), _affine(vectors)
    if factor is not None:
        weight, scale = weight * factor[:, None], usable_scale(scale * factor.abs())
    if bias is not None and vectors.input_offset is not None:
        bias = bias - vectors.input_offset * weight.sum(1)
    bias_step = None
    if bias is not None and input_scale is not None:
        grid, steps = fit_bias(scheme.grid(scale, scale, 0), bias, input_scale)
        scale = grid.scale
        if bias_bit:
            bias = rounded(bias, bias_step := steps.scale, steps.zero_point, steps.quant_min, steps.quant_max)
    if scale is not own_scale:
        weight = _on_grid(weight, scale, scheme)
    optional = None if bias is None else bias.to(dtype), bias_step
    return weight.to(dtype), scale, own_scale, *[each for each in optional if each is not None]


@BackwardKernel
def _gradients(
    rows: Tensor, of_weight: Tensor, of_bias: Any, scale: Tensor, scheme: QuantizeScheme, *folded: Any
) -> Any:
    """Return the gradients of the rows and of those among the first three vectors that exist."""
    vectors, of_weight = _Folded(*folded), of_weight.float()
    factor, of_bias = _affine(vectors)[0], None if of_bias is None else of_bias.float()
    if of_bias is not None and vectors.input_offset is not None:
        of_weight = of_weight - (vectors.input_offset * of_bias)[:, None]
    found = [(of_weight if factor is None else of_weight * factor[:, None]).to(rows.dtype)]
    if vectors.own_bias is not None:
        found.append(of_bias if factor is None else of_bias * factor)
    if vectors.weight is not None:
        centred = (0 if vectors.own_bias is None else vectors.own_bias) - vectors.running_mean
        weight = with_gradient_of(_on_grid(rows.detach().float(), scale, scheme), rows)
        of_factor = (of_weight * weight).sum(1) + of_bias * centred
        found.append(of_factor * _affine(vectors._replace(weight=None))[0])
    if vectors.bias is not None:
        found.append(of_bias if vectors.equalizing is None else of_bias * vectors.equalizing)
    return tuple(found)


def _rows(tensor: Tensor, like: Tensor) -> Tensor:
    return dense_view(tensor, like, like.numel() // len(like))


def _detached(vectors: Any) -> list[Any]:
    return [None if each is None else each.detach() for each in vectors]


class _Operands(torch.autograd.Function):
    """Gives a backward pass to the operands in ``made``."""

    @staticmethod
    def forward(ctx: SavingContext[QuantizeScheme], made: Any, x: Tensor, *vectors: Any) -> Any:
        weight, bias, scale, ctx.state, for_x = made
        recomputation.save(ctx, for_x or x, scale, *vectors)
        return weight.detach(), None if bias is None else bias.detach()

    @staticmethod
    def backward(ctx: SavingContext[QuantizeScheme], of_weight: Tensor, of_bias: Any) -> tuple[Tensor | None, ...]:
        x, scale, *vectors = recomputation.restore(ctx)
        if torch.is_grad_enabled():  # This pass is itself being differentiated, and the views must pass that on.
            of_x, *found = _gradients.eager(x.flatten(1), of_weight.flatten(1), of_bias, scale, ctx.state, *vectors)
            of_x = of_x.view(x.shape)
        else:
            of_x, *found = _gradients(_rows(x, x), _rows(of_weight, x), of_bias, scale, ctx.state, *_detached(vectors))
            of_x = shaped_like(of_x, x)
        others = [None if each is None else found.pop(0) for each in vectors[:3]]
        return None, of_x, *others, *[None] * 5


def _make(layer: QuantizedWeights, weight: Tensor, source: FakeQuantize | None, vectors: _Folded) -> Operands:
    own: Any = layer.weight_fake_quant
    x, scheme, trains = layer.rescaled(weight, source), own.scheme, torch.is_grad_enabled()
    has_bias = vectors.own_bias is not None or vectors.eps is not None
    input_scale = source.grid().scale if has_bias and source is not None and layer.has_int32_bias(source) else None
    # The layer's operation would convert the operands to autocast's type anyway.
    dtype = (autocast_type(x) if trains else None) or x.dtype

    def run(x: Tensor, stored_scale: Tensor, input_scale: Tensor | None, *vectors: Any) -> Any:
        extremes = (None, None) if type(own).extremes is TrackingFakeQuantize.extremes else own.extremes(x)
        arguments = stored_scale, *extremes, input_scale, *_detached(vectors)
        rows, *others = _operands(_rows(x, x), scheme, dtype, bool(layer.bias_bit), *arguments)
        return shaped_like(rows, x).detach(), *others

    def again(weight: Tensor, *others: Any) -> Tensor:
        return run(layer.rescaled(weight, source), torch.empty_like(own.scale), *others)[0]

    with torch.no_grad():
        y, scale, own_scale, *biases = run(x, own.scale, input_scale, *vectors)
    bias, step = (*biases, None, None)[:2]
    is_kept = weight._base is None and weight.is_leaf
    if trains and vectors.eps is None and vectors.equalizing is None and vectors.input_offset is None:
        y = straight_through(x, y)
        bias = bias if bias is None else straight_through(vectors.own_bias, bias)
    elif trains:
        rescaling = Recomputation(lambda weight: layer.rescaled(weight, source), (weight,))
        for_x = stand_in(x, rescaling) if is_kept and x is not weight and is_large_float(x) else None
        y, bias = _Operands.apply((y, bias, own_scale, scheme, for_x), x, *vectors)
    if is_kept:
        recomputable(y, again, weight, input_scale, *vectors)
    bias_grid = None if step is None else Grid(step, own.zero_point, -BIAS_LIMIT, BIAS_LIMIT, 0)
    return Operands(y, bias, scheme.grid(scale, own.zero_point, 0), bias_grid)


def _unfolded(bias: Tensor | None, source: FakeQuantize | None) -> _Folded:
    return _Folded(bias, input_offset=None if source is None or source.offset is None else source.offset.data)


def _needs_new_bias(bias: object, source: FakeQuantize | None) -> bool:
    """Return whether an offset has to be undone in a layer without a bias, which the kernel does not do."""
    return bias is None and source is not None and source.offset is not None


def _has_plain_bias(weights: QuantizedWeights, weight: Tensor, bias: Tensor | None, source: Any) -> bool:
    if not applies(weights, weight) or _needs_new_bias(bias, source):
        return False
    return bias is None or (is_plain_float(bias) and bias.shape == weight.shape[:1])


@lowers(QuantizedWeights.operands, when=_has_plain_bias)
def _of_a_function(
    weights: QuantizedWeights, weight: Tensor, bias: Tensor | None, source: FakeQuantize | None
) -> Operands:
    return _make(weights, weight, source, _unfolded(bias, source))


@lowers(QuantizedLayer.rounded_as_if_folded, when=lambda layer, weight, *_: applies(layer, weight))
def _rounded(layer: QuantizedLayer, weight: Tensor, source: FakeQuantize | None, scale: Constant) -> Tensor:
    return _make(layer, weight, source, _Folded()).weight


def _has_no_constants(
    layer: QuantizedLayer, weight: Tensor, bias: object, source: Any, *others: object, **options: object
) -> bool:
    plain = all(each is None for each in others) and options.keys() <= {"fold"}
    folds_norm = options.get("fold") and layer.bn is not None
    return plain and applies(layer, weight) and bool(folds_norm or not _needs_new_bias(bias, source))


@lowers(QuantizedLayer.operands, when=_has_no_constants)
def _folded(
    layer: QuantizedLayer,
    weight: Tensor,
    bias: Tensor | None,
    source: FakeQuantize | None,
    *_: None,
    fold: bool = False,
) -> Operands:
    vectors = _unfolded(bias, source)
    if fold and layer.output_factor is not None:
        vectors = vectors._replace(equalizing=layer.output_factor.data)
    norm: Any = layer.bn
    if fold and norm is not None:
        mean, variance = norm.running_mean.data, norm.running_var.data
        if torch.is_grad_enabled() and not isinstance(norm, FrozenBatchNorm):  # It may train before the backward pass.
            mean, variance = torch.stack([mean, variance])
        vectors = _Folded(
            bias, norm.weight, norm.bias, mean, variance, constants(weight.device, norm.eps), *vectors[6:]
        )
    return _make(layer, weight, source, vectors)
