"""Keeps TensorRT from quantizing, by its table, the layers that the simulation runs in float.

It rounds the weight of any layer between two ranges, and rounds a tensor with a range for all its readers. So what a
float layer reads gets no range. Where a quantizer shares such a tensor, a Max with its grid's lowest value makes two
tensors of it, and changes no code.
"""

import onnx_ir as ir

from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import MarkedModel, Marker, Role
from fxquant.deploy.table import SHRINKING

APART = "_apart"  # In the name of such a Max.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVING = SHRINKING | {"Pad", "Expand", "Tile", "Concat"}


def with_gaps(marked: MarkedModel) -> tuple[MarkedModel, set[str]]:
    """Return a copy of the model for the table route, and the tensors that its table must leave out."""
    marked = marked.copy()
    editor, markers = Editor(marked.model), dict(marked.marked_nodes())
    layers = [node for node in editor.graph if node.op_type in _LAYERS]
    readers = {node for node in layers if not all(_is_rounded(x, markers) for x in node.inputs[:2])}
    pending, gaps = [x for node in readers for x in node.inputs[:2] if x is not None], set[ir.Value]()
    while pending:
        gaps.add(value := pending.pop())
        if (node := value.producer()) is not None and node not in readers and (sources := _sources(node, markers)):
            readers.add(node)
            pending += sources
    for node, marker in markers.items():
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        if x is not None and marker.role is Role.ACTIVATION:
            if x in gaps:
                node.replace_input_with(0, _apart(editor, node, marker, x))
            for reader, index in [use for use in y.uses() if use.node in readers]:
                reader.replace_input_with(index, copy := _apart(editor, reader, marker, y))
                gaps.add(copy)
            gaps.discard(y)
    for node, marker in markers.items():
        if marker.role is Role.RANGE and node in readers and (x := node.inputs[0]) is not None:
            editor.replace(node, x)
    return marked, {str(value.name) for value in gaps}


def _sources(node: ir.Node, markers: dict[ir.Node, Marker]) -> list[ir.Value]:
    """Return the inputs whose values a node only moves or clips, so that rounding them rounds its result."""
    moves = markers[node].role is Role.RANGE if node in markers else node.op_type in _MOVING
    return [x for x in (node.inputs if node.op_type == "Concat" else node.inputs[:1]) if x is not None and moves]


def _is_rounded(value: ir.Value | None, markers: dict[ir.Node, Marker]) -> bool:
    if value is None or (node := value.producer()) is None:
        return False
    if sources := _sources(node, markers):
        return all(_is_rounded(each, markers) for each in sources)
    return node in markers


def _apart(editor: Editor, before: ir.Node, marker: Marker, x: ir.Value) -> ir.Value:
    assert marker.grid is not None
    scale, low, _ = marker.grid.broadcast(0)
    lowest = editor.constant(f"{marker.name}.lowest", low * scale)
    copy = editor.add(before, f"{marker.name}{APART}", "Max", x, lowest)
    copy.type, copy.shape = x.type, x.shape
    return copy
