"""Chooses a smoothing scale for each channel of an activation (SmoothQuant; Xiao et al., 2023).

The scale s_c = w_c^beta / a_c^alpha, from a channel's best clipping point a_c and its largest weight w_c, moves
rounding error from the activations into the weights. Each candidate's error is estimated for both, and it is kept only
if it clearly beats no smoothing. Whole equalization groups are smoothed first, and then single tensors.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.passes.equalization_groups import EqualizationGroup
from fxquant.observer import RangeObserver
from fxquant.ptq.core.error_estimates import Influence, Influences, best_range, channel_clips

_EXPONENTS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.5, 0.5), (0.75, 0.25))  # Pairs of alpha and beta.
_LARGEST_SCALE = 64  # A channel that is nearly silent in the sample may not be so on other data.
_OWN_SAVING = 0.1  # The share of its own tensors' error that a scale must take off.
# The share of the whole model's error that a scale must take off if it costs a Mul. Most runtimes fuse the Mul into the
# kernel before it. One that passes integers between convolutions must convert to float and back, which costs more:
# the second figure is for a tensor of average size.
_WORTH_A_FUSED_MUL, _WORTH_A_FLOAT_MUL = 0.001, 0.02


class _Option(NamedTuple):
    """A smoothing scale, and the estimated error of each tensor that it applies to."""

    scale: Tensor
    errors: dict[FakeQuantize, float]


def smooth(
    influences: Influences, groups: Sequence[EqualizationGroup], passes_integers: bool
) -> dict[RangeObserver, Tensor]:
    """Apply the smoothing scales that pay, to the model and to ``influences``.

    Return the range observers whose tensors have changed, each with the factor for its channels.
    """
    errors = {quantizer: best_range(quantizer, each).error for quantizer, each in influences.items()}
    widths = {quantizer: len(each.low) for quantizer, each in influences.items() if each.trailing_axes is not None}
    single = {q: _best_option({q: influences[q]}) for q in widths if q.rescaling}
    # The only quantizer of a group is smoothed as a single tensor if it can be, which leaves the writers alone.
    alone = {q: g for g in groups for q in g.quantizers if len(g.quantizers) == 1 and q.rescaling == "weights"}
    joint = [
        (group, _best_option({q: influences[q] for q in group.quantizers}))
        for group in groups
        if alone.keys().isdisjoint(group.quantizers) and {widths.get(q) for q in group.quantizers} == {group.width}
    ]
    least = dict(errors)
    for option in (*single.values(), *(option for _, option in joint)):
        least |= {quantizer: min(least[quantizer], error) for quantizer, error in option.errors.items()}
    total, sizes = sum(least.values()), {q: each.moments[0].sum().item() for q, each in influences.items()}

    def accept(option: _Option, free: bool) -> bool:
        """Return whether an option saves enough, and if so enter it in the estimates. A ``free`` one needs no Mul."""
        before = sum(errors[quantizer] for quantizer in option.errors)
        first, cost_of_mul = next(iter(option.errors)), _WORTH_A_FUSED_MUL
        if passes_integers and influences[first].trailing_axes:
            cost_of_mul = _WORTH_A_FLOAT_MUL * max(0.5, sizes[first] / statistics.mean(sizes.values()))
        if before - sum(option.errors.values()) <= max(_OWN_SAVING * before, 0 if free else total * cost_of_mul):
            return False
        errors.update(option.errors)
        for quantizer in option.errors:
            influences[quantizer].rescale(option.scale)
        return True

    changed: dict[RangeObserver, Tensor] = {}
    for group, option in joint:
        if accept(option, group.free):
            group.rescale(option.scale)
            changed |= dict.fromkeys(group.observers, option.scale)
            single |= {q: _best_option({q: influences[q]}) for q in group.quantizers if q in single}
    for quantizer, option in single.items():
        if accept(option, quantizer in alone and alone[quantizer].free):
            scale = option.scale.reshape(-1, *[1] * (influences[quantizer].trailing_axes or 0))
            quantizer.add_smoothing_scale(scale, quantizer.rescaling == "output")
    return changed


def least_error(quantizer: FakeQuantize, influence: Influence) -> float:
    """Return the estimated error of one tensor, with its best smoothing scale if it can have one that helps."""
    plain = best_range(quantizer, influence).error
    can_smooth = quantizer.rescaling and influence.trailing_axes is not None
    return min(plain, _best_option({quantizer: influence}).errors[quantizer]) if can_smooth else plain


def _best_option(tensors: Influences) -> _Option:
    """Return the one smoothing scale that gives ``tensors`` the least summed error."""
    options = (
        _Option(scale, {quantizer: best_range(quantizer, each, scale).error for quantizer, each in tensors.items()})
        for scale in _candidate_scales(tensors)
    )
    return min(options, key=lambda option: sum(option.errors.values()))


def _candidate_scales(tensors: Influences) -> Iterator[Tensor]:
    """Yield a scale for each pair of exponents. The weights count only if one layer without groups reads them all."""
    clips = torch.stack([channel_clips(each) for each in tensors.values()])
    largest = (clips / clips.amax(1, keepdim=True).clamp(min=1e-30)).amax(0).clamp(min=1 / _LARGEST_SCALE)
    calls = [call for each in tensors.values() for call in each.readers.values()]
    dense = len(calls) == 1 and calls[0].layer.output_axis == 0 and calls[0].weight.shape[1] == len(largest)
    if dense:
        weight = calls[0].float_operands().weight.abs().flatten(1)
        weight = weight / weight.amax(1, keepdim=True).clamp(min=1e-30)
        columns = weight.reshape(len(weight), len(largest), -1).amax((0, 2)).clamp(min=1 / _LARGEST_SCALE)
    for alpha, beta in _EXPONENTS:
        if dense or not beta:
            scale = (columns**beta if beta else 1) / largest**alpha
            yield scale / scale.min()
