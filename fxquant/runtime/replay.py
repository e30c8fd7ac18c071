"""A float model and a table, rewritten as the Q/DQ graph that TensorRT's implicit INT8 mode computes.

The rounding rules, from NVIDIA's developer guide, are in `rounding_nodes`.
A kernel (see `fusions`) is INT8 only if its inputs and its output have ranges. Network outputs stay float.
"""

import os
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from fxquant.runtime import rounding_nodes as nodes
from fxquant.runtime.fusions import Fusion, constant, find_fusions
from fxquant.runtime.tables import read_table, unmatched_names, usable_scales, warn_unmatched


@dataclass(frozen=True)
class Replay:
    """The result of `replay_table`."""

    model: onnx.ModelProto
    float_layers: dict[str, tuple[str, ...]]
    """Each weighted node that falls back to float, with the tensors whose ranges it lacks."""
    unmatched: tuple[str, ...]
    """The table's names that are no tensor of the model."""


def replay_table(onnx_path: str | os.PathLike[str], table_path: str | os.PathLike[str]) -> Replay:
    """What TensorRT computes from a float model and a table, if it picks INT8 wherever it may.

    The model's tensors keep their names and stay unrounded; readers of ``name`` take ``name/dequantized``.
    """
    table = read_table(table_path)
    model = nodes.load_float_model(onnx_path)
    tensors = nodes.activations(model)
    unmatched = unmatched_names(table, {value.name or "" for value in tensors})
    warn_unmatched(unmatched)
    scales = usable_scales(table)

    inner: set[ir.Value] = set()
    float_layers = {}
    fusions = [(graph, fusion) for graph in model.graphs() for fusion in find_fusions(graph, scales.keys())]
    for graph, fusion in fusions:
        inner.update(fusion.inner)
        edges = dict.fromkeys(value.name or "" for value in (*fusion.inputs, fusion.output))
        if missing := tuple(name for name in edges if name not in scales):
            float_layers[nodes.label(fusion.node)] = missing
        else:
            _round_weight(graph, fusion)
    for value in tensors:
        is_activation = value.dtype in (None, ir.DataType.FLOAT) and constant(value) is None
        if value.name in scales and value not in inner and is_activation and value.uses():
            nodes.round_activation(value, scales[value.name])
    nodes.tidy(model)
    return Replay(ir.to_proto(model), float_layers, unmatched)


def _round_weight(graph: ir.Graph, fusion: Fusion) -> None:
    node, name = fusion.node, f"{fusion.node.outputs[0].name}/weight"
    # A transposed convolution's weight is (in, out / groups, ...), so a channel is one column of one group's rows.
    groups = node.attributes.get_int("group", 1) if node.op_type == "ConvTranspose" else 1
    axis = nodes.channel_axis(fusion)
    steps, scale = nodes.weight_grid(fusion, axis, groups)
    codes = nodes.add_initializer(graph, f"{name}/quantized", steps)
    if groups == 1 and fusion.weight_index == 1:
        grid = nodes.add_grid(graph, name, scale.reshape(() if axis is None else -1))
        rounded = nodes.add_node(graph, "DequantizeLinear", [codes, *grid], name, axis=axis or 0)
    else:
        # No single axis holds the scales of groups, and ONNX Runtime fails on per-row scales of a left operand.
        grid = nodes.add_grid(graph, name, np.ones((), np.float32))
        unit = nodes.add_node(graph, "DequantizeLinear", [codes, *grid], f"{name}/steps")
        rows = np.broadcast_to(scale, (groups, len(steps) // groups, *scale.shape[2:])).reshape(-1, *scale.shape[2:])
        per_row = nodes.add_initializer(graph, f"{name}/scales", rows.copy())
        rounded = nodes.add_node(graph, "Mul", [unit, per_row], name)
    node.replace_input_with(fusion.weight_index, rounded)
