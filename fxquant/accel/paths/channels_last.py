"""Runs convolutions channels-last, which is much faster on a CPU, without letting that show.

The input of each layer is converted. The layout then spreads through operations that do not care about it, and is
undone before any that might: a view, dropout (whose mask follows memory order), untraced code or the output.
The paths that lower a chain or a float convolution need this layout.
"""

import torch
from torch import Tensor, fx, nn

from fxquant.accel.graphs import CONVERTS_LAYOUT, graph_pass, module_node
from fxquant.accel.layouts import has_channels_innermost, is_channels_last
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.region import Region
from fxquant.kinds import ARITHMETIC, Kind
from fxquant.nn import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.modules import has_hooks

_INDIFFERENT = ARITHMETIC | {
    *(Kind.CONCAT, Kind.RELU, Kind.RELU6, Kind.ACTIVATION, Kind.BATCH_NORM, Kind.DROP_PATH),
    *(Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.RESIZE),
}


@fast_path("channels_last")
def applies(x: Tensor, layer: QuantizedLayer, source: FakeQuantize | None) -> bool:
    return x.dim() == 4 and x.is_cpu and layer.is_active(source)


def to_channels_last(x: object, layer: QuantizedLayer, source: FakeQuantize | None) -> object:
    if not (isinstance(x, Tensor) and applies(x, layer, source)):
        return x
    x = x.contiguous(memory_format=torch.channels_last)
    # With one channel or one position, that has left the strides as they were.
    return x if is_channels_last(x) else x.to(memory_format=torch.channels_last)


def is_channels_last_in_float(x: Tensor, layer: nn.Module) -> bool:
    """Return whether the float layer would have given a channels-last result."""
    weight = layer._parameters.get("weight")
    return has_channels_innermost(x) or (weight is not None and has_channels_innermost(weight))


def restore_layout(x: object, channels_last: bool) -> object:
    return x.contiguous() if isinstance(x, Tensor) and not channels_last else x


@graph_pass
def _use_channels_last(region: Region) -> None:
    graph = region.graph
    planned = [node for node in graph.nodes if node.args and node.kwargs.get("planned")]
    layers = [node for node in planned if _is_convertible(region.called(node))]
    entries = _spread(region, set(layers))
    # One layer does not repay the conversions, and a converted copy would miss a write to the original.
    if len(layers) < 2 or any(node.meta.get("volatile") for node in entries):
        return
    flags: dict[fx.Node, fx.Node] = {}
    for node, entry in entries.items():
        sensitive = [user for user in region.readers(node) if user not in entries]
        if not sensitive:
            continue
        if any((x.op == "call_module" and not region.kind(x)) or region.leads_to_untraced(x) for x in sensitive):
            sensitive = list(node.users)  # Untraced code may write into what it is given.
        if entry not in flags:
            with graph.inserting_before(entry):
                flags[entry] = graph.call_function(is_channels_last_in_float, (entry.args[0], module_node(entry)))
        with graph.inserting_after(node):
            restored = graph.call_function(restore_layout, (node, flags[entry]))
        for user in sensitive:
            user.replace_input_with(node, restored)
    for node in layers:
        with graph.inserting_before(node):
            x = graph.call_function(to_channels_last, (node.args[0], module_node(node), node.kwargs.get("source")))
        x.meta[CONVERTS_LAYOUT] = True
        node.update_arg(0, x)


def _is_convertible(layer: nn.Module | None) -> bool:
    """Return whether a module is a quantized layer that is to run channels-last.

    In that layout, the backward pass of a narrow, strided 1x1 convolution writes out of bounds.
    See https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or has_hooks(layer):
        return False
    narrow = min(layer.in_channels, layer.out_channels) // layer.groups < 16
    breaks_onednn = narrow and layer.kernel_size == (1, 1) and layer.stride != (1, 1)
    return not breaks_onednn and isinstance(layer, QuantizedLayer)


def _spread(region: Region, layers: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Return the nodes whose results will be channels-last, each with the layer at which that layout began."""
    entries: dict[fx.Node, fx.Node] = {}
    for node in region.graph.nodes:
        module = region.called(node)
        inherited = next((entries[each] for each in node.all_input_nodes if each in entries), None)
        indifferent = region.kind(node) in _INDIFFERENT and not (module is not None and has_hooks(module))
        if node in layers:
            entries[node] = inherited or node
        elif inherited and (indifferent or isinstance(module, FakeQuantize | RangeObserver)):
            entries[node] = inherited
    return entries
