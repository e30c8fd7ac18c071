"""Groups the tensors that must be quantized into quantizers: one per tensor, unless the runtime shares a scale."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from math import inf

from torch import fx, nn

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.plan import Tap, TensorPlan
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.groups import Groups

# For each node, the readers that want it quantized, and how.
Demands = dict[fx.Node, dict[fx.Node, QuantizerSettings]]
_Key = tuple[fx.Node, QuantizerSettings]
# Beyond these, an activation is constant to within 0.001.
_SATURATION = {"hardswish": (-3.0, inf), "silu": (-9.5, inf), "mish": (-9.5, inf), "gelu": (-3.6, inf)}
_SATURATION |= {"hardsigmoid": (-3.0, 3.0), "sigmoid": (-7.0, 7.0), "tanh": (-4.0, 4.0)}
_KEEPS_BOUNDS = (Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.RESHAPE, Kind.CONCAT, Kind.DROPOUT)


def group_tensors(region: Region, backend: Backend, demands: Demands) -> list[TensorPlan]:
    position = {node: index for index, node in enumerate(region.graph.nodes)}
    ceilings = _ceilings(region)
    readers: dict[_Key, dict[fx.Node, None]] = defaultdict(dict)
    for node in position:
        for reader, settings in demands.get(node, {}).items():
            if backend.unsigned_after_relu and node in ceilings and settings.scheme.symmetry:
                settings = replace(settings, scheme=replace(settings.scheme, unsigned=True))
            readers[node, settings][reader] = None

    groups: Groups[_Key] = Groups()
    on_grid: set[_Key] = set()

    def trail_to_quantized(node: fx.Node, settings: QuantizerSettings) -> list[fx.Node]:
        """``node`` and what it rearranges, back to a concatenation, a quantized tensor or anything else."""
        trail = [node]
        while region.kind(node) in backend.shares_scale - {Kind.CONCAT} and node not in region.volatile:
            if len(operands := region.operands(node)) != 1 or operands[0] in region.volatile:
                break
            trail.append(node := operands[0])
            if (node, settings) in readers:
                break
        return trail

    for node, settings in list(readers):
        if settings.scheme.per_channel:
            continue
        trail = trail_to_quantized(node, settings)
        if len(trail) > 1 and (trail[-1], settings) in readers:
            for result, source in pairwise(trail):
                readers[source, settings][result] = None
                groups.join((result, settings), (source, settings))
                on_grid.add((result, settings))
        elif region.kind(trail[-1]) is Kind.CONCAT and Kind.CONCAT in backend.shares_scale:
            for part in region.operands(trail[-1]):
                if (part, settings) in readers:
                    groups.join((node, settings), (part, settings))

    members: dict[_Key, list[_Key]] = defaultdict(list)
    for key in sorted(readers, key=lambda key: position[key[0]]):
        members[groups.find(key)].append(key)
    plans, taken = [], Counter[str]()
    for keys in members.values():
        first, settings = keys[0]
        taps = []
        for key in keys:
            node, wanting = key[0], sorted(readers[key], key=position.__getitem__)
            names = tuple(reader.name for reader in wanting)
            # Untraced code, too, may write into a tensor between two of its readers.
            opaque = any(
                user.op == "call_module" and not region.op(user) and user not in wanting for user in node.users
            )
            apart = node in region.volatile or (opaque and key not in on_grid)
            for some in [(name,) for name in names] if apart else [names]:
                taps.append(Tap(node.name, some, key in on_grid, node in region.volatile))
        suffix = f"_{taken[first.name]}" if taken[first.name] else ""
        taken[first.name] += 1
        # An unsigned grid that ends within ReLU6's range lets the runtime drop the clip.
        highest = max(ceilings.get(key[0], inf) for key in keys)
        ceiling = highest if highest < inf and not settings.scheme.signed else None
        axis, channels = _channels(region, list(readers[keys[0]])) if settings.scheme.per_channel else (None, 1)
        name = f"{first.name}{suffix}_post_act_fake_quantizer"
        non_negative = all(key[0] in ceilings for key in keys)
        dropped = any(key in on_grid and region.kind(key[0]) in (Kind.DROPOUT, Kind.DROP_PATH) for key in keys)
        plans.append(
            TensorPlan(
                name,
                settings,
                tuple(taps),
                axis,
                channels,
                ceiling,
                None,
                non_negative,
                dropped,
                _saturation(region, [reader for key in keys for reader in readers[key]]),
            )
        )
    return plans


def _saturation(region: Region, readers: list[fx.Node]) -> tuple[float, float] | None:
    if len(readers) > 1 or region.kind(readers[0]) is not Kind.ACTIVATION:
        return None
    module, target = region.called(readers[0]), readers[0].target
    name = str(getattr(target, "__name__", target)) if module is None else type(module).__name__
    return _SATURATION.get(name.lower().rstrip("_"))


def _ceilings(region: Region) -> dict[fx.Node, float]:
    """The nodes that cannot be negative, each with an upper bound."""
    bounds = {Kind.RELU.value: inf, Kind.RELU6.value: 6.0}
    found: dict[fx.Node, float] = {}
    for node in region.graph.nodes:
        kind, layer, operands = region.kind(node), region.called(node), region.operands(node)
        last_step = layer.fused_activation if isinstance(layer, QuantizedLayer) else kind and kind.value
        if node in region.volatile:
            continue
        if last_step in bounds:
            found[node] = bounds[last_step]
        elif kind in _KEEPS_BOUNDS and operands and all(each in found for each in operands):
            found[node] = inf if kind is Kind.DROPOUT else max(found[each] for each in operands)
    return found


def input_channels(layer: nn.Module | None) -> tuple[int | None, int]:
    """The channel axis of a layer's input, counted from the end, and its length."""
    if isinstance(layer, nn.Linear):
        return -1, layer.in_features
    if isinstance(layer, QuantizedLayer):
        return -1 - len(layer.kernel_size), layer.in_channels  # type: ignore[arg-type,return-value]
    return None, 1


def _channels(region: Region, readers: list[fx.Node]) -> tuple[int | None, int]:
    """Only a layer says, before any data is seen, how many channels its input has."""
    known = (input_channels(region.called(reader)) for reader in readers)
    return next((each for each in known if each[0] is not None), (None, 1))
