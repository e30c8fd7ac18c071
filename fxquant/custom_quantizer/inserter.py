"""Applies a plan to a graph. A cache keeps the quantizers, which find their tensors again when it is planned anew."""

import operator
from collections import Counter
from collections.abc import Collection, Hashable

from torch import fx, nn

from fxquant.custom_quantizer import factory
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.plan import RANGE_SUFFIX, LocalPlan, OpPlan, TensorPlan
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.attach import attach
from fxquant.graph.origin import note_operands, origin_of
from fxquant.graph.passes.in_place import snapshot
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedAttention, QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.observer import RangeObserver
from fxquant.utils.modules import device_of

_Key = tuple[nn.Module | None, Hashable]  # The user's module that a node calls, if it matters which, and all else.


class QuantizerCache:
    """The modules that were inserted into a region, by the node that each serves and the settings it was made with."""

    def __init__(self) -> None:
        self._placed: dict[_Key, tuple[nn.Module, str]] = {}  # The parent of each, and its name there.
        self._spare: dict[_Key, nn.Module] = {}
        self._counts: Counter[_Key] = Counter()
        self._absent: set[nn.Module] = set()

    def attach(self, region: Region, node: fx.Node, name: str, made: nn.Module, *settings: Hashable) -> str:
        """Add to the region the module that served ``node`` before, or else ``made``, and return its path."""
        key = self._key(region, node, type(made).__name__, *settings)
        path = attach(region.module, name, self._spare.pop(key, made).to(device_of(region.module)))
        parent, _, name = path.rpartition(".")
        self._placed[key] = region.module.get_submodule(parent), name
        return path

    def restore(self, region: Region, node: fx.Node, layer: nn.Module, name: str, *settings: Hashable) -> None:
        """Give the layer that ``node`` calls the child that it had before, if any, in place of a new one."""
        key = self._key(region, node, name, *settings)
        if key in self._spare:
            layer.add_module(name, self._spare.pop(key).to(device_of(layer)).train(layer.training))
        self._placed[key] = layer, name

    def release(self, present: Collection[nn.Module]) -> None:
        """Take all inserted modules out of the model. Forget those whose layer is not ``present`` twice in a row."""
        for key, (parent, name) in self._placed.items():
            if (module := parent._modules.pop(name, None)) is not None:
                self._spare[key] = module
        absent = {layer for layer, _ in self._spare if layer is not None and layer not in present}
        self._spare = {key: each for key, each in self._spare.items() if key[0] not in absent & self._absent}
        self._placed, self._counts, self._absent = {}, Counter(), absent - self._absent

    def _key(self, region: Region, node: fx.Node, *settings: Hashable) -> _Key:
        module, origin = region.called(node), origin_of(node)
        place: Hashable = origin.key if origin else node.name
        if isinstance(module, QuantizedLayer):
            place = module.bn is not None or module.merged, module.fused_activation
        elif module is not None and next(module.parameters(), None) is None:  # Another like it would do the same.
            module, place = None, (place, type(module).__name__)
        elif module is not None:
            place = ""
        self._counts[key := (module, (place, *settings))] += 1
        return module, (key[1], self._counts[key])


class Inserter:
    """Adds quantizers and range observers to a region, taking from ``cache`` those that it had before."""

    def __init__(self, region: Region, backend: Backend, cache: QuantizerCache) -> None:
        self.region, self.graph, self.backend, self.cache = region, region.graph, backend, cache
        self.nodes = {node.name: node for node in self.graph.nodes}
        self.constants = region.constants()

    def apply(self, plan: LocalPlan) -> None:
        note_operands(self.graph)
        for name in plan.ranges:
            self._add_range(name, name in plan.masked)
        for tensor in plan.tensors:
            self._add_tensor(tensor)
        for op in plan.ops:
            if op.node is not None and not op.reason:
                self._add_operation(self.nodes[op.node], op)

    def _add_range(self, name: str, masked: bool) -> None:
        node = self.nodes[name]
        target = self.cache.attach(self.region, node, name + RANGE_SUFFIX, RangeObserver(masked=masked), masked)
        with self.graph.inserting_after(node):
            observed = self.graph.create_node("call_module", target, (node,))
        # Readers take the observer's result, so that no pass drops it as dead code.
        node.replace_all_uses_with(observed, lambda user: user is not observed)

    def _add_tensor(self, plan: TensorPlan) -> None:
        made, first = factory.build_quantizer(plan.settings, plan.axis, plan.channels), self.nodes[plan.taps[0].node]
        settings = plan.settings, plan.axis, plan.channels, plan.ceiling
        target = self.cache.attach(self.region, first, plan.name, made, *settings)
        quantizer = self.region.module.get_submodule(target)
        assert isinstance(quantizer, FakeQuantize)
        factory.configure(quantizer, plan)
        quantizer.activation_post_process.calls = sum(not tap.on_grid for tap in plan.taps)
        for tap in plan.taps:
            node = self.nodes[tap.node]
            with self.graph.inserting_before(self.nodes[tap.readers[0]]):
                # The backward pass needs the values that were rounded.
                source = self.graph.call_function(snapshot, (node,)) if tap.volatile else node
                options: dict[str, fx.node.Argument] = {"on_grid": True} if tap.on_grid else {}
                rounded = self.graph.create_node("call_module", target, (source,), options, plan.name)
            for reader in tap.readers:
                self.nodes[reader].replace_input_with(node, rounded)

    def _add_operation(self, node: fx.Node, op: OpPlan) -> None:
        layer = self.region.called(node)
        if op.kind is Kind.ATTENTION and op.activation is not None:
            attention = QuantizedAttention(factory.build_quantizer(op.activation))
            target = self.cache.attach(self.region, node, f"{node.name}_quantized", attention, op.activation)
            node.op, node.target = "call_module", target
        elif isinstance(layer, QuantizedLayer):
            if factory.equip_layer(layer, op, self.backend):
                shape = layer_kind(layer).weight_shape
                self.cache.restore(self.region, node, layer, "weight_fake_quant", op.weight, shape)
            node.update_kwarg("planned", True)
            node.update_kwarg("source", self._input_quantizer(node, op))
        elif op.weight is not None:
            self._add_functional_weight(node, op)

    def _input_quantizer(self, node: fx.Node, op: OpPlan) -> fx.Node | None:
        """Return a node that reads the quantizer of an operation's input, if it has one."""
        if op.activation is None:
            return None
        with self.graph.inserting_before(node):
            return self.graph.create_node("get_attr", self.region.operands(node)[0].target)

    def _add_functional_weight(self, node: fx.Node, op: OpPlan) -> None:
        spelling = self.region.op(node)
        assert spelling is not None
        index = spelling.operands[1]
        bias = node.args[2] if op.kind is not Kind.MATMUL and len(node.args) > 2 else None
        with_bias = isinstance(bias, fx.Node) and bias in self.constants
        weights = factory.build_weights(op, self.backend, op.name)
        args = (node.args[index], bias if with_bias else None, self._input_quantizer(node, op))
        target = self.cache.attach(self.region, node, f"{node.name}_weights", weights, op.weight, op.channels, op.name)
        with self.graph.inserting_before(node):
            both = self.graph.create_node("call_module", target, args)
            node.update_arg(index, self.graph.call_function(operator.getitem, (both, 0)))
            if with_bias:
                node.update_arg(2, self.graph.call_function(operator.getitem, (both, 1)))
