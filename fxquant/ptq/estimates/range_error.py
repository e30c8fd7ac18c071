"""The output error that a range and a smoothing scale would cause, estimated from a tensor's influence."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.fake_quantize import FakeQuantize
from fxquant.ptq.estimates.influence import Influence

_WEIGHT_ERROR_SHARE = 0.5  # What error feedback leaves of the weights' rounding error.


@dataclass(frozen=True)
class RangeEstimate:
    error: float
    low: Tensor
    high: Tensor


def best_range(quantizer: FakeQuantize, influence: Influence, smoothing: Tensor | None = None) -> RangeEstimate:
    """Return the range with the least error for the tensor times ``smoothing``.

    Prefix sums over the sorted values give the error of each candidate without a pass over the bins.
    """
    factor = torch.ones_like(influence.low) if smoothing is None else smoothing
    values, weights = influence.points()
    values, order = (values * factor[:, None]).reshape(-1).sort()
    values = values.double()
    weights = (weights / factor[:, None].square()).reshape(-1).double()[order]
    sums = torch.stack([weights, weights * values, weights * values.square()]).cumsum(1)
    sums = torch.cat([sums.new_zeros(3, 1), sums], 1)

    def between(start: Tensor | None, end: Tensor | None) -> Tensor:
        upper = sums[:, -1:] if end is None else sums[:, torch.searchsorted(values, end)]
        return upper if start is None else upper - sums[:, torch.searchsorted(values, start)]

    def squared_distance(moments: Tensor, point: Tensor) -> Tensor:
        return (moments[2] - 2 * point * moments[1] + point.square() * moments[0]).clamp(min=0)

    lowest, highest = influence.widened_range()
    scheme, low, high = influence.scheme, (lowest * factor).min(), (highest * factor).max()
    shares = torch.exp(-5 * torch.linspace(0, 1, 64, device=low.device) ** 1.5)
    lows, highs = (shares, shares) if scheme.symmetry or low >= 0 else torch.cartesian_prod(shares, shares).T
    lows, highs = low * lows, (high * highs).clamp(max=quantizer.ceiling or torch.inf)
    scale, zero_point = scheme.fit(lows, highs)
    step = scale.double()
    bottom, top = (scheme.quant_min - zero_point) * step, (scheme.quant_max - zero_point) * step
    clipping = squared_distance(between(None, bottom), bottom) + squared_distance(between(top, None), top)
    # A value far below one step is off by its own size, and any other by step / sqrt(12) on average.
    tiny = between(-step / 12**0.5, step / 12**0.5)
    rounding = tiny[2] + (between(bottom, top)[0] - tiny[0]).clamp(min=0) * step.square() / 12
    errors = rounding + _clipping_weight(influence) * clipping
    index = errors.argmin()
    return RangeEstimate(errors[index].item() + _weight_error(influence, factor), lows[index], highs[index])


def _weight_error(influence: Influence, smoothing: Tensor) -> float:
    """Return the readers' weight rounding error, as output error at the rate that holds for their input."""
    if influence.trailing_axes is None or not influence.readers:
        return 0.0
    noise = signal = 0.0
    for call in influence.readers.values():
        layer, weight = call.layer, call.float_operands().weight.float()
        signal += weight.square().sum().item()
        rows = (weight / layer.by_input_channel(smoothing, weight)).movedim(layer.output_axis, 0).flatten(1)
        scheme = call.quantizer.scheme
        low, high = (rows.amin(1), rows.amax(1)) if scheme.per_channel else (rows.min(), rows.max())
        power = layer.by_input_channel(influence.variance * smoothing.square(), weight).expand_as(weight)
        power = power.movedim(layer.output_axis, 0).flatten(1).sum(1)
        noise += (scheme.fit(low, high)[0].square() / 12 * power).sum().item()
    return _WEIGHT_ERROR_SHARE * noise * influence.total.sum().item() / max(signal, 1e-30)


def channel_clips(influence: Influence) -> Tensor:
    """Return the magnitude at which each channel would best be clipped if it had a scale of its own."""
    values, weights = influence.points()
    largest = influence.widened_range().abs().amax(0)
    two_sided = not influence.scheme.symmetry and -influence.low.min() > influence.high.max() / 4
    levels = influence.scheme.quant_max / (1 + two_sided)
    clips = largest * torch.exp(-2.5 * torch.linspace(0, 1, 24, device=values.device))[:, None]
    beyond = (values.abs() - clips[..., None]).clamp_(min=0).square_().mul_(weights).sum(2)
    errors = _clipping_weight(influence) * beyond + weights.sum(1) * (clips / levels).square() / 12
    return clips.gather(0, errors.argmin(0, keepdim=True))[0]


def _clipping_weight(influence: Influence) -> float:
    """Return how much more clipping counts than rounding. In a feature map, the errors of neighbours add up."""
    return 1.0 if influence.trailing_axes == 0 else 4.0
