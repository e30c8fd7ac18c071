"""Turns a backend's table and a graph into a plan. It changes nothing."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.masks import MaskFlow
from fxquant.custom_quantizer.plan import OpPlan, RegionPlan, TensorPlan
from fxquant.custom_quantizer.rules import LayerSettings, Rules, function_name
from fxquant.custom_quantizer.sharing import Demands, group_tensors
from fxquant.graph.region import Region
from fxquant.kinds import ALIASING, PRODUCTS, Kind
from fxquant.nn.layer import QuantizedLayer, weight_axis, weight_shape
from fxquant.utils.modules import join

_RECTIFIERS = (Kind.RELU, Kind.RELU6)
_FUSABLE = {Kind.ADD, Kind.BATCH_NORM, Kind.ACTIVATION, *_RECTIFIERS}  # TensorRT runs these inside a layer.
_TABLE_KINDS = {*_FUSABLE, *ALIASING, Kind.MUL, Kind.CONCAT, Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.RESIZE}


def operand_axis(kind: Kind, rank: int) -> int | None:
    """The output-channel axis of a constant second operand of ``rank``, or None if it is no weight."""
    if kind is Kind.MATMUL:
        return 1 if rank == 2 else None
    return {Kind.CONV: 0, Kind.LINEAR: 0, Kind.DECONV: 1}.get(kind) if rank >= 2 else None


def plan_region(region: Region, rules: Rules, constants: dict[fx.Node, Tensor], edges: set[str]) -> RegionPlan:
    """``constants`` holds the values of constant operands, and ``edges`` names the model's first and last layers."""
    return _Planner(region, rules, constants, edges).plan()


def operation_name(region: Region, rules: Rules, node: fx.Node) -> str:
    """Return the name under which the plan lists a node, and by which the config's ``layers`` selects it."""
    return region.name(node) if node.op == "call_module" else rules.operation_name(region.name(node))


def check_selectors(regions: Iterable[Region], rules: Rules) -> None:
    """Raise if a selector of the config matches no module, and no functional operation of ``regions``."""
    calls = ((region, node) for region in regions for node in region.nodes_of(*Kind) if node.op != "call_module")
    rules.check_operations({operation_name(region, rules, node) for region, node in calls})


def reaching(nodes: Iterable[fx.Node], sources: set[fx.Node], neighbours: Any) -> set[fx.Node]:
    """The ``nodes``, given in an order in which ``neighbours`` come first, that some other source leads to."""
    reached: set[fx.Node] = set()
    for node in nodes:
        if any(each in sources or each in reached for each in neighbours(node)):
            reached.add(node)
    return reached


class _Planner:
    def __init__(self, region: Region, rules: Rules, constants: dict[fx.Node, Tensor], edges: set[str]) -> None:
        self.region, self.rules, self.backend = region, rules, rules.backend
        self.constants, self.edges = constants, edges
        self.nodes = list(region.graph.nodes)
        self.by_name = {node.name: node for node in self.nodes}
        self.kinds = {node: region.kind(node) for node in self.nodes}
        products = {node for node in self.nodes if self.kinds[node] in PRODUCTS}
        # What no layer follows is post-processing, such as box decoding, and stays in float.
        self.inner = reaching(reversed(self.nodes), products, lambda node: region.readers(node))
        self.demands: Demands = defaultdict(dict)
        self.outputs: dict[fx.Node, QuantizerSettings] = {}
        self.quantized: set[fx.Node] = set()  # The products that run in integers.

    def plan(self) -> RegionPlan:
        ops = [self._product(node) for node in self.nodes if self.kinds[node] in PRODUCTS]
        for node in self.nodes:
            if self._is_additional(node):
                self._demand(node, self.region.operands(node) or node.all_input_nodes)
            elif self.kinds[node] not in PRODUCTS and not self._exclusion(node) and not self._weight_only(node):
                self._unweighted(node)
        for node, own in self.outputs.items():
            settings = next(iter(self.demands[node].values()), own)
            for reader in self.region.readers(node):
                self.demands[node].setdefault(reader, settings)
        tensors = group_tensors(self.region, self.backend, self.demands)
        weighted = {op.node for op in ops if op.weight}
        tensors = [replace(tensor, rescaling=self._rescaling(tensor, weighted)) for tensor in tensors]
        tensors = [self._fixed(tensor) if self._is_model_input(tensor) else tensor for tensor in tensors]
        covered = {tap.node for tensor in tensors for tap in tensor.taps}
        ranges = [node.name for node in self._table_tensors() if self.backend.table and node.name not in covered]
        flow = MaskFlow(self.region, self.kinds)
        masked = [name for name in ranges if flow.has_no_range(self.by_name[name])]
        tensors = [flow.applied_to(tensor) for tensor in tensors]
        return RegionPlan(self.region.path, tuple(ops), tuple(tensors), tuple(ranges), tuple(masked))

    def _is_model_input(self, tensor: TensorPlan) -> bool:
        return not self.region.path and all(self.by_name[tap.node].op == "placeholder" for tap in tensor.taps)

    def _fixed(self, tensor: TensorPlan) -> TensorPlan:
        """Training does not move the input, and a learned scale would cost the first layer a backward pass."""
        named = any(
            "a_fakequantize" in each for each in (self.rules.config.qconfig, *self.rules.config.layers.values())
        )
        if named or tensor.settings.fake_quantizer != "LearnableFakeQuantize" or tensor.settings.scheme.bit < 8:
            return tensor
        return replace(tensor, settings=replace(tensor.settings, fake_quantizer="FixedFakeQuantize", options=()))

    def _rescaling(self, tensor: TensorPlan, weighted: set[str | None]) -> str | None:
        """What could undo a gain per channel without costing the runtime one of its integer kernels."""
        if len(tensor.taps) > 1 or tensor.axis is not None:
            return None
        readers = tensor.taps[0].readers
        if weighted.issuperset(readers):
            return "weights"
        elementwise = (Kind.ACTIVATION, Kind.MUL, Kind.AVG_POOL, Kind.BATCH_NORM, Kind.NORM, Kind.RESHAPE)
        in_float = all(self.kinds[self.by_name[reader]] in elementwise for reader in readers)
        return "output" if in_float and self.backend.outputs else None

    def _function(self, node: fx.Node) -> str:
        return function_name(node.target) if node.op in ("call_function", "call_method") else ""

    def _exclusion(self, node: fx.Node) -> str | None:
        return self.rules.exclusion(self._name(node), self._function(node), node.name, owner=self.region.owner(node))

    def _name(self, node: fx.Node) -> str:
        return operation_name(self.region, self.rules, node)

    def _settings(self, node: fx.Node, edge: bool = False) -> LayerSettings:
        return self.rules.settings(self._name(node), edge, owner=self.region.owner(node))

    def _weight_only(self, node: fx.Node) -> bool:
        return self._settings(node).weight_only

    def _is_additional(self, node: fx.Node) -> bool:
        listed, owner = self.rules.listed, self.region.owner(node)
        if node.name in listed("additional_node_name"):
            return True
        by_type = node.op == "call_module" and any(
            self.rules.selects(t, owner) for t in listed("additional_module_type")
        )
        return (by_type or self._function(node) in listed("additional_function_type")) and not self._exclusion(node)

    def _demand(self, reader: fx.Node, operands: Iterable[fx.Node]) -> None:
        settings = self._settings(reader, self.region.name(reader) in self.edges).activation
        for operand in operands:
            # A write into a quantized copy would be lost.
            if not (operand in self.region.volatile and self.region.is_in_place(reader) and reader.args[0] is operand):
                self.demands[operand][reader] = settings

    def _product(self, node: fx.Node) -> OpPlan:
        kind, name, layer = self.kinds[node], self._name(node), self.region.called(node)
        assert kind is not None
        operands = self.region.operands(node)
        weight = self.constants.get(operands[1]) if layer is None and len(operands) == 2 else None
        axis = None if weight is None or _is_einsum(node) else operand_axis(kind, weight.dim())
        shape: Any = None if weight is None else weight.shape
        if layer is not None:
            axis, shape = weight_axis(layer), weight_shape(layer)
        # A functional layer follows the rules of the module that holds its weight.
        owner = self.region.owner(node)
        if weight is not None and operands[1].op == "get_attr":
            owner = join(self.region.path, str(operands[1].target)).rpartition(".")[0]
        reason = self._exclusion(node) or self.rules.exclusion(name, node=node.name, owner=owner)
        reason = self.rules.unsupported(kind, name, shape, axis, owner=owner) or reason
        if layer is not None and not isinstance(layer, QuantizedLayer):
            reason = reason or "another call of the layer is excluded"
        if reason:
            return OpPlan(name, kind, node.name, reason=reason)

        settings = self.rules.settings(name, self.region.name(node) in self.edges, owner=owner)
        if not settings.weight_only:
            for operand in operands if axis is None else operands[:1]:
                self.demands[operand][node] = settings.activation
            self.quantized.add(node)
            if kind in self.backend.outputs:
                self._quantize_result(node)
        if axis is None:
            return OpPlan(name, kind, node.name, activation=settings.activation)
        channels = settings.weight_scales(shape, axis)
        return OpPlan(name, kind, node.name, settings.weight, settings.input, axis, channels, weight_owner=owner)

    def _unweighted(self, node: fx.Node) -> None:
        kind, operands = self.kinds[node], self.region.operands(node)
        if kind is Kind.ADD and self.backend.residual and len(operands) == 2:
            self._residual(node, operands)
        elif kind in self.backend.inputs and node in self.inner:
            self._demand(
                node, [each for each in operands if each not in self.constants and self.region.is_tensor(each)]
            )
        all_tensors = len(operands) == 2 or kind not in (Kind.ADD, Kind.MUL)
        integer = bool(operands) and all_tensors and all(self._is_integer(each) for each in operands)
        if node in self.inner and (
            (kind in self.backend.propagates and integer)
            or (kind in self.backend.outputs and self.region.is_tensor(node))
        ):
            self._demand(node, [each for each in operands if each not in self.outputs and each not in self.constants])
            self._quantize_result(node)

    def _is_integer(self, node: fx.Node) -> bool:
        """Whether a tensor is quantized anyway, or rearranges one that is."""
        while node not in self.outputs and not self.demands.get(node):
            if self.kinds[node] not in self.backend.shares_scale or len(operands := self.region.operands(node)) != 1:
                return False
            node = operands[0]
        return True

    def _quantize_result(self, node: fx.Node) -> None:
        settings = self._settings(node).activation
        readers = self.region.readers(node)
        if len(readers) == 1 and self.kinds[readers[0]] in _RECTIFIERS:
            node = readers[0]  # Rounding to a grid that starts at zero does the rectifier's work.
        if node not in self.region.volatile:
            self.outputs[node] = settings

    def _residual(self, add: fx.Node, operands: list[fx.Node]) -> None:
        """Quantize only the skip input: the add then runs inside the convolution that gives the other one."""
        convolved = [each for each in operands if self._is_convolved(each)]
        branch = next((each for each in convolved if self.region.readers(each) == [add]), None)
        if branch is None or operands[0] is operands[1]:
            return
        skip = operands[operands[0] is branch]
        if skip in convolved or self.demands.get(skip) or (add in self.inner and self._is_feature(skip)):
            self._demand(add, [skip])

    def _is_convolved(self, node: fx.Node) -> bool:
        followers = (Kind.BATCH_NORM, Kind.ACTIVATION, Kind.DROP_PATH, Kind.DROPOUT, *_RECTIFIERS)
        while self.kinds[node] in followers and (operands := self.region.operands(node)):
            if len(self.region.readers(operands[0])) > 1:
                return False
            node = operands[0]
        return node in self.quantized and self.kinds[node] in self.backend.residual

    def _is_feature(self, node: fx.Node) -> bool:
        """Whether a tensor is sure to be an activation, and not a mask, an offset or a size."""
        while self.kinds[node] in (Kind.RESHAPE, Kind.ADD) and (operands := self.region.operands(node)):
            if self.kinds[node] is Kind.ADD:
                return any(self.demands.get(each, {}).get(node) for each in operands)
            node = operands[0]
        return (
            self.kinds[node] not in (None, Kind.METADATA, Kind.MUL, Kind.SUB, Kind.DIV) and node not in self.constants
        )

    def _table_tensors(self) -> list[fx.Node]:
        """The results that TensorRT may hold in INT8 when it is given a table, less those whose range is copied.

        These are the results of layers, and of simple operations on nothing but such results and quantized tensors.
        A mask is neither, so it gets no range, and nor does what it is added to.
        """
        integer: set[fx.Node] = set()
        found = []
        for node in self.nodes:
            kind, operands, readers = self.kinds[node], self.region.operands(node), self.region.readers(node)
            fed = bool(operands) and all(each in integer or self.demands.get(each) for each in operands)
            placed = node in self.inner or kind in _FUSABLE
            if node in self.quantized or (fed and placed and kind in _TABLE_KINDS and not self._exclusion(node)):
                integer.add(node)
                copied = len(readers) == 1 and self.kinds[readers[0]] in (*_RECTIFIERS, Kind.MAX_POOL, Kind.UPSAMPLE)
                if kind not in ALIASING and not (
                    copied and (readers[0] in self.inner or self.kinds[readers[0]] in _FUSABLE)
                ):
                    found.append(node)
        return found


def _is_einsum(node: fx.Node) -> bool:
    return isinstance(node.args[0], str)
