"""Finds the sets of tensors that can all be multiplied by one factor per channel with no change to the model.

ReLU, pooling, sums and gating commute with a positive factor. An equalization group is a set of tensors that they
connect. The factor enters in the layers that write the group, or as the smoothing scale of a quantizer, and leaves in
the weights of the layers that read it. It is kept in buffers beside the user's parameters, which stay as they are.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, fx, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import drops_pooled_axes, flattens_to_rows, pooled_axes, pools_globally
from fxquant.graph.passes.in_place import snapshot
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.observer import RangeObserver
from fxquant.utils.groups import Groups
from fxquant.utils.modules import has_hooks

_COMMUTING = (Kind.RELU, Kind.DROPOUT, Kind.DROP_PATH, Kind.IDENTITY, Kind.UPSAMPLE)
_POOLS = (Kind.MAX_POOL, Kind.AVG_POOL)

Carriers = dict[fx.Node, list[fx.Node]]


@dataclass
class EqualizationGroup:
    """The layers, quantizers and range observers around the tensors that share one factor."""

    writers: list[QuantizedLayer] = field(default_factory=list)
    readers: dict[QuantizedLayer, FakeQuantize] = field(default_factory=dict)  # Each with the quantizer of its input.
    quantizers: dict[FakeQuantize, None] = field(default_factory=dict)
    heads: set[FakeQuantize] = field(default_factory=set)  # The quantizers that bring it in as a smoothing scale.
    observers: list[RangeObserver] = field(default_factory=list)
    width: int = 0  # The number of channels.
    rank: int = 0  # The number of spatial axes.
    free: bool = True  # Whether the export needs no Mul for the factor.

    def rescale(self, factor: Tensor) -> None:
        """Multiply the group by ``factor`` [channels]. Weight grids and activation ranges are left stale."""
        factor = factor.detach().float()
        for quantizer in (*self.quantizers, *(layer.weight_fake_quant for layer in self.writers)):
            if quantizer in self.heads:
                quantizer.add_smoothing_scale(factor.reshape(-1, *[1] * self.rank))
            else:
                earlier = quantizer.input_factor
                quantizer.input_factor = factor.clone() if earlier is None else earlier * factor


def equalization_groups(regions: Sequence[Region]) -> Iterator[EqualizationGroup]:
    """Yield the groups between the convolutions of a prepared model's graphs."""
    calls = Counter(module for region in regions for module in region.called_modules())
    called_once = {
        layer
        for layer, count in calls.items()
        if isinstance(layer, QuantizedLayer) and count == 1 and layer.sites is None and not has_hooks(layer)
    }
    for region in regions:
        carried = carriers(region, called_once)
        connected: Groups[fx.Node | nn.Module] = Groups()
        for node, operands in carried.items():
            for operand in operands:
                connected.join(node, operand)
            if isinstance(quantizer := region.called(node), FakeQuantize):
                connected.join(node, quantizer)
        members = defaultdict(list)
        for node in carried:
            members[connected.find(node)].append(node)
        for nodes in members.values():
            if group := _assemble(region, nodes, carried, called_once):
                yield group


def carriers(region: Region, writers: Container[QuantizedLayer]) -> Carriers:
    """Return the nodes that could carry a factor, each with the operands that it would take it from."""
    position = {node: index for index, node in enumerate(region.graph.nodes)}
    carried: Carriers = {}
    for node in position:
        module, operands = region.called(node), _commuting_operands(region, node, position)
        if operands and all(each in carried for each in operands):
            carried[node] = operands
        elif isinstance(module, QuantizedLayer):
            if module in writers and module.fused_activation != "relu6" and layer_kind(module).spatial_dims:
                carried[node] = []
        elif isinstance(module, FakeQuantize):
            carried[node] = []
    return carried


def _commuting_operands(region: Region, node: fx.Node, position: dict[fx.Node, int]) -> list[fx.Node]:
    """Return the operands such that a factor on all of them is the same factor on the channels of the result."""
    module, kind, operands = region.called(node), region.kind(node), region.operands(node)
    if isinstance(module, FakeQuantize | RangeObserver) or node.target is snapshot:
        return node.all_input_nodes[:1]
    if kind in _POOLS:
        return operands if pooled_axes(node, module) else []
    if kind is Kind.RESHAPE:  # The width of a reader then shows that a row holds the channels.
        return operands if flattens_to_rows(node, module) and _is_pooled_globally(region, operands[0]) else []
    if kind is Kind.MUL and len(operands) == 2:  # The later operand is taken for the gate.
        return [min(operands, key=position.__getitem__)] if operands[0] is not operands[1] else []
    return operands if kind in _COMMUTING or (kind is Kind.ADD and len(operands) == 2) else []


def _is_pooled_globally(region: Region, node: fx.Node) -> bool:
    while isinstance(region.called(node), FakeQuantize | RangeObserver):
        node = node.all_input_nodes[0]
    return region.kind(node) is Kind.AVG_POOL and pools_globally(node, region.called(node))


def drops_spatial_axes(region: Region, node: fx.Node) -> bool:
    """Return whether a node that carries a factor leaves the channels as the last axis."""
    return region.kind(node) is Kind.RESHAPE or drops_pooled_axes(node, region.called(node))


def _assemble(
    region: Region, nodes: list[fx.Node], carried: Carriers, called_once: Container[object]
) -> EqualizationGroup | None:
    """Return the group of connected ``nodes``, or None if a factor on them would not cancel."""
    group = EqualizationGroup()
    inner: set[FakeQuantize] = set()  # The quantizers that round a tensor which has the factor already.
    flat: set[fx.Node] = set()  # The nodes whose last axis is the channels.
    ranks: set[int] = set()
    for node in nodes:
        module, kind = region.called(node), region.kind(node)
        if any(each in flat for each in carried[node]):
            if kind in (*_POOLS, Kind.UPSAMPLE) or not flat.issuperset(carried[node]):
                return None
            flat.add(node)
        elif carried[node] and drops_spatial_axes(region, node):
            flat.add(node)
        if kind in _POOLS:
            ranks.add(pooled_axes(node, module))
        if isinstance(module, QuantizedLayer):
            group.writers.append(module)
        elif isinstance(module, RangeObserver):
            group.observers.append(module)
        elif isinstance(module, FakeQuantize):
            group.quantizers[module] = None
            if not carried[node]:
                group.heads.add(module)
                # An unsigned grid does ReLU6's work, and the export then folds the smoothing scale.
                group.free &= module.ceiling is not None and region.called(node.all_input_nodes[0]) in called_once
            elif not node.kwargs.get("on_grid"):
                inner.add(module)
        for reader in region.readers(node):
            if region.called(reader) in called_once and reader.args[0] is node and isinstance(module, FakeQuantize):
                layer = region.fetch(reader)
                if (layer_kind(layer).spatial_dims == 0) != (node in flat):
                    return None  # It reads another axis.
                group.readers[layer] = module
            elif node not in carried.get(reader, ()):
                return None
    writers, readers = list(map(layer_kind, group.writers)), list(map(layer_kind, group.readers))
    widths = {each.output_channels for each in writers} | {each.input_channels for each in readers}
    spatial = {each.spatial_dims for each in (*writers, *readers)} - {0}
    ranks |= spatial
    group.width, group.rank = max(widths, default=0), max(ranks, default=0)
    flat_head = any(not layer_kind(layer).spatial_dims and q in group.heads for layer, q in group.readers.items())
    fits = spatial and len(widths) == len(ranks) == 1 and not flat_head and group.heads.isdisjoint(inner)
    return group if fits and group.readers and all(q.axis is None for q in group.quantizers) else None
