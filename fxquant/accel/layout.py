"""Runs convolutions channels-last, which is much faster on a CPU, without letting that show.

A layer converts its input. The layout then spreads through operations that do not care about it, and is undone
before any that might: a view, dropout (whose mask follows memory order), untraced code or the output.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.accel.pool import LeanMaxPool
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.region import Region
from fxquant.kinds import ARITHMETIC, Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.modules import extend, has_hooks

_INDIFFERENT = ARITHMETIC | {
    *(Kind.CONCAT, Kind.RELU, Kind.RELU6, Kind.ACTIVATION, Kind.BATCH_NORM, Kind.DROP_PATH),
    *(Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.RESIZE),
}


def is_channels_last(x: Tensor, layer: nn.Module) -> bool:
    """Whether the float layer would have given a channels-last result."""
    if torch.compiler.is_exporting():
        return False
    tensors = (x, layer._parameters.get("weight"))
    return any(each is not None and each.dim() == 4 and each.stride(1) < each.stride(3) for each in tensors)


def restore_layout(x: Any, channels_last: bool) -> Any:
    return x.contiguous() if isinstance(x, Tensor) and not channels_last else x


def _breaks_onednn(layer: Any) -> bool:
    """Channels-last, the backward pass of a narrow, strided 1x1 convolution writes out of bounds.

    See https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    narrow = min(layer.in_channels, layer.out_channels) // layer.groups < 16
    return narrow and layer.kernel_size == (1, 1) and layer.stride != (1, 1)


def use_channels_last(region: Region) -> None:
    layers = {
        node
        for node in region.graph.nodes
        if isinstance(layer := region.called(node), QuantizedLayer)
        and isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)
        and not has_hooks(layer)
        and not _breaks_onednn(layer)
    }
    entry: dict[fx.Node, fx.Node] = {}  # For each channels-last node, the layer at which that layout began.
    for node in region.graph.nodes:
        module = region.called(node)
        inherited = next((entry[each] for each in node.all_input_nodes if each in entry), None)
        indifferent = region.kind(node) in _INDIFFERENT and not (module is not None and has_hooks(module))
        if node in layers:
            entry[node] = inherited or node
        elif inherited and (indifferent or isinstance(module, FakeQuantize | RangeObserver)):
            entry[node] = inherited
    # One layer does not repay the conversions, and a converted copy would miss a write to the original.
    if len(layers) < 2 or any(node.meta.get("volatile") for node in entry):
        return
    flags: dict[fx.Node, fx.Node] = {}
    for node, first in entry.items():
        sensitive = [user for user in region.readers(node) if user not in entry]
        if not sensitive:
            continue
        if any(user.op == "call_module" and region.kind(user) is None for user in sensitive):
            sensitive = list(node.users)  # Untraced code may write into what it is given.
        if first not in flags:
            with region.graph.inserting_before(first):
                layer_node = region.graph.create_node("get_attr", first.target)
                flags[first] = region.graph.call_function(is_channels_last, (first.args[0], layer_node))
        with region.graph.inserting_after(node):
            restored = region.graph.call_function(restore_layout, (node, flags[first]))
        for user in sensitive:
            user.replace_input_with(node, restored)
    for node in entry:
        if type(pool := region.called(node)) is nn.MaxPool2d:
            extend(pool, LeanMaxPool)
    for node in layers:
        node.update_kwarg("channels_last", True)
