"""Turns a float model and a table into a Q/DQ model, for the releases of TensorRT that take no table.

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
from fxquant.fusion_rules import TENSORRT_TABLE
from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.fusions import WeightedLayer
from fxquant.runtime.onnx_files import check_outputs, existing_model, model_files, save_model
from fxquant.runtime.operators import kind_of
from fxquant.runtime.queries import label, may_be_float32, operand, weight_array
from fxquant.runtime.table_pass import TablePass, channel_axis, load_float_model, quantized_weight
from fxquant.runtime.tables import read_table, warn_unmatched
from fxquant.utils.files import staged
from fxquant.utils.logger import logger

# A result that the table leaves out takes its operand's range. That could be far too wide after these four kinds.
_INHERITING_RANGE = TENSORRT_TABLE.keeps_range - {Kind.RELU6, Kind.SELECT, Kind.UPSAMPLE, Kind.RESIZE}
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
    """Do what `table_to_qdq` does, for a table that has been read."""
    upgrade = UpgradePass(table)
    model = upgrade(load_float_model(source)).model
    with staged(out.parent) as folder:
        save_model(model, folder / out.name, _INLINE_BYTES)
    return Upgrade(out, upgrade.float_layers, upgrade.unmatched)


class UpgradePass(TablePass):
    """Rounds only the tensors whose Q/DQ pairs TensorRT can fuse, and raises if there is none."""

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
        axis = channel_axis(layer) if layer.weight_index == 1 else None
        codes, scale = quantized_weight(layer, axis)
        # Float weights with a Q are the one form that every release of TensorRT takes.
        weight = self.constant(node, name, np.asarray(codes * scale[0]))
        grid = self.grid(node, name, scale.reshape(() if axis is None else -1))
        return self.editor.add_qdq(node, f"{name}/", weight, grid, axis=axis or 0)
