"""Writes the per-channel gains of activation quantizers into the graph.

A gain g > 0 folds into the layer that produces the tensor, if nothing else reads it on the way:

    relu(x W + b) * g = relu(x (W g) + b g)

With per-channel weights that only rescales each channel's grid. ReLU6 lets a gain through if the quantizer
saturates before 6 in every channel. Any other gain becomes a Mul, which TensorRT runs inside the kernel before it.
"""

from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import DOMAIN, MarkedModel, Marker, Role
from fxquant.scheme import along

_STEPS = {"gain": ("Mul", "with_gain"), "offset": ("Add", "with_offset"), "inverse_gain": ("Mul", "restored")}


def place_gains(marked: MarkedModel, editor: Editor) -> None:
    for node, marker in marked.marked_nodes():
        x, result = node.inputs[0] if node.inputs else None, node.outputs[0]
        if marker.smoothing_scale is None or x is None or marker.role is Role.RANGE:
            continue
        if marker.inverse_smoothing_scale is not None:
            readers = list(result.uses())
            restored = _step(editor, node, marker.name, "inverse_gain", result, marker.inverse_smoothing_scale)
            editor.graph.insert_after(node, restored.producer())  # type: ignore[arg-type]
            for reader, index in readers:
                reader.replace_input_with(index, restored)
            if result.is_graph_output():
                editor.graph.outputs[editor.graph.outputs.index(result)] = restored
                name = restored.name
                restored.name, result.name = result.name, name
        folded = bool((marker.smoothing_scale == 1).all()) or _fold(marked, editor, x, marker)
        for part, value in (("gain", None if folded else marker.smoothing_scale), ("offset", marker.offset)):
            if value is not None:
                node.replace_input_with(0, x := _step(editor, node, marker.name, part, x, value))


def there_and_back(editor: Editor, node: ir.Node, marker: Marker, x: ir.Value) -> ir.Value:
    """Put a gain and its inverse in place of a marker. Returns the tensor between them, which a table may round."""
    assert marker.smoothing_scale is not None
    scaled = _step(editor, node, marker.name, "gain", x, marker.smoothing_scale)
    editor.replace(node, _step(editor, node, marker.name, "inverse_gain", scaled, 1 / marker.smoothing_scale))
    return scaled


def _step(editor: Editor, node: ir.Node, name: str, part: str, x: ir.Value, value: Tensor) -> ir.Value:
    op, suffix = _STEPS[part]
    y = editor.add(node, f"{name}_{suffix}", op, x, editor.constant(f"{name}.{part}", value))
    y.type, y.shape = node.outputs[0].type, node.outputs[0].shape
    return y


def _private_producer(value: ir.Value | None) -> ir.Node | None:
    if value is None or value.is_graph_output() or sum(user.op_type != "Shape" for user in value.consumers()) != 1:
        return None
    return value.producer()


def _fold(marked: MarkedModel, editor: Editor, x: ir.Value, marker: Marker) -> bool:
    assert marker.smoothing_scale is not None and marker.grid is not None
    gain, on_last_axis = marker.smoothing_scale.reshape(-1), marker.smoothing_scale.dim() == 1
    top = (
        marker.grid.broadcast(0)[2] * marker.grid.scale - (0 if marker.offset is None else marker.offset)
    ) / gain.min()
    passed, node = [], _private_producer(x)
    while node is not None and (node.op_type in ("Relu", "MaxPool") or _is_idle_relu6(node, top)):
        passed.append(node)
        node = _private_producer(node.inputs[0])
    if node is None:
        return False
    # The inputs to rescale, each with its channel axis.
    parts: list[tuple[ir.Node, int, int]] = []
    product = _private_producer(node.inputs[0]) if node.op_type == "Add" else None
    if node.op_type == "Conv" and not on_last_axis:
        parts = [(node, 1, 0), (node, 2, 0)]
    elif node.op_type == "Gemm":
        parts = [(node, 1, 0 if node.attributes.get_int("transB") else 1), (node, 2, 0)]
    elif node.op_type == "LayerNormalization" and on_last_axis:
        parts = [(node, 1, 0), (node, 2, 0)]
    elif product is not None and product.op_type == "MatMul" and on_last_axis:
        transpose = _private_producer(product.inputs[1])
        transposed = transpose is not None and transpose.op_type == "Transpose"
        parts = [(transpose, 0, 0) if transposed else (product, 1, 1), (node, 1, 0)]  # type: ignore[list-item]
    parts = [part for part in parts if part[1] < len(part[0].inputs) and part[0].inputs[part[1]] is not None]
    scaled = [_scaled(marked, reader.inputs[index], gain, axis) for reader, index, axis in parts]  # type: ignore[arg-type]
    if not parts or any(each is None for each in scaled):
        return False
    for (reader, index, _), new in zip(parts, scaled, strict=True):
        if isinstance(new, Marker):
            source = reader.inputs[index].producer()  # type: ignore[union-attr]
            source.attributes["number"] = ir.AttrInt64("number", len(marked.markers))  # type: ignore[union-attr]
            marked.markers.append(new)
        else:
            reader.replace_input_with(index, editor.constant(f"{reader.inputs[index].name}.for_{marker.name}", new))  # type: ignore[union-attr]
    for each in passed:
        if each.op_type == "Clip":
            each.op_type = "Relu"
            each.resize_inputs(1)
    return True


def _scaled(marked: MarkedModel, value: ir.Value, gain: Tensor, axis: int) -> Marker | Tensor | None:
    """A constant times ``gain``, or None if it is no constant, or its grid cannot follow."""
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        tensor = torch.tensor(constant.numpy())
        fits = tensor.dim() > axis and tensor.shape[axis] == len(gain)
        return tensor * along(gain, axis, tensor.dim()) if fits else None
    node = _private_producer(value)
    if node is None or node.domain != DOMAIN:
        return None

    marker = marked.markers[node.attributes["number"].as_int()]
    shared = sum(each is marker for _, each in marked.marked_nodes()) > 1
    if (
        shared
        or marker.role not in (Role.WEIGHT, Role.BIAS)
        or not marker.grid
        or marker.grid.axis != axis
        or marker.grid.block_size
    ):
        return None
    assert marker.value is not None
    grid = replace(marker.grid, scale=marker.grid.scale * gain)
    scaled = marker.value * along(gain, axis, marker.value.dim())
    return replace(marker, grid=grid, value=scaled, codes=marker.grid.codes(marker.value))


def _is_idle_relu6(node: ir.Node, top: Tensor) -> bool:
    bounds = [each and ir.convenience.get_const_tensor(each) for each in node.inputs[1:]]
    if node.op_type != "Clip" or len(bounds) != 2 or any(each is None for each in bounds):
        return False
    low, high = (each.numpy().item() for each in bounds)  # type: ignore[union-attr]
    return low == 0 and top.item() <= high * (1 + 1e-6)
