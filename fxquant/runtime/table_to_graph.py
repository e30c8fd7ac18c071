"""Adds Q/DQ nodes to a float model by the scales of a table, to simulate TensorRT or to build with it.

Both passes round as NVIDIA's developer guide says that TensorRT does:

    activation:  clip(round_half_even(x / s), -128, 127) * s     s from the table
    weight:      floor(w / s + 1/2) * s                          s = max|w| / 127 per output channel
"""

import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from fxquant.errors import ConfigError
from fxquant.fusion_rules import TENSORRT_TABLE
from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.editor import Editor
from fxquant.runtime.fusions import WeightedLayer, weighted_layers
from fxquant.runtime.onnx_files import check_outputs, existing_model, load_model, model_files, open_model, save_model
from fxquant.runtime.operators import activations, kind_of, label, may_be_float32, operand, weight_array
from fxquant.runtime.tables import read_table, unmatched_names, usable_scales, warn_unmatched
from fxquant.utils.files import staged
from fxquant.utils.logger import logger

_PER_CHANNEL_OPSET = 13
# A result that the table leaves out takes its operand's range. That could be far too wide after these four kinds.
_INHERITING_RANGE = TENSORRT_TABLE.keeps_range - {Kind.RELU6, Kind.SELECT, Kind.UPSAMPLE, Kind.RESIZE}
_INLINE_BYTES = 1 << 30  # Well below protobuf's limit of 2 GiB.


@dataclass(frozen=True)
class Replay:
    """The result of `replay_table`."""

    model: onnx.ModelProto
    float_layers: dict[str, tuple[str, ...]]  # The layers left in float, with the tensors whose ranges they lack.
    unmatched: tuple[str, ...]  # The table's names that are no tensor of the model.


@dataclass(frozen=True)
class Upgrade:
    """The result of `table_to_qdq`: the file, and the same findings as in a `Replay`."""

    path: Path
    float_layers: dict[str, tuple[str, ...]]
    unmatched: tuple[str, ...]


def replay_table(onnx_path: str | os.PathLike[str], table_path: str | os.PathLike[str]) -> Replay:
    """Return what TensorRT computes from a float model and a table, if it picks INT8 wherever it may.

    The model's tensors keep their names and stay unrounded; readers of ``name`` take ``name/dequantized``.
    """
    replay = ReplayPass(read_table(table_path))
    model = replay(_load_float_model(onnx_path)).model
    warn_unmatched(replay.unmatched)
    return Replay(ir.to_proto(model), replay.float_layers, replay.unmatched)


def table_to_qdq(
    onnx_path: str | os.PathLike[str], table_path: str | os.PathLike[str], out_path: str | os.PathLike[str]
) -> Upgrade:
    """Write the Q/DQ model for a float model and its table, for the releases of TensorRT that take no table.

    Weights of more than 1 GiB go into ``<out_path>.data``. A failure changes no file.
    """
    source, out = existing_model(onnx_path), Path(out_path)
    table = read_table(table_path)
    check_outputs([out], [*model_files(source), Path(table_path)])
    result = write_upgraded(source, table, out)
    warn_unmatched(result.unmatched)
    for layer, tensors in result.float_layers.items():
        logger.warning("%r stays in float, as the table has no range for %s.", layer, ", ".join(map(repr, tensors)))
    return result


def write_upgraded(source: Path, table: Mapping[str, float], out: Path) -> Upgrade:
    """Do what `table_to_qdq` does, for a table that has been read."""
    upgrade = UpgradePass(table)
    model = upgrade(_load_float_model(source)).model
    with staged(out.parent) as folder:
        save_model(model, folder / out.name, _INLINE_BYTES)
    return Upgrade(out, upgrade.float_layers, upgrade.unmatched)


def _load_float_model(path: str | os.PathLike[str]) -> ir.Model:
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
    model = open_model(proto, Path(path).parent)
    try:
        ir.external_data.load_to_model(model)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the weights of '{path}' ({error}). Copy its data file beside it.") from error
    return ir.passes.Sequential(common.RemoveInitializersFromInputsPass(), common.InlinePass())(model).model


class TablePass(ir.passes.InPlacePass):
    """Requires a model from `_load_float_model`. Ensures that its tensors keep their names, in subgraphs too."""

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


class ReplayPass(TablePass):
    """Rounds every tensor and weight that TensorRT's implicit INT8 mode would round.

        x -> [Conv -> Add -> Relu] -> y   =>   x -> Q -> DQ -> [Conv -> Add -> Relu] -> y -> Q -> DQ

    Every tensor that has a range is rounded, unless it lies inside a kernel or is an output of the network. A kernel's
    weight is rounded only if its inputs and its output have ranges.
    """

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
        node, name, axis = layer.node, f"{layer.node.outputs[0].name}/weight", layer.channel_axis
        # A transposed convolution's weight is (in, out / groups, ...), so a channel is one column of one group's rows.
        groups = node.attributes.get_int("group", 1) if kind_of(node) is Kind.DECONV else 1
        array, scale = layer.quantize(axis, groups)
        codes = self.constant(node, f"{name}/quantized", array)
        if groups == 1 and layer.weight_index == 1:
            grid = self.grid(node, name, scale.reshape(() if axis is None else -1))
            return self.editor.add(node, name, "DequantizeLinear", codes, *grid, axis=axis or 0)
        # No single axis holds the scales of groups, and ONNX Runtime fails on per-row scales of a left operand.
        grid = self.grid(node, name, np.ones((), np.float32))
        steps = self.editor.add(node, f"{name}/steps", "DequantizeLinear", codes, *grid)
        rows = np.broadcast_to(scale, (groups, len(array) // groups, *scale.shape[2:])).reshape(-1, *scale.shape[2:])
        return self.editor.add(node, name, "Mul", steps, self.constant(node, f"{name}/scales", rows.copy()))


class UpgradePass(TablePass):
    """Rounds only the tensors whose Q/DQ pairs TensorRT can fuse, since each other pair costs a kernel.

    Those are the operands and weights of convolutions and matrix products, and the skip input of a residual sum after
    a convolution. Bias, batch norm, sum and activation then run inside the layer's kernel. It raises if there is none.
    """

    def place(self, model: ir.Model, layers: list[WeightedLayer]) -> dict[ir.Value, float]:
        by_node = {layer.node: layer for layer in layers}
        rounded: dict[ir.Value, float] = {}
        for node in [node for graph in model.graphs() for node in graph if kind_of(node) in PRODUCTS]:
            operands = [value for value in node.inputs[:2] if value is not None and weight_array(value) is None]
            if not operands or not all(map(may_be_float32, operands)):
                continue
            if missing := tuple(value.name or "" for value in operands if self._scale(value) is None):
                self.float_layers[label(node)] = missing
                continue
            if (layer := by_node.get(node)) is not None:
                node.replace_input_with(layer.weight_index, self._rounded_weight(layer))
                # The residual sums of a transformer are no faster in INT8, and lose much accuracy.
                if kind_of(node) is Kind.CONV and layer.kernel.skip is not None:
                    operands.append(layer.kernel.skip)
            rounded |= {value: scale for value in operands if (scale := self._scale(value)) is not None}
        if rounded:
            return rounded
        lacking = [name for names in self.float_layers.values() for name in names]
        raise ConfigError(
            f"No layer can run in INT8: the table has no range for the inputs {lacking[:8]}. Use the model's own table."
            if lacking
            else "The model has no float32 convolution or matrix product to quantize. Export it in float32."
        )

    def _scale(self, value: ir.Value) -> float | None:
        """Return the scale of a tensor, or of an earlier one that covers it.

        Tables leave out the results of layers that TensorRT removes, and MQBench's hold only the simulated tensors.
        """
        if value.name in self.scales:
            return self.scales[value.name]
        node = value.producer()
        return self._scale(operand(node)) if node is not None and kind_of(node) in _INHERITING_RANGE else None

    def _rounded_weight(self, layer: WeightedLayer) -> ir.Value:
        node, name = layer.node, f"{layer.node.outputs[0].name}/weight"
        # ONNX Runtime fails on per-row scales of a left operand.
        axis = layer.channel_axis if layer.weight_index == 1 else None
        codes, scale = layer.quantize(axis)
        # Float weights with a Q are the one form that every release of TensorRT takes.
        weight = self.constant(node, name, np.asarray(codes * scale[0]))
        grid = self.grid(node, name, scale.reshape(() if axis is None else -1))
        return self.editor.add_qdq(node, f"{name}/", weight, grid, axis=axis or 0)
