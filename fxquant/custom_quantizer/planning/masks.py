"""Follows masks through a graph: forward from where a sentinel can enter, and backward from what reads it.

A sentinel is the value that marks a masked position, such as -inf or -1e9.
"""

import enum
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from fxquant.custom_quantizer.plan import TensorPlan
from fxquant.custom_quantizer.planning.view import RegionView
from fxquant.kinds import ALIASING, ARITHMETIC, PRODUCTS, RECTIFIERS, Kind
from fxquant.observer.masks import SENTINEL, Masks

_MILD_SENTINEL = 100.0  # Swin's, which is enough before a softmax.
_FILLS = ("fill", "full", "where", "pad", "setitem", "scatter", "index_put", "tensor")  # Parts of functions' names.
_TESTS = {"eq", "ne", "lt", "le", "gt", "ge", "bool", "isinf", "isneginf", "isnan", "isfinite"}
_BOUNDED = {"exp", "sigmoid", "tanh", "sin", "cos", "argmax", "argmin", "zeros_like", "ones_like", "new_zeros"}
_BOUNDED |= {"hardsigmoid", "hardtanh"}
_MIXING = {*PRODUCTS, Kind.NORM, Kind.BATCH_NORM}


class _Origin(enum.IntEnum):
    """Whether a tensor holds sentinels."""

    NO = 0
    MAYBE = 1
    YES = 2


class _Use(enum.Flag):
    """What becomes of a tensor's sentinels."""

    NONE = 0
    MIXED = enum.auto()  # A layer or a norm computes on them.
    OUTRANKED = enum.auto()  # They only have to be the lowest values.
    SOFTMAX = enum.auto()
    OTHER = enum.auto()  # Their size may matter.


class MaskFlow:
    """Decides for each tensor of a graph what its quantizer must do about masks."""

    def __init__(self, graph: RegionView) -> None:
        self.graph, self.region, self.nodes = graph, graph.region, graph.by_name
        self.origins: dict[fx.Node, _Origin] = {}
        for node in self.nodes.values():
            self.origins[node] = self._origin(node)
            if self.region.is_in_place(node):
                self._write_back(node)
        self.uses: dict[fx.Node, _Use] = {}
        for node in reversed(self.nodes.values()):
            self.uses[node] = self._use(node, node.users)

    def treatment(self, node: fx.Node, readers: Iterable[fx.Node]) -> Masks:
        """Return what a quantizer between ``node`` and ``readers`` must do."""
        origin, use = self.origins[node], self._use(node, readers)
        if origin is _Origin.NO:
            return Masks.ABSENT
        if _Use.SOFTMAX in use:  # A softmax runs in float anyway, so little is lost if there is no mask after all.
            return Masks.KEPT if origin is _Origin.YES or _Use.MIXED not in use else Masks.POSSIBLE
        if _Use.MIXED in use:
            return Masks.CLIPPED if origin is _Origin.YES else Masks.UNLIKELY
        if _Use.OTHER in use:
            return Masks.KEPT if origin is _Origin.YES else Masks.POSSIBLE
        return Masks.CLIPPED

    def applied_to(self, tensor: TensorPlan) -> TensorPlan:
        """Return the plan of a quantizer with its treatment of masks. One that feeds a product is never turned off."""
        found = {
            (tap.node, reader): self.treatment(self.nodes[tap.node], [self.nodes[reader]])
            for tap in tensor.taps
            for reader in tap.readers
        }
        treatments = set(found.values())
        if not any(self._multiplies(self.nodes[reader], self.nodes[node]) for node, reader in found):
            mixed = Masks.UNLIKELY in treatments and Masks.KEPT not in treatments
            return replace(tensor, masks=Masks.UNLIKELY if mixed else max(treatments, key=list(Masks).index))
        # The readers that need the mask go around the quantizer, and their results are then off its grid.
        around = {key for key, treatment in found.items() if treatment is Masks.KEPT}
        off_grid, taps = {reader for _, reader in around}, []
        for tap in tensor.taps:
            if readers := tuple(reader for reader in tap.readers if (tap.node, reader) not in around):
                taps.append(replace(tap, readers=readers, on_grid=tap.on_grid and tap.node not in off_grid))
        treatments -= {Masks.ABSENT, Masks.KEPT}
        masks = Masks.CLIPPED if Masks.CLIPPED in treatments else Masks.UNLIKELY if treatments else Masks.ABSENT
        return replace(tensor, taps=tuple(taps), masks=masks)

    def has_no_range(self, node: fx.Node) -> bool:
        """Return whether a calibration table must leave out a result that has no quantizer."""
        treatment = self.treatment(node, node.users)
        adds_a_mask = treatment is Masks.POSSIBLE and self.graph.kind(node) is Kind.MATMUL
        return treatment is Masks.KEPT or self.origins[node] is _Origin.YES or adds_a_mask

    def _multiplies(self, reader: fx.Node, node: fx.Node) -> bool:
        return self.graph.kind(reader) in PRODUCTS and node in self.graph.operands(reader)

    def _origin(self, node: fx.Node) -> _Origin:
        """Return whether the result of a node holds sentinels, given the origins of all nodes before it."""
        kind, name, module = self.graph.kind(node), self.graph.spelling(node), self.region.called(node)
        if node.op == "get_attr":
            read_as_weight = all(self._multiplies(user, node) for user in node.users)
            return _Origin.NO if read_as_weight else _of_constant(self.region.fetch(node))
        if kind is Kind.MATMUL and "add" in name and isinstance(node.args[0], fx.Node):  # addmm and baddbmm
            return _Origin.NO if node.kwargs.get("beta") == 0 else self.origins[node.args[0]]
        if kind in (*_MIXING, *RECTIFIERS, Kind.METADATA) or name in _TESTS:
            return _Origin.NO
        if name in _BOUNDED or (kind is Kind.SOFTMAX and "log" not in name):
            return _Origin.NO
        if isinstance(module, nn.ConstantPad1d | nn.ConstantPad2d | nn.ConstantPad3d):
            own = _of_constant(module.value)
        elif node.op == "placeholder" or (kind is None and module is not None) or name == "log":
            own = _Origin.MAYBE
        elif name == "getattr" and node.args[1] in ("min", "max"):  # Of torch.finfo.
            own = _Origin.YES
        elif kind in ARITHMETIC:
            own = max(map(_of_constant, node.args))
        elif kind is None and any(word in name for word in _FILLS):
            literals = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, int | float)]
            own = max((_of_constant(-abs(each)) for each in literals), default=_Origin.NO)
        else:
            own = _Origin.NO
        return max([own, *(self.origins[each] for each in node.all_input_nodes)])

    def _write_back(self, node: fx.Node) -> None:
        """Pass what an in-place operation writes on to the tensors that other nodes still read."""
        target = node.args[0] if node.args else None
        while isinstance(target, fx.Node) and target in self.region.volatile:
            self.origins[target] = max(self.origins[target], self.origins[node])
            target = target.args[0] if self.graph.kind(target) in ALIASING and target.args else None

    def _use(self, node: fx.Node, readers: Iterable[fx.Node]) -> _Use:
        use = _Use.NONE
        for reader in readers:
            use |= self._use_by(node, reader)
        return use

    def _use_by(self, node: fx.Node, reader: fx.Node) -> _Use:
        """Return what ``reader``, and all that follows it, does with the sentinels of ``node``."""
        kind, later = self.graph.kind(reader), self.uses[reader]
        if kind is Kind.METADATA:
            return _Use.NONE
        if kind in (Kind.ATTENTION, Kind.MATMUL) and not self._multiplies(reader, node):
            if kind is Kind.ATTENTION:
                return _Use.SOFTMAX
            kind = Kind.ADD  # The first argument of addmm or baddbmm.
        if kind in _MIXING:
            return _Use.MIXED
        if kind is Kind.SOFTMAX:
            return _Use.SOFTMAX
        if kind in RECTIFIERS:
            return _Use.OUTRANKED
        if kind is Kind.ACTIVATION:  # A sigmoid of the lowest code is not zero.
            return _Use.OTHER
        if kind is Kind.MAX_POOL:  # A window that is all masked passes its sentinel on.
            return later & ~_Use.MIXED | _Use.OUTRANKED
        if kind in ALIASING or kind is Kind.UPSAMPLE:
            return later
        if kind is None:
            return later & _Use.SOFTMAX | _Use.OTHER
        # Added to other values, or put beside them, the lowest code of one grid is no longer the lowest.
        return later & ~_Use.OUTRANKED | _Use.OTHER if _Use.OUTRANKED in later else later


def _of_constant(value: object) -> _Origin:
    """Return whether a number or a stored tensor holds a sentinel. A positive one may yet be subtracted."""
    if type(value) in (Tensor, nn.Parameter) and isinstance(value, Tensor):
        if not value.is_floating_point() or not value.numel() or value.is_meta:
            return _Origin.NO
        return max(_of_constant(each.item()) for each in torch.aminmax(value.detach()))
    if not isinstance(value, int | float):
        return _Origin.NO
    if value <= -SENTINEL:
        return _Origin.YES
    return _Origin.MAYBE if value <= -_MILD_SENTINEL or value >= SENTINEL else _Origin.NO
