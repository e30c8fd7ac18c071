"""Choosing the opset, and stepping below 18, which is the lowest that torch exports. TensorRT 8.6 stops at 17."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import Marker, Role
from fxquant.errors import ConfigError, ExportError

_LOWEST, _HIGHEST = 13, 23


def choose_opset(asked: int | None, default: int, markers: Sequence[Marker]) -> int:
    grids = [marker.grid for marker in markers if marker.grid and marker.role is not Role.BIAS]
    lowest = max((grid.format.lowest_opset(grid) for grid in grids), default=_LOWEST)
    reason = " for more than 8 bits, FP8 or blocks" if lowest > _LOWEST else ""
    if asked is None:
        return max(lowest, default)
    if not isinstance(asked, int) or not lowest <= asked <= _HIGHEST:
        raise ConfigError(f"opset must be from {lowest} to {_HIGHEST}{reason}, not {asked!r}.")
    return asked


def lower_opset(model: ir.Model, version: int, required: bool) -> None:
    """Rewrite ``model`` for an earlier opset. If it cannot be and that is not ``required``, it stays as it is."""
    if version >= model.opset_imports[""]:
        return
    lowered = model.clone()
    editor = Editor(lowered)
    misfits = set()
    for node in list(ir.traversal.RecursiveGraphIterator(lowered.graph)):
        if node.domain == "":
            node.version = None
            if not _lower(editor, node, version):
                misfits.add(node.op_type)
    if misfits and required:
        raise ExportError(
            f"Opset {version} cannot express this model's {', '.join(sorted(misfits))}. Use a later opset."
        )
    if not misfits:
        model.graph = lowered.graph
        model.opset_imports[""] = version
        model.ir_version = 8  # The IR version of opset 17, which old parsers insist on.


def _lower(editor: Editor, node: ir.Node, version: int) -> bool:
    """Fit a node to the schema that it has in ``version``, if that keeps its meaning."""
    if not onnx.defs.has(node.op_type, version):
        return False
    old, new = onnx.defs.get_schema(node.op_type, version), onnx.defs.get_schema(node.op_type, 18)
    if "axes" in old.attributes and "axes" not in new.attributes and len(node.inputs) > 1:  # The reductions.
        if node.inputs[1] is not None:
            if (axes := ir.convenience.get_const_tensor(node.inputs[1])) is None:
                return False
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.numpy().reshape(-1).tolist())
        node.resize_inputs(1)
    if node.op_type == "Split" and "num_outputs" in node.attributes:
        del node.attributes["num_outputs"]
        shape, parts = node.inputs[0].shape, len(node.outputs)  # type: ignore[union-attr]
        length = shape[node.attributes.get_int("axis", 0)] if shape else None
        if not isinstance(length, int):
            return False
        size = -(-length // parts)
        node.resize_inputs(2)
        node.replace_input_with(
            1, editor.constant(f"{node.name}.sizes", [size] * (parts - 1) + [length - size * (parts - 1)])
        )
    if node.op_type == "Reshape" and "allowzero" not in old.attributes:
        node.attributes.pop("allowzero", None)  # It matters only for empty tensors.
    for name in [name for name in node.attributes if name not in old.attributes]:
        default, value = new.attributes[name].default_value, node.attributes.pop(name).value
        if not default.type or value not in (default.i if default.type == default.INT else default.s.decode(),):
            return False
    reduction = node.attributes.get_string("reduction", "none")
    return len([each for each in node.inputs if each is not None]) <= old.max_input and reduction not in ("max", "min")
