"""Finds the sets of tensors that can all be multiplied by one factor per channel with no change to the model.

ReLU, pooling, sums and gating commute with a positive factor. A stream is what they connect. The factor enters in the
layers that write the stream, or as the gain of a quantizer, and leaves in the weights of the layers that read it.
It is kept in buffers beside the user's parameters, which stay as they are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.aliasing import snapshot
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn.layer import QuantizedLayer, output_channels
from fxquant.observer import RangeObserver
from fxquant.utils.groups import Groups
from fxquant.utils.modules import has_hooks

_COMMUTING = (Kind.RELU, Kind.DROPOUT, Kind.DROP_PATH, Kind.IDENTITY, Kind.UPSAMPLE)


@dataclass
class Stream:
    """``heads`` are those of the ``quantizers`` at which the factor has to enter as a gain."""

    writers: list[QuantizedLayer] = field(default_factory=list)
    readers: dict[QuantizedLayer, FakeQuantize] = field(default_factory=dict)
    quantizers: dict[FakeQuantize, None] = field(default_factory=dict)
    heads: set[FakeQuantize] = field(default_factory=set)
    observers: list[RangeObserver] = field(default_factory=list)
    width: int = 0
    rank: int = 0  # The number of spatial axes.
    free: bool = True  # Whether the export needs no Mul for the factor.

    def rescale(self, factor: Tensor) -> None:
        """Multiply the stream by ``factor`` [channels]. Weight grids and activation ranges are left stale."""
        factor = factor.detach().float()
        for quantizer in (*self.quantizers, *(layer.weight_fake_quant for layer in self.writers)):
            if quantizer in self.heads:
                quantizer.amplify(factor.reshape(-1, *[1] * self.rank))
            else:
                earlier = quantizer.input_factor
                quantizer.input_factor = factor.clone() if earlier is None else earlier * factor


def streams_in(regions: Sequence[Region]) -> Iterator[Stream]:
    """The streams between the convolutions of a prepared model's graphs."""
    calls = Counter(region.called(node) for region in regions for node in region.graph.nodes)
    private = {
        layer
        for layer, count in calls.items()
        if isinstance(layer, QuantizedLayer) and count == 1 and layer.sites is None and not has_hooks(layer)
    }
    for region in regions:
        passed = carriers(region, private)
        groups: Groups[Any] = Groups()
        for node, operands in passed.items():
            module = region.called(node)
            for other in [*operands, *[module] * isinstance(module, FakeQuantize)]:
                groups.join(node, other)
        members = defaultdict(list)
        for node in passed:
            members[groups.find(node)].append(node)
        for nodes in members.values():
            if stream := _assemble(region, nodes, passed, private):
                yield stream


def carriers(region: Region, writers: set[Any]) -> dict[fx.Node, list[fx.Node]]:
    """Return the nodes that could carry a factor, each with the operands that it would take it from."""
    position = {node: index for index, node in enumerate(region.graph.nodes)}
    passed: dict[fx.Node, list[fx.Node]] = {}
    for node in position:
        module, operands = region.called(node), _commutes_with(region, node, position)
        if operands and all(each in passed for each in operands):
            passed[node] = operands
        elif isinstance(module, FakeQuantize) or (module in writers and _takes_factor(module)):
            passed[node] = []
    return passed


def _takes_factor(layer: Any) -> bool:
    return layer.fused_activation != "relu6" and hasattr(layer, "kernel_size")


def _name(region: Region, node: fx.Node) -> str:
    module = region.called(node)
    return str(getattr(node.target, "__name__", node.target)) if module is None else type(module).__name__


def _commutes_with(region: Region, node: fx.Node, position: dict[fx.Node, int]) -> list[Any]:
    """The operands such that a factor on all of them is a factor on the result, if it stays on the channel axis."""
    kind, operands = region.kind(node), region.operands(node)
    if isinstance(region.called(node), FakeQuantize | RangeObserver) or node.target is snapshot:
        return [node.args[0]]
    if kind in (Kind.MAX_POOL, Kind.AVG_POOL):
        return operands if _pooled_axes(region, node) else []
    if kind is Kind.RESHAPE:
        return operands if _flattens(region, node) and _is_pooled_whole(region, operands[0]) else []
    if kind is Kind.MUL and len(operands) == 2:
        return [min(operands, key=position.__getitem__)] if operands[0] is not operands[1] else []
    return operands if kind in _COMMUTING or (kind is Kind.ADD and len(operands) == 2) else []


def _pooled_axes(region: Region, node: fx.Node) -> int:
    """How many of the last axes a pool works on. Zero if that is not known."""
    name = _name(region, node)
    if name == "mean":
        axes: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return 2 if isinstance(axes, tuple | list) and set(axes) in ({2, 3}, {-1, -2}) else 0
    return next((dims for dims in (1, 2, 3) if f"{dims}d" in name), 0)


def _flattens(region: Region, node: fx.Node) -> bool:
    """Whether a node keeps axis 0 and joins all the others."""
    name, module, options = _name(region, node), region.called(node), node.args[1:]
    if isinstance(module, nn.Flatten):
        return (module.start_dim, module.end_dim) == (1, -1)
    if name == "flatten":
        return (*options, *node.kwargs.values()) in ((1,), (1, -1))
    sizes: Any = options[0] if len(options) == 1 and isinstance(options[0], tuple | list) else options
    return name in ("view", "reshape") and len(sizes) == 2


def _is_pooled_whole(region: Region, node: Any) -> bool:
    """Whether a node's spatial axes all have length 1. A reader's width then shows that a row holds the channels."""
    while isinstance(region.called(node), FakeQuantize | RangeObserver):
        node = node.args[0]
    name = _name(region, node).lower()
    if region.kind(node) is not Kind.AVG_POOL or "adaptive" not in name:
        return name == "mean"
    module: Any = region.called(node)
    size = (*node.args[1:], *node.kwargs.values())[0] if module is None else module.output_size
    return size == 1 or (isinstance(size, tuple | list) and set(size) == {1})


def drops_spatial_axes(region: Region, node: fx.Node) -> bool:
    """Return whether a node that carries a factor leaves the channels as the last axis."""
    keeps = node.args[2] if len(node.args) > 2 else node.kwargs.get("keepdim")
    return region.kind(node) is Kind.RESHAPE or (_name(region, node) == "mean" and not keeps)


def _assemble(
    region: Region, nodes: list[fx.Node], passed: dict[fx.Node, list[fx.Node]], private: set[Any]
) -> Stream | None:
    stream, inner = Stream(), set()
    flat: set[fx.Node] = set()  # The nodes whose last axis is the channels.
    ranks: set[int] = set()
    for node in nodes:
        module, kind = region.called(node), region.kind(node)
        if any(each in flat for each in passed[node]):
            if kind in (Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE) or not flat.issuperset(passed[node]):
                return None
            flat.add(node)
        elif passed[node] and drops_spatial_axes(region, node):
            flat.add(node)
        if kind in (Kind.MAX_POOL, Kind.AVG_POOL):
            ranks.add(_pooled_axes(region, node))
        if isinstance(module, QuantizedLayer):
            stream.writers.append(module)
        elif isinstance(module, RangeObserver):
            stream.observers.append(module)
        elif isinstance(module, FakeQuantize):
            stream.quantizers[module] = None
            if not passed[node]:
                stream.heads.add(module)
                # An unsigned grid does ReLU6's work, and the export then folds the gain.
                stream.free &= module.ceiling is not None and region.called(node.args[0]) in private  # type: ignore[arg-type]
            elif not node.kwargs.get("on_grid"):
                inner.add(module)
        for reader in region.readers(node):
            layer = region.called(reader)
            if layer in private and reader.args[0] is node and isinstance(module, FakeQuantize):
                if isinstance(layer, nn.Linear) != (node in flat):
                    return None  # It reads another axis.
                stream.readers[layer] = module  # type: ignore[index]
            elif node not in passed.get(reader, ()):
                return None
    widths: set[Any] = {output_channels(each) for each in stream.writers}
    widths |= {each.in_features if isinstance(each, nn.Linear) else each.in_channels for each in stream.readers}
    layers: list[Any] = [each for each in (*stream.writers, *stream.readers) if not isinstance(each, nn.Linear)]
    ranks |= {len(each.kernel_size) for each in layers}
    stream.width, stream.rank = max(widths, default=0), max(ranks, default=0)
    linear_head = any(isinstance(layer, nn.Linear) and q in stream.heads for layer, q in stream.readers.items())
    fits = layers and len(widths) == len(ranks) == 1 and not linear_head and stream.heads.isdisjoint(inner)
    return stream if fits and stream.readers and all(q.axis is None for q in stream.quantizers) else None
