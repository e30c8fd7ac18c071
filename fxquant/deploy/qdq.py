"""Writes the markers as standard QuantizeLinear and DequantizeLinear nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import MarkedModel, Marker, Role, call_name
from fxquant.deploy.shields import shield_float_layers, shield_second_roundings
from fxquant.scheme import Grid


def storage_type(grid: Grid) -> ir.DataType:
    """Return the type that holds the grid's codes. A format that has none keeps float values."""
    return ir.DataType[grid.format.onnx_type(grid) or "FLOAT"]


def is_narrow(grid: Grid) -> bool:
    storage = storage_type(grid)
    return grid.format.is_integer and (grid.quant_min, grid.quant_max) != (storage.min, storage.max)


def to_qdq(marked: MarkedModel, backend: Backend) -> Editor:
    """Return the Q/DQ graph, in the form that the runtime of ``backend`` needs."""
    marked, float_weights = marked.copy(), backend.float_weights
    editor = Editor(marked.model)
    for node, marker in marked.marked_nodes():
        kept = node.inputs[0] if marker.role is Role.RANGE else _dequantized(editor, node, marker, float_weights)
        editor.replace(node, kept)  # type: ignore[arg-type]
    if backend.rounds_float_layers:
        shield_float_layers(editor)
        shield_second_roundings(editor)
    return editor


def _dequantized(editor: Editor, node: ir.Node, marker: Marker, float_weights: bool) -> ir.Value:
    grid, name = marker.grid, marker.name
    assert grid is not None
    own = call_name(name, node.attributes.get_int("call", 0))
    if grid.format.onnx_type(grid) is None:
        return _spelled_out(editor, node, own, grid) if marker.value is None else editor.constant(name, marker.value)
    storage = storage_type(grid)
    # TensorRT silently runs a layer in float if a per-tensor scale has the shape [1].
    shape = grid.scale.shape if grid.block_size else () if grid.axis is None else (-1,)
    operands = [editor.constant(f"{name}.scale", grid.scale.reshape(shape))]
    operands.append(editor.constant(f"{name}.zero_point", grid.zero_point.reshape(shape), storage))
    layout: dict[str, Any] = {} if grid.axis is None else {"axis": grid.axis}
    layout |= {"block_size": grid.block_size} if grid.block_size else {}
    if marker.value is not None and not (float_weights and marker.role is Role.WEIGHT and not grid.block_size):
        codes = editor.constant(name, grid.codes(marker.value) if marker.codes is None else marker.codes, storage)
    else:
        x = node.inputs[0] if marker.value is None else editor.constant(name, marker.value)
        assert x is not None
        if grid.ties_up and marker.value is None:  # QuantizeLinear rounds half to even.
            step = editor.constant(f"{name}.step", grid.broadcast(0 if grid.axis is None else len(x.shape or ()))[0])
            for kind, other in (
                ("Div", [step]),
                ("Add", [editor.constant("half", np.float32(0.5))]),
                ("Floor", []),
                ("Mul", [step]),
            ):
                x = editor.add(node, f"{own}_{kind.lower()}", kind, x, *other)
            x.type, x.shape = node.outputs[0].type, node.outputs[0].shape
        if marker.value is None and is_narrow(grid):
            x = editor.clip(node, name, x, grid)
        codes = editor.add(node, f"{own}_quantized", "QuantizeLinear", x, *operands, **layout)
    return editor.add(node, f"{own}_dequantized", "DequantizeLinear", codes, *operands, **layout)


def _spelled_out(editor: Editor, node: ir.Node, name: str, grid: Grid) -> ir.Value:
    """ONNX has no such type, so ``Grid.nearest`` is spelled out."""

    def op(kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else editor.constant(f"log_grid.{x}", np.float32(x)) for x in inputs]
        return editor.add(node, f"{name}_{kind.lower()}", kind, *values, **attributes)

    scale = editor.constant(
        f"{name}.step", grid.broadcast(0 if grid.axis is None else len(node.outputs[0].shape or ()))[0]
    )
    nearest = grid.format.nearest_in_onnx(op, op("Div", node.inputs[0], scale))
    return editor.add(node, f"{name}_dequantized", "Mul", nearest, scale)
