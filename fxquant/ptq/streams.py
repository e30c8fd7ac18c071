"""Finds the sets of tensors that can all be multiplied by one factor per channel with no change to the model.

ReLU, pooling, sums and gating commute with a positive factor. A stream is what they connect. The factor enters in the
layers that write the stream, or as the gain of a quantizer, and leaves in the weights of the layers that read it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.custom_quantizer.inserter import snapshot
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.layout import restore_layout
from fxquant.graph.ops import Kind
from fxquant.graph.region import Region
from fxquant.graph.traced import regions_of
from fxquant.nn.layer import QuantizedLayer, output_channels
from fxquant.observer import RangeObserver
from fxquant.utils.groups import Groups
from fxquant.utils.modules import has_hooks

_COMMUTING = (Kind.RELU, Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.DROPOUT, Kind.DROP_PATH, Kind.IDENTITY)


@dataclass
class Stream:
    """``heads`` are those of the ``quantizers`` at which the factor has to enter as a gain."""

    writers: list[QuantizedLayer] = field(default_factory=list)
    readers: dict[QuantizedLayer, FakeQuantize] = field(default_factory=dict)
    quantizers: dict[FakeQuantize, None] = field(default_factory=dict)
    heads: set[FakeQuantize] = field(default_factory=set)
    observers: list[RangeObserver] = field(default_factory=list)
    width: int = 0
    free: bool = True  # Whether the export needs no Mul for the factor.

    @property
    def layer(self) -> Any:
        return next(layer for layer in (*self.writers, *self.readers) if not isinstance(layer, nn.Linear))

    def rescale(self, factor: Tensor) -> None:
        """Multiply the stream by ``factor`` [channels]. Weight grids and activation ranges are left stale."""
        for layer in self.writers:
            norm: Any = layer.bn
            if norm is None:
                layer.weight.mul_(layer.by_output_channel(factor, layer.weight))
            for term in (layer.bias,) if norm is None else (norm.weight, norm.bias):
                if term is not None:
                    term.mul_(factor)
        for head in self.heads:
            head.amplify(factor.reshape(-1, *[1] * len(self.layer.kernel_size)))
        for layer, source in self.readers.items():
            if source not in self.heads:  # A layer undoes the gain of its own input's quantizer by itself.
                layer.weight.div_(layer.by_input_channel(factor, layer.weight))


def find_streams(model: nn.Module) -> Iterator[Stream]:
    """The streams between the convolutions of a prepared model's graphs."""
    regions = list(regions_of(model))
    calls = Counter(region.called(node) for region in regions for node in region.graph.nodes)
    names = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    read = {id(r.fetch(node)) for r in regions for node in r.graph.nodes if node.op == "get_attr"}

    def is_private(layer: Any) -> bool:
        if not isinstance(layer, QuantizedLayer) or calls[layer] > 1 or layer.sites is not None or has_hooks(layer):
            return False
        # A fused BN also stands under its old name if other code can reach it.
        own = all(names[id(each)] == 1 and id(each) not in read for each in layer.parameters())
        return own and isinstance(layer._parameters.get("weight"), nn.Parameter)

    for region in regions:
        yield from _streams(region, {layer for layer in calls if is_private(layer)})


def _streams(region: Region, private: set[Any]) -> Iterator[Stream]:
    position = {node: index for index, node in enumerate(region.graph.nodes)}
    groups: Groups[Any] = Groups()
    passed: dict[fx.Node, list[fx.Node]] = {}  # The nodes that carry a factor, and the operands they take it from.
    for node in position:
        module, operands = region.called(node), _commutes_with(region, node, position)
        if operands and all(each in passed for each in operands):
            passed[node] = operands
        elif isinstance(module, FakeQuantize) or (module in private and _takes_factor(module, node)):
            passed[node] = []
        for other in [*passed.get(node, ()), *[module] * isinstance(module, FakeQuantize)]:
            groups.join(node, other)
    members = defaultdict(list)
    for node in passed:
        members[groups.find(node)].append(node)
    for nodes in members.values():
        if stream := _assemble(region, nodes, passed, private):
            yield stream


def _takes_factor(layer: Any, node: fx.Node) -> bool:
    affine = layer.bn is None or layer.bn.weight is not None
    return affine and layer.fused_activation != "relu6" and "shift" not in node.kwargs and hasattr(layer, "kernel_size")


def _commutes_with(region: Region, node: fx.Node, position: dict[fx.Node, int]) -> list[Any]:
    """The operands such that a factor on all of them is a factor on the result."""
    kind, operands, module = region.kind(node), region.operands(node), region.called(node)
    if isinstance(module, FakeQuantize | RangeObserver) or node.target in (restore_layout, snapshot):
        return [node.args[0]]
    name = type(module).__name__ if module else getattr(node.target, "__name__", node.target)
    if name == "mean":
        axes: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return operands if isinstance(axes, tuple | list) and set(axes) in ({2, 3}, {-1, -2}) else []
    if kind is Kind.RESHAPE and name in ("flatten", "Flatten", "view", "reshape"):
        return operands if _is_pooled(region, operands[0]) else []
    if kind is Kind.MUL and len(operands) == 2:
        return [min(operands, key=position.__getitem__)] if operands[0] is not operands[1] else []
    return operands if kind in _COMMUTING or (kind is Kind.ADD and len(operands) == 2) else []


def _is_pooled(region: Region, node: Any) -> bool:
    while node.target is restore_layout or isinstance(region.called(node), FakeQuantize | RangeObserver):
        node = node.args[0]
    return region.kind(node) is Kind.AVG_POOL


def _assemble(
    region: Region, nodes: list[fx.Node], passed: dict[fx.Node, list[fx.Node]], private: set[Any]
) -> Stream | None:
    stream, inner = Stream(), set()
    for node in nodes:
        module = region.called(node)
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
                stream.readers[layer] = module  # type: ignore[index]
            elif node not in passed.get(reader, ()) and getattr(reader.target, "__name__", "") != "is_channels_last":
                return None
    layers = [*stream.writers, *stream.readers]
    widths: set[Any] = {output_channels(each) for each in stream.writers}
    widths |= {each.in_features if isinstance(each, nn.Linear) else each.in_channels for each in stream.readers}
    ranks = {len(each.kernel_size) for each in layers if not isinstance(each, nn.Linear)}  # type: ignore[arg-type]
    stream.width = max(widths, default=0)
    linear_head = any(isinstance(layer, nn.Linear) and q in stream.heads for layer, q in stream.readers.items())
    fits = len(widths) == len(ranks) == 1 and not linear_head and stream.heads.isdisjoint(inner)
    return stream if fits and stream.readers and all(q.axis is None for q in stream.quantizers) else None


@torch.no_grad()
def weight_ranges(stream: Stream) -> tuple[Tensor, Tensor]:
    """The largest weight that writes each channel, with BN folded, and the largest that reads it."""
    written, read = [], []
    for layer in stream.writers:
        weight = layer.weight * layer.by_output_channel(layer.affine(layer.weight, None, None)[0], layer.weight)
        written.append(_largest(weight, layer.by_output_channel, output_channels(layer)))
    for layer, source in stream.readers.items():
        read.append(_largest(layer.rescaled(layer.weight, source), layer.by_input_channel, len(written[0])))
    return torch.stack(written).amax(0), torch.stack(read).amax(0)


def _largest(weight: Tensor, spread: Any, channels: int) -> Tensor:
    index = spread(torch.arange(channels, device=weight.device), weight).expand_as(weight)
    return weight.new_zeros(channels).scatter_reduce(0, index.reshape(-1), weight.abs().reshape(-1), "amax").float()
