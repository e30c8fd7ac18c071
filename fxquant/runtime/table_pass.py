"""Adds Q/DQ nodes to a float model by the scales of a table: what `replay_table` and `table_to_qdq` share.

Both round as NVIDIA's developer guide says that TensorRT does:

    activation:  clip(round_half_even(x / s), -128, 127) * s     s from the table
    weight:      floor(w / s + 1/2) * s                          s = max|w| / 127 per output channel
"""

import os
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from fxquant.errors import ConfigError
from fxquant.kinds import Kind
from fxquant.runtime.editor import Editor
from fxquant.runtime.fusions import WeightedLayer, weighted_layers
from fxquant.runtime.onnx_files import load_model, to_ir
from fxquant.runtime.operators import kind_of
from fxquant.runtime.queries import activations, label
from fxquant.runtime.tables import INT8_MAX, unmatched_names, usable_scales

_PER_CHANNEL_OPSET = 13


def load_float_model(path: str | os.PathLike[str]) -> ir.Model:
    """Return the model with its shapes and weights, in an opset that has per-channel Q/DQ."""
    # The converter and the shape inference serialize the model, so external weights come in after them.
    proto = load_model(path, external_weights=False)
    if any(node.op_type == "DequantizeLinear" for node in proto.graph.node):
        raise ConfigError(f"'{path}' has Q/DQ nodes. A table goes with the float <model_name>_deploy_model.onnx.")
    try:
        if any(entry.domain in ("", "ai.onnx") and entry.version < _PER_CHANNEL_OPSET for entry in proto.opset_import):
            proto = onnx.version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
        # From version 4 on, an initializer need not be a graph input.
        proto.ir_version = max(proto.ir_version, 7)
        proto = onnx.shape_inference.infer_shapes(proto)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ConfigError(f"Cannot upgrade '{path}' ({error}). Export it again, with opset 13 or later.") from error
    model = to_ir(proto, Path(path).parent)
    try:
        ir.external_data.load_to_model(model)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the weights of '{path}' ({error}). Copy its data file beside it.") from error
    return ir.passes.Sequential(common.RemoveInitializersFromInputsPass(), common.InlinePass())(model).model


class TablePass(ir.passes.InPlacePass):
    """Requires a model from `load_float_model`. Ensures that its tensors keep their names, in subgraphs too.

    After a call, ``float_layers`` has each layer that was left in float with the tensors whose ranges it lacks, and
    ``unmatched`` has the table's names that are no tensor of the model.
    """

    def __init__(self, table: Mapping[str, float]) -> None:
        self.table, self.scales = table, usable_scales(table)

    @abstractmethod
    def place(self, model: ir.Model, layers: list[WeightedLayer]) -> dict[ir.Value, float]:
        """Round the weights, fill ``float_layers``, and return the activations to round with their scales."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.editor = Editor(model)
        self.float_layers: dict[str, tuple[str, ...]] = {}
        names = {value.name or "" for graph in model.graphs() for value in activations(graph)}
        self.unmatched = unmatched_names(self.table, names)
        rounded = self.place(model, [each for graph in model.graphs() for each in weighted_layers(graph, self.scales)])
        for value, scale in rounded.items():
            self._round_activation(value, np.array(scale, np.float32))
        ir.passes.Sequential(common.TopologicalSortPass(), common.RemoveUnusedNodesPass(), common.NameFixPass())(model)
        return ir.passes.PassResult(model, bool(rounded))

    def constant(self, reader: ir.Node, name: str, array: np.ndarray) -> ir.Value:
        """Return a new initializer in the graph of the node that will read it."""
        assert isinstance(reader.graph, ir.Graph)
        return self.editor.initializer(name, ir.tensor(array), reader.graph)

    def grid(self, reader: ir.Node, name: str, scale: np.ndarray) -> tuple[ir.Value, ir.Value]:
        """Return the scale and the zero point of a symmetric INT8 grid."""
        zero = np.zeros(scale.shape, np.int8)
        return self.constant(reader, f"{name}/scale", scale), self.constant(reader, f"{name}/zero_point", zero)

    def _round_activation(self, value: ir.Value, scale: np.ndarray) -> None:
        """Round ``value`` for all its readers, once in each graph that has some. As a graph's output it stays float."""
        rounded: dict[object, ir.Value] = {}
        for node, index in list(value.uses()):
            if node.graph not in rounded:
                # TensorRT wants names that are unique among all graphs.
                name = str(value.name) if node.graph is value.graph else f"{value.name}/{len(rounded)}"
                rounded[node.graph] = self.editor.add_qdq(node, f"{name}/", value, self.grid(node, name, scale))
            node.replace_input_with(index, rounded[node.graph])


def quantized_weight(layer: WeightedLayer, axis: int | None, groups: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight's int8 codes, and its scales along ``axis``, with a leading axis for the groups of its rows."""
    weight = layer.weight
    if weight.dtype != np.float32 or not np.isfinite(weight).all():
        raise ConfigError(
            f"The weight of {label(layer.node)!r} is not finite float32. Export the model in float32 again."
        )
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    others = tuple(dim + 1 for dim in range(weight.ndim) if dim != axis)
    scale = np.abs(grouped).max(axis=others, keepdims=True) / np.float32(INT8_MAX)
    # Any scale suits a channel of zeros. The others' keeps its bias precise in a runtime that rounds it by the scale.
    alive = scale >= np.finfo(np.float32).tiny
    scale = np.where(alive, scale, scale.max() if alive.any() else np.float32(2**-16))
    codes = np.floor((grouped / scale).astype(np.float64) + 0.5).clip(-INT8_MAX, INT8_MAX)
    return codes.reshape(weight.shape).astype(np.int8), scale


def channel_axis(layer: WeightedLayer) -> int | None:
    """Return the axis of a weight along which its output channels lie, or None for a vector, which has one channel."""
    kind, rank, on_right = kind_of(layer.node), layer.weight.ndim, layer.weight_index == 1
    if kind is Kind.MATMUL:
        return None if rank == 1 else rank - (1 if on_right else 2)
    if kind is Kind.LINEAR:
        return int(on_right != bool(layer.node.attributes.get_int("transB" if on_right else "transA", 0)))
    return int(kind is Kind.DECONV)
