"""Applies a plan to a graph."""

import operator
from collections.abc import Hashable
from typing import Any

from torch import fx, nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.factory import build_quantizer
from fxquant.custom_quantizer.plan import OpPlan, RegionPlan, TensorPlan
from fxquant.custom_quantizer.pool import Pool
from fxquant.graph.aliasing import snapshot
from fxquant.graph.origin import note_operands
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedAttention, QuantizedLayer, QuantizedWeights
from fxquant.nn.layer import weight_shape
from fxquant.observer import RangeObserver
from fxquant.utils.modules import device_of


def equip_layer(layer: QuantizedLayer, op: OpPlan, backend: Backend) -> None:
    """Give a layer its weight quantizer, unless another of its calls has done so."""
    if "weight_fake_quant" not in layer._modules and op.weight is not None:
        quantizer = build_quantizer(op.weight, op.axis, op.channels, for_weight=True, layer=layer)
        layer.weight_fake_quant = quantizer.to(device_of(layer)).train(layer.training)
        layer.bias_bit, layer.owner = backend.bias_bit, op.name


def insert(region: Region, plan: RegionPlan, backend: Backend, pool: Pool) -> None:
    note_operands(region.graph)
    _Inserter(region, backend, pool).apply(plan)


class _Inserter:
    def __init__(self, region: Region, backend: Backend, pool: Pool) -> None:
        self.region, self.graph, self.backend, self.pool = region, region.graph, backend, pool
        self.nodes = {node.name: node for node in self.graph.nodes}
        self.constants = region.constants()

    def apply(self, plan: RegionPlan) -> None:
        for name in plan.ranges:
            with self.graph.inserting_after(self.nodes[name]):
                target = self._add(
                    self.nodes[name],
                    f"{name}_post_act_range",
                    RangeObserver(masked=name in plan.masked),
                    name in plan.masked,
                )
                observed = self.graph.create_node("call_module", target, (self.nodes[name],))
            # Readers take the observer's result, so that no pass drops it as dead code.
            self.nodes[name].replace_all_uses_with(observed, lambda user, observed=observed: user is not observed)
        for tensor in plan.tensors:
            self._tensor(tensor)
        for op in plan.ops:
            if op.node is not None and not op.reason:
                self._op(self.nodes[op.node], op)

    def _add(self, node: fx.Node, name: str, module: nn.Module, *settings: Hashable) -> str:
        return self.pool.attach(self.region, node, name, module, *settings)

    def _tensor(self, plan: TensorPlan) -> None:
        made, first = build_quantizer(plan.settings, plan.axis, plan.channels), self.nodes[plan.taps[0].node]
        target = self._add(first, plan.name, made, plan.settings, plan.axis, plan.channels, plan.ceiling)
        quantizer: Any = self.region.module.get_submodule(target)
        quantizer.ceiling, quantizer.rescaling = plan.ceiling, plan.rescaling
        quantizer.non_negative, quantizer.dropped, quantizer.saturation = (
            plan.non_negative,
            plan.dropped,
            plan.saturation,
        )
        quantizer.expect(plan.masks)
        quantizer.activation_post_process.calls = sum(not tap.on_grid for tap in plan.taps)
        for tap in plan.taps:
            node = source = self.nodes[tap.node]
            with self.graph.inserting_before(self.nodes[tap.readers[0]]):
                if tap.volatile:  # The backward pass needs the values that were rounded.
                    source = self.graph.call_function(snapshot, (node,))
                options: dict[str, Any] = {"on_grid": True} if tap.on_grid else {}
                rounded = self.graph.create_node("call_module", target, (source,), options, plan.name)
            for reader in tap.readers:
                self.nodes[reader].replace_input_with(node, rounded)

    def _op(self, node: fx.Node, op: OpPlan) -> None:
        layer = self.region.called(node)
        if op.kind is Kind.ATTENTION and op.activation is not None:
            attention = QuantizedAttention(build_quantizer(op.activation))
            node.op, node.target = "call_module", self._add(node, f"{node.name}_quantized", attention, op.activation)
        elif isinstance(layer, QuantizedLayer):
            if "weight_fake_quant" not in layer._modules:
                equip_layer(layer, op, self.backend)
                self.pool.restore(self.region, node, layer, "weight_fake_quant", op.weight, weight_shape(layer))
            node.update_kwarg("planned", True)
            node.update_kwarg("source", self._source(node, op))
        elif op.weight is not None:
            self._functional_weight(node, op)

    def _source(self, node: fx.Node, op: OpPlan) -> fx.Node | None:
        """A node for the quantizer of a layer's input."""
        if op.activation is None:
            return None
        with self.graph.inserting_before(node):
            return self.graph.create_node("get_attr", self.region.operands(node)[0].target)

    def _functional_weight(self, node: fx.Node, op: OpPlan) -> None:
        spelling = self.region.op(node)
        assert op.weight is not None and spelling is not None
        index = spelling.operands[1]
        bias = node.args[2] if op.kind is not Kind.MATMUL and len(node.args) > 2 else None
        with_bias = isinstance(bias, fx.Node) and bias in self.constants
        quantizer = build_quantizer(op.weight, op.axis, op.channels, for_weight=True)
        weights = QuantizedWeights(quantizer, self.backend.bias_bit, op.axis or 0, op.name)
        args = (node.args[index], bias if with_bias else None, self._source(node, op))
        with self.graph.inserting_before(node):
            both = self.graph.create_node(
                "call_module", self._add(node, f"{node.name}_weights", weights, op.weight, op.channels, op.name), args
            )
            node.update_arg(index, self.graph.call_function(operator.getitem, (both, 0)))
            if with_bias:
                node.update_arg(2, self.graph.call_function(operator.getitem, (both, 1)))
