"""Runs convolutions channels-last, which is much faster on a CPU and on tensor cores, without letting that show.

The input of each layer is converted. The layout then spreads through operations that do not care about it, and is
undone before any that might: a view, dropout (whose mask follows memory order), untraced code or the output.
To undo it, the graph computes beside each converted tensor the order that its axes have in the float model's memory.
The paths that lower a chain or a float convolution need this layout.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx, nn

from fxquant.accel.chains import Started
from fxquant.accel.conditions import is_on_known_device
from fxquant.accel.graphs import CONVERTS_LAYOUT, READS_SHAPES, graph_pass, module_node
from fxquant.accel.layouts import has_channels_innermost, in_layout, is_channels_last
from fxquant.accel.recomputation import recomputable, stand_in
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import name_of
from fxquant.graph.region import Region
from fxquant.kinds import ARITHMETIC, Kind
from fxquant.nn import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.modules import has_hooks

Order = tuple[int, ...]  # The axes of a tensor, from the outermost in memory to the innermost.
_CONTIGUOUS, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)
_ELEMENTWISE = ARITHMETIC | {Kind.RELU, Kind.RELU6, Kind.ACTIVATION, Kind.DROP_PATH}
_ON_MAPS = {Kind.CONCAT, Kind.BATCH_NORM, Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.RESIZE}


@fast_path("channels_last")
def applies(x: Tensor, layer: QuantizedLayer, source: FakeQuantize | None) -> bool:
    return x.dim() == 4 and layer.is_active(source)


def to_channels_last(x: object, layer: QuantizedLayer, source: FakeQuantize | None) -> object:
    if not (isinstance(x, Tensor) and is_on_known_device(x)) or is_channels_last(x) or not applies(x, layer, source):
        return x
    y, for_x = in_layout(x, torch.channels_last), stand_in(x)
    return y if for_x is None else recomputable(y, functools.partial(in_layout, layout=torch.channels_last), for_x)


def restore_layout(x: object, order: Order) -> object:
    """Return ``x`` with its axes in the float model's ``order``."""
    if order == _CHANNELS_LAST or not (isinstance(x, Tensor) and is_on_known_device(x) and x.dim() == len(order)):
        return x  # No conversion has changed its layout.
    if order == _CONTIGUOUS:
        return in_layout(x, torch.contiguous_format)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def order_after_layer(x: Order | Tensor, layer: nn.Module) -> Order:
    """Return the order of a float layer's result. Of a converted input, only the order is given."""
    weight = layer._parameters.get("weight")
    last = has_channels_innermost(x) if isinstance(x, Tensor) else x == _CHANNELS_LAST
    return _CHANNELS_LAST if last or (weight is not None and has_channels_innermost(weight)) else _CONTIGUOUS


def order_after_maps(*maps: Order | Tensor) -> Order:
    """Return the order of the result of an operation on feature maps. Of converted ones, only the orders are given."""
    last = all(has_channels_innermost(x) if isinstance(x, Tensor) else x == _CHANNELS_LAST for x in maps)
    return _CHANNELS_LAST if last else _CONTIGUOUS


def order_after_arithmetic(operands: tuple[object, object], orders: tuple[Order, Order], in_place: bool) -> Order:
    """Return the order of an elementwise result. An operand that was not converted has an empty order."""
    if orders[0] == orders[1]:
        return orders[0]
    tensors = [(x.y if isinstance(x, Started) else x, order) for x, order in zip(operands, orders, strict=True)]
    layouts = [(x.shape, x.stride(), order) for x, order in tensors if isinstance(x, Tensor)]
    find = _order_of_sum if torch.compiler.is_compiling() else _cached_order_of_sum
    return find(*layouts[: 1 if in_place else 2])


def _order_of_sum(*layouts: tuple[torch.Size, tuple[int, ...], Order]) -> Order:
    """Try it on blank tensors, since torch's rule weighs the sizes and strides of both operands, axis by axis."""
    blanks = [
        torch.empty_permuted(shape, order, dtype=torch.uint8, device="cpu")
        if len(order) == len(shape)
        else torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu")
        for shape, strides, order in layouts
    ]
    total = functools.reduce(torch.add, blanks)
    # Of two axes with one stride, the longer is the outer. Axes are counted since torch.compile sorts no dynamic sizes.
    spans = [stride * (size + 1) for stride, size in zip(total.stride(), total.shape, strict=True)]
    depths = [len([other for other in spans if other > span]) for span in spans]
    return tuple(sorted(range(len(spans)), key=lambda axis: depths[axis]))


_cached_order_of_sum = functools.lru_cache(4096)(_order_of_sum)


@graph_pass
def _use_channels_last(region: Region) -> None:
    graph = region.graph
    planned = [node for node in graph.nodes if node.args and node.kwargs.get("planned")]
    layers = [node for node in planned if _is_convertible(region.called(node))]
    converted = _spread(region, set(layers))
    # One layer does not repay the conversions, and a converted copy would miss a write to the original.
    if len(layers) < 2 or any(node.meta.get("volatile") for node in converted):
        return
    exits = {node: _sensitive_users(region, node, converted) for node in converted}
    orders: dict[fx.Node, fx.Node] = {}
    for node, operands in converted.items():
        orders[node] = _add_order(region, node, operands, orders)
    for node, users in exits.items():
        if users:
            with graph.inserting_after(node):
                restored = graph.call_function(restore_layout, (node, orders[node]))
            for user in users:
                user.replace_input_with(node, restored)
    for order in reversed(dict.fromkeys(orders.values())):
        if not order.users:
            graph.erase_node(order)
    copies: dict[object, fx.Node] = {}  # Layers that read one rounded tensor share its conversion.
    for node in layers:
        given, source = node.args[0], node.kwargs.get("source")
        with graph.inserting_before(node):
            x = graph.call_function(to_channels_last, (copies.get(given, given), module_node(node), source))
        if isinstance(given, fx.Node) and given not in converted and not given.meta.get("volatile"):
            copies[given] = x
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


def _spread(region: Region, layers: set[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """Return the nodes whose results may have another layout than in the float model, each with its operands."""
    converted: dict[fx.Node, list[fx.Node]] = {}
    for node in region.graph.nodes:
        module, operands = region.called(node), []
        if isinstance(module, FakeQuantize | RangeObserver) or node in layers or _drops_nothing(module):
            operands = node.all_input_nodes[:1]
        elif region.kind(node) in _ELEMENTWISE | _ON_MAPS and not (module is not None and has_hooks(module)):
            operands = region.operands(node)
        if node in layers or (converted.keys() & operands and not _is_mean(region, node)):
            converted[node] = operands
    return converted


def _drops_nothing(module: nn.Module | None) -> bool:
    return type(module) is nn.Dropout and not module.p and not has_hooks(module)


def _is_mean(region: Region, node: fx.Node) -> bool:
    """Return whether a node is a mean, whose result is contiguous whatever it reads."""
    return region.kind(node) is Kind.AVG_POOL and name_of(node, region.called(node)) == "mean"


def _sensitive_users(region: Region, node: fx.Node, converted: dict[fx.Node, list[fx.Node]]) -> list[fx.Node]:
    """Return the users that must get the result of ``node`` in its float layout."""
    users = [user for user in region.readers(node) if user not in converted and not _is_mean(region, user)]
    if any((x.op == "call_module" and not region.kind(x)) or region.leads_to_untraced(x) for x in users):
        return list(node.users)  # Untraced code may write into what it is given.
    return users


def _add_order(region: Region, node: fx.Node, operands: list[fx.Node], orders: dict[fx.Node, fx.Node]) -> fx.Node:
    """Return the node that gives the order of a converted node. Most operations keep that of their operand."""

    def call(function: Callable[..., Order], *args: fx.node.Argument) -> fx.Node:
        with region.graph.inserting_before(node):
            order = region.graph.call_function(function, args)
        order.meta[READS_SHAPES] = True
        return order

    given = [orders.get(each, each) for each in operands]
    if isinstance(region.called(node), QuantizedLayer):
        return call(order_after_layer, given[0], module_node(node))
    meet = len(set(given)) > 1
    if region.kind(node) in _ON_MAPS and (meet or given[0].target is order_after_arithmetic):
        return call(order_after_maps, *given)
    if meet:
        pair = tuple(orders.get(each, ()) for each in operands)
        return call(order_after_arithmetic, tuple(operands), pair, region.is_in_place(node))
    return given[0]
