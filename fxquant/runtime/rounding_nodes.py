"""Adding Q/DQ nodes to a float model by a table's scales: what `replay_table` and `table_to_qdq` share.

activation:  clip(round_half_even(x / s), -128, 127) * s     s from the table
weight:      floor(w / s + 1/2) * s                          s = max|w| / 127 per output channel
"""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveInitializersFromInputsPass, RemoveUnusedNodesPass

from fxquant.errors import ConfigError
from fxquant.runtime.fusions import Fusion
from fxquant.runtime.onnx_files import load_model, to_ir
from fxquant.runtime.tables import INT8_MAX

_PER_CHANNEL_OPSET = 13


def load_float_model(path: str | os.PathLike[str]) -> ir.Model:
    """The model with its shapes and weights, in an opset that has per-channel Q/DQ."""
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
    RemoveInitializersFromInputsPass()(model)
    InlinePass()(model)
    return model


def activations(model: ir.Model) -> list[ir.Value]:
    """Return the tensors that a table may name, those in the bodies of ``If``, ``Loop`` and ``Scan`` included."""
    inputs = [value for graph in model.graphs() for value in graph.inputs]
    return [*inputs, *(value for node in model.graph.all_nodes() for value in node.outputs)]


def tidy(model: ir.Model) -> None:
    """Put the added nodes in order, and drop the weights that they replace."""
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def label(node: ir.Node) -> str:
    """What to call a node in a message."""
    return node.name or node.outputs[0].name or node.op_type


def add_initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(array, name=name))
    graph.register_initializer(value)
    return value


def add_node(graph: ir.Graph, op_type: str, inputs: list[ir.Value], name: str, **attributes: int) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, name=name)
    node.outputs[0].name = name
    graph.append(node)
    return node.outputs[0]


def add_grid(graph: ir.Graph, name: str, scale: np.ndarray) -> list[ir.Value]:
    """The scale and the zero point of a symmetric INT8 grid."""
    zero = np.zeros(scale.shape, np.int8)
    return [add_initializer(graph, f"{name}/scale", scale), add_initializer(graph, f"{name}/zero_point", zero)]


def add_qdq(graph: ir.Graph, value: ir.Value, scale: np.ndarray, suffix: str = "", **attributes: int) -> ir.Value:
    """Return ``value`` rounded, by nodes that are named after it and ``suffix``."""
    grid = add_grid(graph, name := f"{value.name}{suffix}", scale)
    codes = add_node(graph, "QuantizeLinear", [value, *grid], f"{name}/quantized", **attributes)
    return add_node(graph, "DequantizeLinear", [codes, *grid], f"{name}/dequantized", **attributes)


def round_activation(value: ir.Value, scale: float) -> None:
    """Round ``value`` for all its readers, once in each graph that has some. As a graph's output, it stays float."""
    rounded: dict[ir.Graph, ir.Value] = {}
    for node, index in list(value.uses()):
        assert isinstance(node.graph, ir.Graph)
        if node.graph not in rounded:
            # TensorRT wants names that are unique among all graphs.
            suffix = "" if node.graph is value.graph else f"/{len(rounded)}"
            rounded[node.graph] = add_qdq(node.graph, value, np.array(scale, np.float32), suffix)
        node.replace_input_with(index, rounded[node.graph])


def weight_grid(fusion: Fusion, axis: int | None, groups: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The weight's int8 codes, and its scales along ``axis`` with a leading axis for the groups of its rows."""
    weight = fusion.weight
    if weight.dtype != np.float32 or not np.isfinite(weight).all():
        raise ConfigError(
            f"The weight of {label(fusion.node)!r} is not finite float32. Export the model in float32 again."
        )
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    others = tuple(dim + 1 for dim in range(weight.ndim) if dim != axis)
    scale = np.abs(grouped).max(axis=others, keepdims=True) / np.float32(INT8_MAX)
    # Any scale suits a dead channel. Its neighbours' keeps the bias precise in a runtime that rounds it by the scale.
    alive = scale >= np.finfo(np.float32).tiny
    scale = np.where(alive, scale, scale.max() if alive.any() else np.float32(2**-16))
    steps = np.floor((grouped / scale).astype(np.float64) + 0.5).clip(-INT8_MAX, INT8_MAX)
    return steps.reshape(weight.shape).astype(np.int8), scale


def channel_axis(fusion: Fusion) -> int | None:
    """The axis of the weight along which output channels lie; None for a vector, which has one."""
    node, rank, on_right = fusion.node, fusion.weight.ndim, fusion.weight_index == 1
    if node.op_type == "MatMul":
        return None if rank == 1 else rank - (1 if on_right else 2)
    if node.op_type == "Gemm":
        return int(on_right != bool(node.attributes.get_int("transB" if on_right else "transA", 0)))
    return int(node.op_type == "ConvTranspose")
