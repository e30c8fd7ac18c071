"""Chooses each activation's range, and a gain per channel (SmoothQuant; Xiao et al., 2023), by output error.

A gain g_c = w_c^beta / a_c^alpha, from a channel's best clip a_c and largest weight w_c, moves rounding error from
the activations into the weights. Each candidate is priced with both, and kept only if it clearly beats no gain.
Whole streams are rescaled first, and then single tensors.
"""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.record import record_of
from fxquant.fake_quantize import FakeQuantize
from fxquant.observer import RangeObserver
from fxquant.ptq.calibration import Forward
from fxquant.ptq.influence import Influence, measure_influence
from fxquant.ptq.pricing import channel_clips, price
from fxquant.ptq.probes import LayerCall, intercepting_layers, require_quantizing
from fxquant.ptq.sample import Sample
from fxquant.ptq.streams import Stream, find_streams
from fxquant.ptq.table_ranges import update_table_ranges
from fxquant.ptq.validation import Candidates, apply_if_better
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.modules import evaluating, unwrap

Influences = dict[FakeQuantize, Influence]
_EXPONENTS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.5, 0.5), (0.75, 0.25))
_LARGEST_GAIN = 64  # A channel that is nearly silent in the sample may not be so on other data.
_OWN_SAVING = 0.1  # The share of its tensors' error that a gain must take off.
# The share of the whole model's error that a gain must take off if it costs a Mul. Most runtimes run that inside the
# kernel before it. One that passes integers between convolutions makes a detour, here for a tensor of average size.
_WORTH_A_MUL, _WORTH_A_DETOUR = 0.001, 0.02


@outside_autocast
def search_ranges(
    model: nn.Module,
    batches: Iterable[Any] | Sample,
    forward: Forward | None = None,
    *,
    rescale: bool = True,
    progress: bool = True,
) -> bool:
    """Set the activation ranges of a calibrated model, and with ``rescale`` the gains of its channels, in place.

    The result is measured on examples held out from ``batches``. If it loses, ranges without gains are tried, and then
    the model is left as it was. Returns whether it changed.
    """
    record_of(model)
    model = require_quantizing(unwrap(model))
    return apply_if_better(
        model, batches, forward, partial(range_candidates, model, rescale=rescale, progress=progress)
    )


def range_candidates(model: nn.Module, sample: Sample, *, rescale: bool = True, progress: bool = True) -> Candidates:
    """Yield the ranges that give the least estimated output error on ``sample``: first with gains, then without."""
    streams = list(find_streams(model))
    influences = measure_influence(model, sample, {q for each in streams for q in each.quantizers}, progress)
    influences = {
        q: each
        for q, each in influences.items()
        if each.weighted.any() and q.scheme.format.is_integer and q.offset is None
    }
    # The price of a gain leaves out the writers' weights, which is right only if each channel has its own scale.
    calls = [call for each in influences.values() for call in each.readers.values()]
    takes_gains = all(call.holder.weight_fake_quant.axis is not None for call in calls)
    shifted = {quantizer for quantizer, each in influences.items() if _wants_offset(quantizer, each)}

    def apply(with_gains: bool) -> None:
        own = {
            q: replace(each, scheme=replace(q.scheme, symmetry=False) if with_gains and q in shifted else q.scheme)
            for q, each in influences.items()
        }
        with evaluating(model):
            if with_gains and takes_gains:
                stale = _rescale(own, streams, bool(record_of(model).rules.backend.outputs))
                update_table_ranges(model, stale, sample, progress)
            for quantizer, influence in own.items():
                _set_range(quantizer, influence)
            with intercepting_layers(model, _refitted):
                sample.chunks[0](model)

    if rescale and (takes_gains or shifted):
        yield "ranges and gains", partial(apply, True)
    yield "ranges", partial(apply, False)


def _wants_offset(quantizer: FakeQuantize, influence: Influence) -> bool:
    """Whether a tensor leaves half of its grid unused, and the biases of its readers could undo a shift."""
    calls = influence.readers.values()
    plain = all(
        call.bias is not None
        and getattr(call.holder, "bn", None) is None
        and not call.holder.weight_fake_quant.scheme.block_size
        for call in calls
    )
    one_sided = quantizer.scheme.signed and bool(-influence.low.min() < influence.high.max() / 4)
    return plain and one_sided and quantizer.rescaling == "weights" and influence.trailing == 0


def _set_range(quantizer: FakeQuantize, influence: Influence) -> None:
    choice = price(quantizer, influence, None)
    if influence.scheme == quantizer.scheme:
        quantizer.set_range(choice.low, choice.high)
        return
    scale, zero_point = influence.scheme.fit(choice.low, choice.high)
    quantizer.amplify(torch.ones_like(influence.low))
    quantizer.offset = ((zero_point + quantizer.quant_min) * scale).reshape(1)
    quantizer.set_range(-quantizer.quant_max * scale, quantizer.quant_max * scale)


@dataclass(frozen=True)
class _Option:
    smoothing_scale: Tensor
    errors: dict[FakeQuantize, float]


def _rescale(influences: Influences, streams: list[Stream], detours: bool) -> list[RangeObserver]:
    """Apply the gains that pay. Returns the observers whose tensors they changed."""
    errors = {quantizer: price(quantizer, each, None).error for quantizer, each in influences.items()}
    widths = {quantizer: len(each.low) for quantizer, each in influences.items() if each.trailing is not None}
    single = {q: _best_gain({q: influences[q]}) for q in widths if q.rescaling}
    # A quantizer by itself takes a gain of its own if it can, which leaves the float weights as they are.
    alone = {q: s for s in streams for q in s.quantizers if len(s.quantizers) == 1 and q.rescaling == "weights"}
    joint = [
        (stream, _best_gain({q: influences[q] for q in stream.quantizers}))
        for stream in streams
        if alone.keys().isdisjoint(stream.quantizers) and {widths.get(q) for q in stream.quantizers} == {stream.width}
    ]
    least = dict(errors)
    for option in (*single.values(), *(option for _, option in joint)):
        least |= {quantizer: min(least[quantizer], error) for quantizer, error in option.errors.items()}
    total, sizes = sum(least.values()), {q: each.moments[0].sum().item() for q, each in influences.items()}

    def take(option: _Option, free: bool) -> bool:
        before = sum(errors[quantizer] for quantizer in option.errors)
        first, price_of_mul = next(iter(option.errors)), _WORTH_A_MUL
        if detours and influences[first].trailing:
            price_of_mul = _WORTH_A_DETOUR * max(0.5, sizes[first] / statistics.mean(sizes.values()))
        if before - sum(option.errors.values()) <= max(_OWN_SAVING * before, 0 if free else total * price_of_mul):
            return False
        errors.update(option.errors)
        for quantizer in option.errors:
            influences[quantizer].rescale(option.smoothing_scale)
        return True

    stale = []
    for stream, option in joint:
        if take(option, stream.free):
            stream.rescale(option.smoothing_scale)
            stale += stream.observers
            single |= {q: _best_gain({q: influences[q]}) for q in stream.quantizers if q in single}
    for quantizer, option in single.items():
        if take(option, quantizer in alone and alone[quantizer].free):
            gain = option.smoothing_scale.reshape(-1, *[1] * (influences[quantizer].trailing or 0))
            quantizer.amplify(gain, quantizer.rescaling == "output")
    return stale


def _best_gain(members: Influences) -> _Option:
    options = (_Option(g, {q: price(q, each, g).error for q, each in members.items()}) for g in _gains(members))
    return min(options, key=lambda option: sum(option.errors.values()))


def _gains(members: Influences) -> Iterator[Tensor]:
    spans = torch.stack([channel_clips(each) for each in members.values()])
    largest = (spans / spans.amax(1, keepdim=True).clamp(min=1e-30)).amax(0).clamp(min=1 / _LARGEST_GAIN)
    calls = [call for each in members.values() for call in each.readers.values()]
    dense = len(calls) == 1 and calls[0].holder.output_axis == 0 and calls[0].weight.shape[1] == len(largest)
    if dense:
        weight = calls[0].float_operands().weight.abs().flatten(1)
        weight = weight / weight.amax(1, keepdim=True).clamp(min=1e-30)
        columns = weight.reshape(len(weight), len(largest), -1).amax((0, 2)).clamp(min=1 / _LARGEST_GAIN)
    for alpha, beta in _EXPONENTS:
        if dense or not beta:
            gain = (columns**beta if beta else 1) / largest**alpha
            yield gain / gain.min()


def _refitted(call: LayerCall) -> Any:
    call.refit()
    return call.operands()
