"""Tracks the factor per channel that each tensor of a graph carries, and takes it off where the user's code sees it.

Equalization and smoothing scale the channels of tensors between layers. A hook, or the caller of a part of the model,
must get them as the float model has them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.passes.equalization_groups import carriers, drops_spatial_axes, equalization_groups
from fxquant.graph.region import Region
from fxquant.nn.layer import QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind


@dataclass(frozen=True)
class Factor:
    """The factor on the result of the layer or quantizer at ``path``. Its value may change, or be absent."""

    path: str
    trailing: int | None  # The number of axes after the channels, if it is known.


def factors_of(region: Region) -> dict[fx.Node, Factor]:
    layers = {each for each in region.called_modules() if isinstance(each, QuantizedLayer)}
    found: dict[fx.Node, Factor] = {}
    for node, operands in carriers(region, layers).items():
        module = region.called(node)
        if isinstance(module, QuantizedLayer):
            found[node] = Factor(str(node.target), layer_kind(module).spatial_dims)
        elif isinstance(module, FakeQuantize):
            found[node] = Factor(str(node.target), found[operands[0]].trailing if operands else None)
        else:
            factor = found[operands[0]]
            found[node] = replace(factor, trailing=0) if drops_spatial_axes(region, node) else factor
    return found


def convert(graph: fx.Graph, node: fx.Node, present: Factor | None, wanted: Factor | None) -> fx.Node:
    """Add the steps that give ``node`` another factor, at the graph's point of insertion, and return the last."""
    for function, factor in ((without_factor, present), (with_factor, wanted)):
        if factor is not None:
            node = graph.call_function(function, (node, graph.create_node("get_attr", factor.path), factor.trailing))
    return node


def with_factor(x: Tensor, module: QuantizedLayer | FakeQuantize, trailing: int | None) -> Tensor:
    """Return ``x`` with the factor that the result of ``module`` carries."""
    factor = _value(module, trailing)
    return x if factor is None else (x * factor).to(x.dtype)


def without_factor(x: Tensor, module: QuantizedLayer | FakeQuantize, trailing: int | None) -> Tensor:
    """Return ``x``, which carries the factor of ``module``, as the float model has it."""
    factor, offset = _value(module, trailing), getattr(module, "offset", None)
    return x if factor is None else ((x if offset is None else x - offset) / factor).to(x.dtype)


def _value(module: QuantizedLayer | FakeQuantize, trailing: int | None) -> Tensor | None:
    factor = module.output_factor if isinstance(module, QuantizedLayer) else module.input_factor
    if factor is not None:
        factor = factor.reshape(-1, *[1] * (trailing or 0))
    if isinstance(module, QuantizedLayer) or (smoothing := _remaining_smoothing(module)) is None:
        return factor
    smoothing = smoothing.flatten() if trailing == 0 else smoothing
    return smoothing if factor is None else factor * smoothing


def _remaining_smoothing(quantizer: FakeQuantize) -> Tensor | None:
    """Return the part of its smoothing scale that a quantizer does not undo by itself."""
    if quantizer.smoothing_scale is None or quantizer.inverse_smoothing_scale is None:
        return quantizer.smoothing_scale
    return quantizer.smoothing_scale * quantizer.inverse_smoothing_scale


def drop_broken_factors(region: Region) -> None:
    """After a change to the model, remove each factor that no longer cancels, with the ranges that depended on it."""
    intact: set[nn.Module] = set()
    for group in equalization_groups([region]):
        factors = [layer.output_factor for layer in group.writers]
        factors += [
            _remaining_smoothing(each) if each in group.heads else each.input_factor
            for each in group.quantizers
            if not (each in group.heads and each.rescaling == "weights")
        ]
        values = [torch.ones(1) if each is None else each.flatten().cpu() for each in factors]
        sizes_fit = all(len(each) in (1, group.width) for each in values)
        if sizes_fit and all(torch.allclose(each, values[0], rtol=1e-4) for each in values):
            intact.update(group.writers, group.quantizers)
    for node in region.graph.nodes:
        module = region.called(node)
        if isinstance(module, QuantizedLayer) and module.output_factor is not None and module not in intact:
            _forget_range(module.weight_fake_quant)
        elif isinstance(module, FakeQuantize) and not _cancels(region, node, module, module in intact):
            _forget_range(module)
            for other in region.graph.nodes:
                source = other.kwargs.get("source")
                if isinstance(source, fx.Node) and source.target == node.target:
                    region.fetch(other).weight_fake_quant.observations = 0


def _cancels(region: Region, node: fx.Node, quantizer: FakeQuantize, in_intact_group: bool) -> bool:
    """Return whether the readers of a quantizer's node can still undo its factor and its offset."""
    layers = [layer for each in region.readers(node) if isinstance(layer := region.called(each), QuantizedLayer)]
    if quantizer.offset is not None and not all(layer_kind(each).sums_whole_windows for each in layers):
        return False
    widths = {layer_kind(each).input_channels for each in layers}
    if quantizer.smoothing_scale is not None and widths and quantizer.smoothing_scale.numel() not in {1, *widths}:
        return False  # Channels were pruned.
    left = _remaining_smoothing(quantizer)
    undone = left is None or quantizer.rescaling == "weights" or torch.allclose(left, torch.ones_like(left))
    return in_intact_group or (quantizer.input_factor is None and undone)


def _forget_range(quantizer: FakeQuantize) -> None:
    quantizer.smoothing_scale = quantizer.inverse_smoothing_scale = quantizer.offset = quantizer.input_factor = None
    quantizer.activation_post_process.reset()
    quantizer.observations = 0
