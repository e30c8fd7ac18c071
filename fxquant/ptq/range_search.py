"""Chooses each activation's range by the error that it is estimated to cause at the model's output."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.passes.equalization_groups import equalization_groups
from fxquant.graph.sync.install import regions_of
from fxquant.nn import QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.nn.ranges import quantizers
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.error_estimates import Influence, best_range, fill_histograms, measure_ranges
from fxquant.ptq.core.inspection import LayerCall, Survey
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.core.steps import Candidate, Context, run_alone
from fxquant.ptq.dynamic_scales import OpenChoices, choose_scales, open_choices
from fxquant.ptq.smoothing import smooth
from fxquant.ptq.table_ranges import TableRanges
from fxquant.ptq.twins import merge_twins
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.modules import evaluating


@outside_autocast
def search_ranges(
    model: nn.Module,
    batches: Iterable[object] | Sample,
    forward: Forward | None = None,
    *,
    rescale: bool = True,
    progress: bool = True,
) -> bool:
    """Set the activation ranges of a calibrated model, and with ``rescale`` its smoothing scales, in place.

    The result is measured on examples held out from ``batches``. If it loses, ranges without smoothing are tried, and
    then the model is left as it was. Return whether it has changed.
    """
    preparation_of(model)  # Raises unless the model is prepared.
    return run_alone(partial(range_search_step, rescale=rescale, dynamic=False), model, batches, forward, progress)


def range_search_step(
    model: nn.Module, context: Context, rescale: bool = True, dynamic: bool = True
) -> Iterator[Candidate]:
    """Propose the ranges with the least estimated output error: first with smoothing and offsets, then without.

    With ``dynamic``, each proposal also chooses between static and dynamic scales, where the backend has both.
    """
    searchable = any(map(_is_searchable, quantizers(model).values()))
    if (sample := context.fitting) is None or not searchable:
        return
    groups, survey = list(equalization_groups(list(regions_of(model)))), Survey(model, sample.batches[0])
    table = TableRanges(model, groups, survey)
    with table.measuring():
        influences = measure_ranges(model, sample, survey, groups, context.progress)
    influences = fill_histograms(model, sample, influences, context.progress)
    influences = {q: each for q, each in influences.items() if _is_searchable(q) and q.offset is None}
    influences, leaders = merge_twins(influences)
    # The estimates leave out the weights that write a tensor, which is right only if each channel has its own scale.
    can_smooth = all(call.quantizer.axis is not None for x in influences.values() for call in x.readers.values())
    one_sided = {quantizer for quantizer, each in influences.items() if _wants_offset(quantizer, each)}
    free = open_choices(model, survey, sample.batches[0]) if dynamic else OpenChoices(set())
    free.quantizers.difference_update([leader for twin, leader in leaders.items() if twin not in free.quantizers])

    def apply(rescaling: bool) -> None:
        own = {quantizer: replace(each) for quantizer, each in influences.items()}  # Smoothing changes them.
        with evaluating(model):
            choices = choose_scales(own, free, rescaling and can_smooth)
            for quantizer, choice in choices.items():
                quantizer.change_scheme(choice)
                own[quantizer].scheme = quantizer.scheme
            for quantizer in one_sided if rescaling else ():
                own[quantizer].scheme = replace(quantizer.scheme, symmetry=False)
            if rescaling and can_smooth:
                table.update(smooth(own, groups, bool(preparation_of(model).rules.backend.outputs)))
            for twin, leader in leaders.items():
                if leader.smoothing_scale is not None:
                    twin.add_smoothing_scale(leader.smoothing_scale.clone())
                twin.change_scheme(choices.get(leader, {}))
                own[twin] = own[leader]
            for quantizer, influence in own.items():
                _set_range(quantizer, influence)
            for call in survey.calls:
                call.refit_grid()

    if rescale and (can_smooth or one_sided):
        yield Candidate("ranges and smoothing", partial(apply, True), counts_on_fitting=True)
    yield Candidate("ranges", partial(apply, False), counts_on_fitting=True)


def _is_searchable(quantizer: FakeQuantize) -> bool:
    """Return whether a quantizer is of integer activations. Those in blocks gain nothing from a range or smoothing."""
    return quantizer.scheme.format.is_integer and not (quantizer.for_weight or quantizer.scheme.block_size)


def _wants_offset(quantizer: FakeQuantize, influence: Influence) -> bool:
    """Return whether a tensor leaves half of its grid unused, and the biases of its readers could undo an offset."""
    if quantizer.rescaling != "weights" or influence.trailing_axes is None or not quantizer.scheme.signed:
        return False
    if quantizer.scheme.dynamic:
        return False
    if influence.trailing_axes and bool(influence.low.min() >= 0):
        return False  # A ReLU runs inside its convolution's kernel only if nothing stands before the rounding.
    one_sided = bool(-influence.low.min() < influence.high.max() / 4)
    return one_sided and all(map(_can_undo_offset, influence.readers.values()))


def _can_undo_offset(call: LayerCall) -> bool:
    if call.quantizer.scheme.block_size:
        return False
    if isinstance(call.layer, QuantizedLayer):
        return layer_kind(call.layer).sums_whole_windows
    return call.weight.dim() == 2 and call.bias is not None  # The options of a function may change from call to call.


def _set_range(quantizer: FakeQuantize, influence: Influence) -> None:
    """Give a quantizer its best range. If that is for an asymmetric scheme, an offset stands in for the zero point."""
    best = best_range(quantizer, influence)
    if influence.scheme == quantizer.scheme:
        quantizer.set_range(best.low, best.high)
        return
    scale, zero_point = influence.scheme.fit(best.low, best.high)
    quantizer.add_smoothing_scale(torch.ones_like(influence.low).reshape(-1, *[1] * (influence.trailing_axes or 0)))
    quantizer.offset = ((zero_point + quantizer.quant_min) * scale).reshape(1)
    quantizer.set_range(-quantizer.quant_max * scale, quantizer.quant_max * scale)
