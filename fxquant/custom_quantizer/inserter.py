"""Applies a plan to a graph."""

import operator

from torch import fx

from fxquant.custom_quantizer import factory
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.plan import RANGE_SUFFIX, LocalPlan, OpPlan, TensorPlan
from fxquant.custom_quantizer.quantizer_cache import QuantizerCache
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.origin import note_operands
from fxquant.graph.passes.in_place import snapshot
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.observer import RangeObserver


def insert(region: Region, plan: LocalPlan, backend: Backend, cache: QuantizerCache) -> None:
    """Add the quantizers and range observers of ``plan`` to a region, taking from ``cache`` those that it had."""
    note_operands(region.graph)
    inserter = _Inserter(region, backend, cache)
    for name in plan.ranges:
        inserter.add_range(name, name in plan.masked)
    for tensor in plan.tensors:
        inserter.add_tensor(tensor)
    for op in plan.ops:
        if op.node is not None and not op.reason:
            inserter.add_operation(inserter.nodes[op.node], op)


class _Inserter:
    def __init__(self, region: Region, backend: Backend, cache: QuantizerCache) -> None:
        self.region, self.graph, self.backend, self.cache = region, region.graph, backend, cache
        self.nodes = {node.name: node for node in self.graph.nodes}
        self.constants = region.constants()

    def add_range(self, name: str, masked: bool) -> None:
        node = self.nodes[name]
        target = self.cache.attach(self.region, node, name + RANGE_SUFFIX, RangeObserver(masked=masked), masked)
        with self.graph.inserting_after(node):
            observed = self.graph.create_node("call_module", target, (node,))
        # Readers take the observer's result, so that no pass drops it as dead code.
        node.replace_all_uses_with(observed, lambda user: user is not observed)

    def add_tensor(self, plan: TensorPlan) -> None:
        made, first = factory.build_activation_quantizer(plan), self.nodes[plan.taps[0].node]
        settings = plan.settings, plan.axis, plan.channels, plan.ceiling
        target = self.cache.attach(self.region, first, plan.name, made, *settings)
        quantizer = self.region.module.get_submodule(target)
        assert isinstance(quantizer, FakeQuantize)
        factory.configure(quantizer, plan)  # It may be one from an earlier plan.
        quantizer.activation_post_process.calls = sum(not tap.on_grid for tap in plan.taps)
        for tap in plan.taps:
            node = self.nodes[tap.node]
            with self.graph.inserting_before(self.nodes[tap.readers[0]]):
                # The backward pass needs the values that were rounded.
                source = self.graph.call_function(snapshot, (node,)) if tap.volatile else node
                rounded = self.graph.create_node(
                    "call_module", target, (source,), {"on_grid": True} if tap.on_grid else {}, plan.name
                )
            for reader in tap.readers:
                self.nodes[reader].replace_input_with(node, rounded)

    def add_operation(self, node: fx.Node, op: OpPlan) -> None:
        layer = self.region.called(node)
        if op.kind is Kind.ATTENTION and op.activation is not None:
            attention = factory.build_attention(op.activation)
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
