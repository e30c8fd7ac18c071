"""Which factor per channel each tensor of a graph carries, and how to take it off where the user's code looks on.

Equalization and smoothing scale the channels of tensors between layers. A hook, or the caller of a part of the model,
must get them as the float model has them.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.region import Region
from fxquant.graph.streams import carriers, drops_spatial_axes, streams_in
from fxquant.nn.layer import QuantizedLayer


@dataclass(frozen=True)
class Factor:
    """The factor on the result of the layer or quantizer at ``holder``. Its value may change, or be absent."""

    holder: str
    trailing: int | None  # The number of axes after the channels, if it is known.


def factors_of(region: Region) -> dict[fx.Node, Factor]:
    layers = {layer for node in region.graph.nodes if isinstance(layer := region.called(node), QuantizedLayer)}
    found: dict[fx.Node, Factor] = {}
    for node, operands in carriers(region, layers).items():
        module: Any = region.called(node)
        if module in layers:
            found[node] = Factor(str(node.target), len(module.kernel_size))
        elif isinstance(module, FakeQuantize):
            found[node] = Factor(str(node.target), found[operands[0]].trailing if operands else None)
        else:
            factor = found[operands[0]]
            found[node] = replace(factor, trailing=0) if drops_spatial_axes(region, node) else factor
    return found


def convert(graph: fx.Graph, node: fx.Node, present: Factor | None, wanted: Factor | None) -> fx.Node:
    """Add the steps that give ``node`` another factor, at the graph's point of insertion."""
    for function, factor in ((without_factor, present), (with_factor, wanted)) if present != wanted else ():
        if factor is not None:
            node = graph.call_function(function, (node, graph.create_node("get_attr", factor.holder), factor.trailing))
    return node


def with_factor(x: Any, holder: nn.Module, trailing: int | None) -> Any:
    factor = _value(holder, trailing)
    return x if factor is None else (x * factor).to(x.dtype)


def without_factor(x: Any, holder: nn.Module, trailing: int | None) -> Any:
    factor, offset = _value(holder, trailing), getattr(holder, "offset", None)
    return x if factor is None else ((x if offset is None else x - offset) / factor).to(x.dtype)


def _value(holder: Any, trailing: int | None) -> Tensor | None:
    is_layer = isinstance(holder, QuantizedLayer)
    factor = holder.output_factor if is_layer else holder.input_factor
    if factor is not None:
        factor = factor.reshape(-1, *[1] * (trailing or 0))
    if is_layer or (gain := _lasting_gain(holder)) is None:
        return factor
    gain = gain.flatten() if trailing == 0 else gain
    return gain if factor is None else factor * gain


def _lasting_gain(quantizer: FakeQuantize) -> Tensor | None:
    """The part of its gain that a quantizer does not undo by itself."""
    if quantizer.smoothing_scale is None or quantizer.inverse_smoothing_scale is None:
        return quantizer.smoothing_scale
    return quantizer.smoothing_scale * quantizer.inverse_smoothing_scale


def drop_broken_factors(region: Region) -> None:
    """After a change to the model, remove each factor that no longer cancels, with the ranges that depended on it."""
    sound: set[nn.Module] = set()
    for stream in streams_in([region]):
        factors = [layer.output_factor for layer in stream.writers]
        factors += [
            _lasting_gain(each) if each in stream.heads else each.input_factor
            for each in stream.quantizers
            if not (each in stream.heads and each.rescaling == "weights")
        ]
        values = [torch.ones(1) if each is None else each.flatten().cpu() for each in factors]
        sizes_fit = all(len(each) in (1, stream.width) for each in values)
        if sizes_fit and all(torch.allclose(each, values[0], rtol=1e-4) for each in values):
            sound.update(stream.writers, stream.quantizers)
    for node in region.graph.nodes:
        module = region.called(node)
        if isinstance(module, QuantizedLayer) and module.output_factor is not None and module not in sound:
            forget_range(module.weight_fake_quant)
        elif isinstance(module, FakeQuantize) and not _cancels(region, node, module, module in sound):
            forget_range(module)
            for other in region.graph.nodes:
                source = other.kwargs.get("source")
                if isinstance(source, fx.Node) and source.target == node.target:
                    region.fetch(other).weight_fake_quant.observations = 0


def _cancels(region: Region, node: fx.Node, quantizer: FakeQuantize, in_sound_stream: bool) -> bool:
    layers: list[Any] = [
        layer for each in region.readers(node) if isinstance(layer := region.called(each), QuantizedLayer)
    ]
    if quantizer.offset is not None and any(each.bias is None or each.bn is not None for each in layers):
        return False
    widths = {each.in_features if isinstance(each, nn.Linear) else each.in_channels for each in layers}
    if (
        quantizer.smoothing_scale is not None and widths and quantizer.smoothing_scale.numel() not in {1, *widths}
    ):  # Channels were pruned.
        return False
    gain = _lasting_gain(quantizer)
    gain_cancels = gain is None or quantizer.rescaling == "weights" or torch.allclose(gain, torch.ones_like(gain))
    return in_sound_stream or (quantizer.input_factor is None and gain_cancels)


def forget_range(quantizer: FakeQuantize) -> None:
    """Leave a quantizer as it was before calibration."""
    quantizer.smoothing_scale = quantizer.inverse_smoothing_scale = quantizer.offset = quantizer.input_factor = None
    quantizer.activation_post_process.reset()
    quantizer.observations = 0
