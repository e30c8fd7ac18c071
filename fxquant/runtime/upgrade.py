"""From a float model and a table to a Q/DQ model, for the releases of TensorRT that take no table.

A table may list every tensor, but each Q/DQ pair that TensorRT cannot fuse costs a kernel. So only three kinds of
tensor are rounded: the operands of convolutions and matrix products, their weights, and the skip input of a
residual sum after a convolution. Bias, batch norm, sum and activation then run inside the layer's kernel.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fxquant.errors import ConfigError
from fxquant.runtime import rounding_nodes as nodes
from fxquant.runtime.fusions import PRODUCTS, Fusion, constant, find_fusions
from fxquant.runtime.onnx_files import check_outputs, existing_model, model_files
from fxquant.runtime.tables import read_table, unmatched_names, usable_scales, warn_unmatched
from fxquant.utils.files import staged
from fxquant.utils.logger import logger

# What these write lies within the range of what they read.
_KEEPING_RANGE = ("Identity", "Dropout", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Relu")
_INLINE_BYTES = 1 << 30  # Well below protobuf's limit of 2 GiB.


@dataclass(frozen=True)
class Upgrade:
    """The result of `table_to_qdq`."""

    path: Path
    float_layers: dict[str, tuple[str, ...]]
    """Each convolution or matrix product that is left in float, with the operands that have no range."""
    unmatched: tuple[str, ...]
    """The table's names that are no tensor of the model."""


def table_to_qdq(
    onnx_path: str | os.PathLike[str], table_path: str | os.PathLike[str], out_path: str | os.PathLike[str]
) -> Upgrade:
    """Write the Q/DQ model for a float model and its calibration cache or clip-range file.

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
    """`table_to_qdq` for a table that has been read."""
    model = nodes.load_float_model(source)
    unmatched = unmatched_names(table, {value.name or "" for value in nodes.activations(model)})
    float_layers = _place(model, usable_scales(table))
    nodes.tidy(model)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    with staged(out.parent) as folder:
        data = f"{out.name}.data" if size > _INLINE_BYTES else None
        ir.save(model, folder / out.name, format="protobuf", external_data=data)
    return Upgrade(out, float_layers, unmatched)


def _place(model: ir.Model, scales: Mapping[str, float]) -> dict[str, tuple[str, ...]]:
    fusions = {fusion.node: fusion for graph in model.graphs() for fusion in find_fusions(graph, scales.keys())}
    rounded: dict[ir.Value, float] = {}
    float_layers = {}
    products = [(graph, node) for graph in model.graphs() for node in graph if node.op_type in PRODUCTS]
    for graph, node in products:
        if node.domain:
            continue
        operands = [value for value in node.inputs[:2] if value is not None and constant(value) is None]
        if not operands or any(value.dtype not in (None, ir.DataType.FLOAT) for value in operands):
            continue
        if missing := tuple(value.name or "" for value in operands if _scale(value, scales) is None):
            float_layers[nodes.label(node)] = missing
            continue
        if (fusion := fusions.get(node)) is not None:
            _round_weight(graph, fusion)
            # A transformer's residual stream gains nothing from INT8, and loses much.
            if node.op_type == "Conv":
                operands += [value for value in fusion.inputs if value not in node.inputs]
        rounded |= {value: scale for value in operands if (scale := _scale(value, scales)) is not None}
    if not rounded:
        lacking = [name for names in float_layers.values() for name in names]
        raise ConfigError(
            f"No layer can run in INT8: the table has no range for the inputs {lacking[:8]}. Use the model's own table."
            if lacking
            else "The model has no float32 convolution or matrix product to quantize. Export it in float32."
        )
    for value, scale in rounded.items():
        nodes.round_activation(value, scale)
    return float_layers


def _scale(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """Tables leave out the tensors of layers that TensorRT removes, and MQBench's hold only the simulated ones."""
    while value.name not in scales:
        node = value.producer()
        if node is None or node.op_type not in _KEEPING_RANGE or node.inputs[0] is None:
            return None
        value = node.inputs[0]
    return scales[value.name or ""]


def _round_weight(graph: ir.Graph, fusion: Fusion) -> None:
    # ONNX Runtime fails on per-row scales of a left operand.
    axis = nodes.channel_axis(fusion) if fusion.weight_index == 1 else None
    codes, scale = nodes.weight_grid(fusion, axis)
    # Float weights with a Q are the one form that every release of TensorRT takes.
    weight = nodes.add_initializer(graph, f"{fusion.node.outputs[0].name}/weight", np.asarray(codes * scale[0]))
    rounded = nodes.add_qdq(graph, weight, scale.reshape(() if axis is None else -1), axis=axis or 0)
    fusion.node.replace_input_with(fusion.weight_index, rounded)
