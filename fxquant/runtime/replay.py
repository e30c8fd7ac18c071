"""Rewrites a float model and a table as the Q/DQ graph that TensorRT's implicit INT8 mode computes.

    x -> [Conv -> Add -> Relu] -> y   =>   x -> Q -> DQ -> [Conv -> Add -> Relu] -> y -> Q -> DQ

Every tensor that has a range is rounded, unless it lies inside a kernel or is an output of the network. A kernel's
weight is rounded only if its inputs and its output have ranges.
"""

import os
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from fxquant.kinds import Kind
from fxquant.runtime.fusions import WeightedLayer
from fxquant.runtime.operators import kind_of
from fxquant.runtime.queries import activations, label, may_be_float32, weight_array
from fxquant.runtime.table_pass import TablePass, channel_axis, load_float_model, quantized_weight
from fxquant.runtime.tables import read_table, warn_unmatched


@dataclass(frozen=True)
class Replay:
    """The result of `replay_table`."""

    model: onnx.ModelProto
    float_layers: dict[str, tuple[str, ...]]
    """Each weighted node that falls back to float, with the tensors whose ranges it lacks."""
    unmatched: tuple[str, ...]
    """The table's names that are no tensor of the model."""


def replay_table(onnx_path: str | os.PathLike[str], table_path: str | os.PathLike[str]) -> Replay:
    """Return what TensorRT computes from a float model and a table, if it picks INT8 wherever it may.

    The model's tensors keep their names and stay unrounded; readers of ``name`` take ``name/dequantized``.
    """
    replay = ReplayPass(read_table(table_path))
    model = replay(load_float_model(onnx_path)).model
    warn_unmatched(replay.unmatched)
    return Replay(ir.to_proto(model), replay.float_layers, replay.unmatched)


class ReplayPass(TablePass):
    """Rounds every tensor and weight that TensorRT would round, given the table."""

    def place(self, model: ir.Model, layers: list[WeightedLayer]) -> dict[ir.Value, float]:
        inner = {value for layer in layers for value in layer.kernel.inner}
        tensors = (value for graph in model.graphs() for value in activations(graph) if value not in inner)
        floats = (value for value in tensors if may_be_float32(value) and weight_array(value) is None)
        rounded = {value: self.scales[value.name] for value in floats if value.name in self.scales}
        for layer in layers:
            edges = (*layer.node.inputs, layer.kernel.skip, layer.kernel.output)
            names = dict.fromkeys(each.name or "" for each in edges if each and weight_array(each) is None)
            if missing := tuple(name for name in names if name not in self.scales):
                self.float_layers[label(layer.node)] = missing
            else:
                layer.node.replace_input_with(layer.weight_index, self._rounded_weight(layer))
        return rounded

    def _rounded_weight(self, layer: WeightedLayer) -> ir.Value:
        node, name, axis = layer.node, f"{layer.node.outputs[0].name}/weight", channel_axis(layer)
        # A transposed convolution's weight is (in, out / groups, ...), so a channel is one column of one group's rows.
        groups = node.attributes.get_int("group", 1) if kind_of(node) is Kind.DECONV else 1
        array, scale = quantized_weight(layer, axis, groups)
        codes = self.constant(node, f"{name}/quantized", array)
        if groups == 1 and layer.weight_index == 1:
            grid = self.grid(node, name, scale.reshape(() if axis is None else -1))
            return self.editor.add(node, name, "DequantizeLinear", codes, *grid, axis=axis or 0)
        # No single axis holds the scales of groups, and ONNX Runtime fails on per-row scales of a left operand.
        grid = self.grid(node, name, np.ones((), np.float32))
        steps = self.editor.add(node, f"{name}/steps", "DequantizeLinear", codes, *grid)
        rows = np.broadcast_to(scale, (groups, len(array) // groups, *scale.shape[2:])).reshape(-1, *scale.shape[2:])
        return self.editor.add(node, name, "Mul", steps, self.constant(node, f"{name}/scales", rows.copy()))
