"""Writes the smoothing scales and offsets of activation quantizers into the graph.

    marker(x)  =>  marker(x * s + offset) * inverse        each step only if the marker has that operand

A smoothing scale s > 0 folds into the layer that produces the tensor, if nothing else reads it on the way:

    relu(x W + b) * s = relu(x (W s) + b s)

With per-channel weights that only rescales each channel's grid. The scale passes through a ReLU6 if the quantizer
saturates before 6 in every channel. The ReLU6 then becomes a ReLU, or with ``keeps_clips`` clips where the quantizer
does: given a table, TensorRT may leave any tensor unrounded. A scale that cannot fold stays a Mul, which TensorRT runs
inside the kernel before it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.markers import DOMAIN, Marker, Role
from fxquant.deploy.passes.base import MarkerPass
from fxquant.deploy.passes.merged_heads import keeps_value_channels
from fxquant.kinds import Kind
from fxquant.runtime.editor import Declined
from fxquant.runtime.operators import constant, kind_of, operand, readers
from fxquant.scheme import along

# For each step: its operator, and the endings that the file gives the names of its constant and of its result.
SCALE = ("Mul", ".gain", "_with_gain")
UNSCALE = ("Mul", ".inverse_gain", "_restored")
_SHIFT = ("Add", ".offset", "_with_offset")


def add_step(owner: MarkerPass, node: ir.Node, step: tuple[str, str, str], x: ir.Value, value: Tensor) -> ir.Value:
    """Insert one step before a marker node, and return its result."""
    name, (op, constant_suffix, suffix) = owner.marker(node).name, step
    y = owner.editor.add(node, name + suffix, op, x, owner.constant(name + constant_suffix, value))
    y.type, y.shape = node.outputs[0].type, node.outputs[0].shape
    return y


class _Parameter(NamedTuple):
    """A weight or a bias: the node that reads it, its place among that node's inputs, and its axis of channels."""

    reader: ir.Node
    place: int
    axis: int


class SmoothingPass(MarkerPass):
    """Ensures that activation markers only round. ``declined`` says why a smoothing scale stays a Mul."""

    def __init__(self, markers: list[Marker], keeps_clips: bool = False) -> None:
        super().__init__(markers)
        self.keeps_clips = keeps_clips

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        markers = ((node, self.marker(node)) for node in super().select(graph))
        return (node for node, each in markers if each.role is Role.ACTIVATION and each.smoothing_scale is not None)

    def rewrite(self, node: ir.Node) -> None:
        marker, x = self.marker(node), operand(node)
        assert marker.smoothing_scale is not None
        if marker.inverse_smoothing_scale is not None:
            self._unscale_result(node, marker.inverse_smoothing_scale)
        try:
            if not (marker.smoothing_scale == 1).all():
                self._fold(node, marker.smoothing_scale)
        except Declined as reason:
            self.decline(node, reason)
            x = add_step(self, node, SCALE, x, marker.smoothing_scale)
        node.replace_input_with(0, x if marker.offset is None else add_step(self, node, _SHIFT, x, marker.offset))

    def _unscale_result(self, node: ir.Node, inverse: Tensor) -> None:
        result = node.outputs[0]
        restored = add_step(self, node, UNSCALE, result, inverse)
        product = restored.producer()
        assert product is not None
        node.append(product)
        if result.is_graph_output():
            restored.name, result.name = result.name, restored.name
        ir.convenience.replace_all_uses_with(result, restored, replace_graph_outputs=True)
        product.replace_input_with(0, result)

    def _fold(self, node: ir.Node, smoothing_scale: Tensor) -> None:
        """Multiply the parameters of the layer before a marker node by its smoothing scale, or raise `Declined`."""
        marker, grid, scale = self.marker(node), self.grid(node), smoothing_scale.reshape(-1)
        highest = grid.broadcast(0)[2] * grid.scale - (0 if marker.offset is None else marker.offset)
        passed, layer = [], _sole_producer(node)
        while layer and (kind_of(layer) in (Kind.RELU, Kind.MAX_POOL) or _is_idle_relu6(layer, highest / scale.min())):
            passed.append(layer)
            layer = _sole_producer(layer)
        if layer and smoothing_scale.dim() == 1 and keeps_value_channels(layer):
            layer = _sole_producer(layer, 2)
        parameters = _parameters(layer, on_last_axis=smoothing_scale.dim() == 1) if layer else []
        if not parameters:
            raise Declined("its input is not the result of a layer that nothing else reads")
        scaled = [self._scaled(each, scale) for each in parameters]
        for (reader, place, _), new in zip(parameters, scaled, strict=True):
            old = operand(reader, place)
            if isinstance(new, Tensor):
                reader.replace_input_with(place, self.constant(f"{old.name}.for_{marker.name}", new))
            elif source := old.producer():
                self.set_marker(source, new)
        for each in (each for each in passed if kind_of(each) is Kind.RELU6):
            if self.keeps_clips:
                each.replace_input_with(2, self.constant(f"{marker.name}.ceiling", highest.reshape(())))
            else:
                each.op_type = "Relu"
                each.resize_inputs(1)

    def _scaled(self, parameter: _Parameter, scale: Tensor) -> Marker | Tensor:
        """Return a float parameter times ``scale``, or the new marker of a quantized one."""
        reader, place, axis = parameter
        if (array := constant(reader.inputs[place])) is not None:
            if array.ndim <= axis or array.shape[axis] != len(scale):
                raise Declined("a parameter of the layer before it has no entry for each channel")
            return torch.tensor(array) * along(scale, axis, array.ndim)
        node = _sole_producer(reader, place)
        if node is None or node.domain != DOMAIN or (marker := self.marker(node)).value is None:
            raise Declined("a parameter of the layer before it is computed or shared")
        if sum(self.marker(each) is marker for each in super().select(self.editor.graph)) > 1:
            raise Declined("the layer before it is called twice")
        if (grid := self.grid(node)).axis != axis or grid.block_size:
            raise Declined("the layer before it has no scale for each channel")
        value = marker.value * along(scale, axis, marker.value.dim())
        scaled = replace(grid, scale=grid.scale * scale)
        return replace(marker, grid=scaled, value=value, codes=grid.codes(marker.value))


def _sole_producer(reader: ir.Node, place: int = 0) -> ir.Node | None:
    """Return the node that computes an input of ``reader``, if nothing else reads that tensor."""
    value = reader.inputs[place]
    return None if value is None or value.is_graph_output() or len(readers(value)) != 1 else value.producer()


def _parameters(layer: ir.Node, on_last_axis: bool) -> list[_Parameter]:
    """Return the weight and bias that scale the channels of a node's result, or nothing if it has none."""
    kind = kind_of(layer)
    if (kind is Kind.CONV and not on_last_axis) or (kind is Kind.NORM and on_last_axis):
        found = [_Parameter(layer, 1, 0), _Parameter(layer, 2, 0)]
    elif kind is Kind.LINEAR:
        found = [_Parameter(layer, 1, 0 if layer.attributes.get_int("transB") else 1), _Parameter(layer, 2, 0)]
    elif kind is Kind.ADD and on_last_axis and (product := _sole_producer(layer)) and kind_of(product) is Kind.MATMUL:
        source = _sole_producer(product, 1)
        weight = _Parameter(source, 0, 0) if source and source.op_type == "Transpose" else _Parameter(product, 1, 1)
        found = [weight, _Parameter(layer, 1, 0)]
    else:
        found = []
    return [each for each in found if any(each.reader.inputs[each.place : each.place + 1])]


def _is_idle_relu6(node: ir.Node, highest: Tensor) -> bool:
    """Return whether a node clips at 0, and at a bound that the next quantizer's ``highest`` value does not exceed."""
    if kind_of(node) is not Kind.RELU6 or len(node.inputs) != 3:
        return False
    low, high = map(constant, node.inputs[1:])
    return low is not None and high is not None and low.item() == 0 and highest.item() <= high.item() * (1 + 1e-6)
