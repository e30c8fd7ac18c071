"""Activation-aware scales for weights in blocks (as in AWQ; Lin et al., 2024), folded into the parameters before them.

All weights of a block share one step. Multiplying a column by s divides its error by s, and may widen the step. With p
the power of a column's input and w the size of its weights, a block's error goes with sum(w^2 s^2) * sum(p / s^2),
which is least at s = (p / w^2)^(1/4). Error feedback takes off most where p is large, so the root of p stands for it.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import BlockFakeQuantize
from fxquant.nn.ranges import quantizers
from fxquant.ptq.core.channel_flow import Channels, rescalable_channels
from fxquant.ptq.core.inspection import LayerCall
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.ptq.core.steps import Candidate, Context, Rejected
from fxquant.utils.modules import evaluating

_BATCHES = 4  # They give each channel's power closely enough for its eighth root.
_LARGEST_SCALE = 4  # A channel that is nearly silent in the sample may not be so on other data.


def column_scale_step(model: nn.Module, context: Context) -> Iterator[Candidate]:
    """Propose to rescale the columns of narrow weights in blocks, wherever that costs nothing at run time."""
    if context.fitting is None or not any(map(_takes_scales, quantizers(model).values())):
        return
    found = rescalable_channels(model, context.fitting.batches[:_BATCHES])
    if groups := [each for each in found if all(map(_may_rescale, each.readers.values()))]:
        yield Candidate("column scales", partial(_apply, model, groups, context), fits_weights=True)


def repeat_column_scales(model: nn.Module, batch: RecordedBatch) -> None:
    """Rescale a model again as its quantizers have recorded, after its float parameters have been put back."""
    if any(getattr(each, "column_scale", None) is not None for each in quantizers(model).values()):
        for group in rescalable_channels(model, [batch]):
            if (scale := getattr(next(iter(group.readers.values())).quantizer, "column_scale", None)) is not None:
                group.rescale(scale)


def _takes_scales(quantizer: nn.Module) -> bool:
    return isinstance(quantizer, BlockFakeQuantize) and bool(quantizer.scheme.block_size) and quantizer.bitwidth < 8


def _may_rescale(call: LayerCall) -> bool:
    """Return whether a layer has such a weight, and no range of its input that would have to follow."""
    source = call.source
    return _takes_scales(call.quantizer) and (
        source is None or (source.scheme.dynamic and source.smoothing_scale is None)
    )


def _apply(model: nn.Module, groups: list[Channels], context: Context) -> None:
    with evaluating(model):
        for group in groups:
            group.rescale(scale := _scale(group))
            for call in group.readers.values():
                call.quantizer.column_scale = scale.clone()
        for group in groups:
            for call in filter(None, (group.writer, *group.readers.values())):
                call.refit_grid()
    if not context.is_exact_in_float(model):
        raise Rejected


def _scale(group: Channels) -> Tensor:
    rows = torch.cat(
        [call.weight.movedim(call.layer.output_axis, 0).float().square() for call in group.readers.values()]
    )
    sizes = (rows / rows.mean(1, keepdim=True).clamp(min=1e-30)).mean(0)
    scale = (group.power**0.5 / sizes) ** 0.25
    return (scale / scale.nanmedian()).nan_to_num(1).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
