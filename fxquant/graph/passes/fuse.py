"""Fuses what follows a layer into it:  layer -> BN -> * constant -> + constant -> ReLU, each step optional.

A step is fused only where that is exact: nothing else reads the tensor before it, no hook could see it, and every
call of the layer is followed by the same step. Constants stay in the graph and are handed to the layer, so they
can go on training.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, fx, nn
from torch.fx.node import Argument

from fxquant.graph.ops import module_op
from fxquant.graph.origin import Origin, origin_of
from fxquant.graph.region import Region
from fxquant.graph.tracing.capture import Capture
from fxquant.kinds import ARITHMETIC, LAYERS, RECTIFIERS, Kind
from fxquant.nn.batch_norm import has_statistics
from fxquant.nn.layer import QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.utils.modules import has_hooks, retract

_LARGEST_SHIFT = 1e4  # Anything larger is a mask, which has no place in a bias.


@dataclass
class _Call:
    """One call of a layer, and the nodes after it that are fused so far."""

    region: Region
    node: fx.Node
    fused: list[fx.Node] = field(default_factory=list)

    @property
    def end(self) -> fx.Node:
        return self.fused[-1] if self.fused else self.node

    def follower(self, *kinds: Kind) -> fx.Node | None:
        """Return the only reader of the fused result, if it is of one of these kinds and has no hook."""
        readers = self.region.readers(self.end)
        if len(readers) != 1 or self.region.kind(readers[0]) not in kinds:
            return None
        module = self.region.called(readers[0])
        return None if module is not None and has_hooks(module) else readers[0]


def fuse(
    found: Capture, constants: dict[fx.Node, Tensor], wanted: Callable[[nn.Module], bool], fold: bool
) -> dict[nn.Module, str]:
    """Turn the ``wanted`` layers into quantized layers. Return, for each layer, why a BN after it was not folded."""
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)
    uses: Counter[nn.Module] = Counter()
    for region in found.regions:
        for node in region.graph.nodes:
            if (module := region.called(node)) is not None:
                calls[module].append(_Call(region, node))
                uses[module] += 1
            elif node.op == "get_attr":
                uses[region.module.get_submodule(str(node.target).rpartition(".")[0])] += 1
    declined = {}
    for layer in found.paths:
        op = module_op(layer)
        if not (op and op.kind in LAYERS and (layer in calls or layer in found.exposed) and wanted(layer)):
            if isinstance(layer, QuantizedLayer):  # An earlier plan of the region had it.
                layer._modules.pop("weight_fake_quant", None)
                retract(layer)
            continue
        norm, activation, own = None, None, calls.get(layer, [])
        if fold and own and not has_hooks(layer):
            norm, reason = _take_norm(layer, own, uses)
            if reason:
                declined[layer] = reason
            if len(own) == 1:
                _take_constants(layer, own[0], constants)
            activation = _take_activation(own)
        for call in own:
            origins = (origin_of(node) or Origin("", node.name, (), 0) for node in call.fused)
            call.node.meta["fused"] = tuple(origins)
            call.region.absorb(call.node, call.fused)
        QuantizedLayer.adopt(layer, norm, activation)
    return declined


def _take_norm(layer: nn.Module, calls: list[_Call], uses: Counter[nn.Module]) -> tuple[nn.Module | None, str | None]:
    """Fuse the BN that follows all calls of a layer. Return it, or else the reason for leaving one unfused."""
    nodes = [call.follower(Kind.BATCH_NORM) for call in calls]
    norms = {call.region.called(node) if node else None for call, node in zip(calls, nodes, strict=True)}
    if not any(call.region.kind(user) is Kind.BATCH_NORM for call in calls for user in call.node.users):
        return None, None
    if len(norms) > 1:
        return None, "its calls are followed by different operations"
    norm = norms.pop()
    if norm is None:
        return None, "its output has a second reader, or the BN is functional or has a hook"
    if not has_statistics(norm):
        return None, "the BN keeps no running statistics"
    if uses[norm] != len(calls):
        return None, "the BN is used elsewhere too"
    kind, is_spatial = layer_kind(layer), isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d)
    if norm.num_features != kind.output_channels or (is_spatial and not kind.spatial_dims):
        return None, "the BN normalizes another axis"
    for call, node in zip(calls, filter(None, nodes), strict=True):
        call.fused.append(node)
    return norm, None


def _take_constants(layer: nn.Module, call: _Call, constants: dict[fx.Node, Tensor]) -> None:
    """Fuse the arithmetic with constants that follows a call, as the ``scale`` and ``shift`` of that call.

    ``(y * scale + shift) op c`` is again of that form, for a constant ``c`` that varies along the channels at most.
    """
    region, trailing = call.region, layer_kind(layer).spatial_dims
    scale: Argument = None
    shift: Argument = None

    def emit(function: Callable[..., Argument], *args: Argument) -> Argument:
        if not any(isinstance(each, fx.Node) for each in args):
            return function(*args)
        with region.graph.inserting_before(call.node):
            return region.graph.call_function(function, args)

    while (node := call.follower(*ARITHMETIC)) and len(node.args) == 2 and not node.kwargs:
        kind = region.kind(node)
        constant = node.args[1] if node.args[0] is call.end else node.args[0]
        if node.args[0] is not call.end and (kind in (Kind.SUB, Kind.DIV) or region.is_in_place(node)):
            break
        value = constants.get(constant) if isinstance(constant, fx.Node) else constant
        if isinstance(value, Tensor):
            per_channel = (layer_kind(layer).output_channels, *[1] * trailing)
            shapes = (per_channel, (1, *per_channel)) if trailing else (per_channel,)
            if not (value.shape in shapes or (value.numel() == 1 and value.dim() <= trailing + 1)):
                break
            value = value.detach().abs().max().item()
        if not isinstance(value, int | float) or not abs(value) < _LARGEST_SHIFT or (kind is Kind.DIV and not value):
            break
        if isinstance(constant, fx.Node):
            if constant.op != "get_attr" and not all(each in constants for each in constant.all_input_nodes):
                break
            constant = _copy_before(constant, call.node)
        if kind in (Kind.ADD, Kind.SUB):
            shift = emit(operator.add if kind is Kind.ADD else operator.sub, 0 if shift is None else shift, constant)
        else:
            function = operator.mul if kind is Kind.MUL else operator.truediv
            scale = emit(function, 1 if scale is None else scale, constant)
            shift = None if shift is None else emit(function, shift, constant)
        call.fused.append(node)
    for name, argument in (("scale", scale), ("shift", shift)):
        if argument is not None:
            call.node.update_kwarg(name, argument)


def _copy_before(constant: fx.Node, node: fx.Node) -> fx.Node:
    """Return a copy of a constant that is computed ahead of ``node``."""
    inputs = {each: _copy_before(each, node) for each in constant.all_input_nodes}
    with node.graph.inserting_before(node):
        copy = node.graph.node_copy(constant, inputs.__getitem__)
    copy.meta.pop("origin", None)
    return copy


def _take_activation(calls: list[_Call]) -> str | None:
    """Fuse the ReLU or ReLU6 that follows all calls of a layer, and return its name."""
    nodes = [call.follower(*RECTIFIERS) for call in calls]
    kinds = {call.region.kind(node) if node else None for call, node in zip(calls, nodes, strict=True)}
    kind = kinds.pop()
    if kinds or kind is None:
        return None
    for call, node in zip(calls, filter(None, nodes), strict=True):
        call.fused.append(node)
    return kind.value
