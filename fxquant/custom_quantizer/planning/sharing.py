"""Groups the tensors that must be quantized into quantizers: one per tensor, unless the runtime shares a scale."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from math import inf

from torch import fx

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.plan import QUANTIZER_SUFFIX, Tap, TensorPlan
from fxquant.custom_quantizer.planning.products import input_channels
from fxquant.custom_quantizer.planning.view import RegionView
from fxquant.kinds import Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.groups import Groups

Demands = dict[fx.Node, dict[fx.Node, QuantizerSettings]]  # For each node, the readers that want it quantized, and how.
_Key = tuple[fx.Node, QuantizerSettings]  # A tensor, rounded in one way.
# Beyond these, an activation is constant to within 0.001.
_SATURATION = {"hardswish": (-3.0, inf), "silu": (-9.5, inf), "mish": (-9.5, inf), "gelu": (-3.6, inf)}
_SATURATION |= {"hardsigmoid": (-3.0, 3.0), "sigmoid": (-7.0, 7.0), "tanh": (-4.0, 4.0)}
_KEEPS_BOUNDS = (Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.RESHAPE, Kind.CONCAT, Kind.DROPOUT)


class ScaleSharing:
    """Finds the quantizers that meet ``demands``."""

    def __init__(self, graph: RegionView, backend: Backend, demands: Demands) -> None:
        self.graph, self.region, self.shares_scale = graph, graph.region, backend.shares_scale
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.ceilings = _ceilings(graph)
        self.readers: dict[_Key, dict[fx.Node, None]] = defaultdict(dict)
        self.groups: Groups[_Key] = Groups()
        self.on_grid: set[_Key] = set()
        for node in graph.nodes:
            for reader, settings in demands.get(node, {}).items():
                if backend.unsigned_after_relu and node in self.ceilings and settings.scheme.symmetry:
                    settings = replace(settings, scheme=replace(settings.scheme, unsigned=True))
                self.readers[node, settings][reader] = None
        for node, settings in list(self.readers):
            if not (settings.scheme.per_channel or settings.scheme.block_size or settings.scheme.dynamic):
                self._share(node, settings)

    def _share(self, node: fx.Node, settings: QuantizerSettings) -> None:
        """Put a tensor into one group with the quantized tensors that it rearranges or concatenates."""
        trail = [source := node]
        while self.graph.kind(source) in self.shares_scale - {Kind.CONCAT} and source not in self.region.volatile:
            if len(operands := self.graph.operands(source)) != 1 or operands[0] in self.region.volatile:
                break
            trail.append(source := operands[0])
            if (source, settings) in self.readers:
                for later, earlier in pairwise(trail):
                    self.readers[earlier, settings][later] = None
                    self.groups.join((later, settings), (earlier, settings))
                    self.on_grid.add((later, settings))
                return
        if self.graph.kind(source) is Kind.CONCAT and Kind.CONCAT in self.shares_scale:
            for part in self.graph.operands(source):
                if (part, settings) in self.readers:
                    self.groups.join((node, settings), (part, settings))

    def plans(self) -> list[TensorPlan]:
        """Return the plan of each quantizer, in the order of the graph."""
        members: dict[_Key, list[_Key]] = defaultdict(list)
        for key in sorted(self.readers, key=lambda key: self.position[key[0]]):
            members[self.groups.find(key)].append(key)
        plans, taken = [], Counter[str]()
        for keys in members.values():
            name = keys[0][0].name
            plans.append(self._plan(f"{name}_{taken[name]}" if taken[name] else name, keys))
            taken[name] += 1
        return plans

    def _plan(self, name: str, keys: list[_Key]) -> TensorPlan:
        settings, readers = keys[0][1], [reader for key in keys for reader in self.readers[key]]
        # Only a layer says, before any data is seen, how many channels its input has.
        known = (input_channels(self.region.called(x)) for x in self.readers[keys[0]] if settings.scheme.per_channel)
        axis, channels = next((each for each in known if each[0] is not None), (None, 1))
        highest = max(self.ceilings.get(node, inf) for node, _ in keys)
        feeds_activation = len(readers) == 1 and self.graph.kind(readers[0]) is Kind.ACTIVATION
        return TensorPlan(
            name + QUANTIZER_SUFFIX,
            settings,
            tuple(tap for key in keys for tap in self._taps(key)),
            axis,
            channels,
            # An unsigned grid that ends within ReLU6's range lets the runtime drop the clip.
            ceiling=highest if highest < inf and not settings.scheme.signed else None,
            non_negative=all(node in self.ceilings for node, _ in keys),
            dropped=any(x in self.on_grid and self.graph.kind(x[0]) in (Kind.DROPOUT, Kind.DROP_PATH) for x in keys),
            saturation=_SATURATION.get(self.graph.spelling(readers[0])) if feeds_activation else None,
        )

    def _taps(self, key: _Key) -> list[Tap]:
        """Return one tap for all readers of a tensor, or one for each if the tensor may change between them."""
        node, readers = key[0], self.readers[key]
        names = tuple(reader.name for reader in sorted(readers, key=self.position.__getitem__))
        on_grid, volatile = key in self.on_grid, node in self.region.volatile
        reaches_untraced = any(
            (x.op == "call_module" and not self.graph.kind(x)) or self.region.leads_to_untraced(x)
            for x in node.users
            if x not in readers
        )
        may_change = volatile or (reaches_untraced and not on_grid)
        return [Tap(node.name, some, on_grid, volatile) for some in ([(x,) for x in names] if may_change else [names])]


def _ceilings(graph: RegionView) -> dict[fx.Node, float]:
    """Return the nodes that cannot be negative, each with an upper bound."""
    bounds = {Kind.RELU.value: inf, Kind.RELU6.value: 6.0}
    found: dict[fx.Node, float] = {}
    for node in graph.nodes:
        kind, layer, operands = graph.kind(node), graph.region.called(node), graph.operands(node)
        last_step = layer.fused_activation if isinstance(layer, QuantizedLayer) else kind and kind.value
        if node in graph.region.volatile:
            continue
        if last_step in bounds:
            found[node] = bounds[last_step]
        elif kind in _KEEPS_BOUNDS and operands and all(each in found for each in operands):
            found[node] = inf if kind is Kind.DROPOUT else max(found[each] for each in operands)
    return found
