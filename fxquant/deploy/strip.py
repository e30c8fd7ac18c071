"""Takes the markers out of a graph, for runtimes that read a float model and a table."""

from dataclasses import dataclass

import onnx_ir as ir

from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import MarkedModel, Marker, Role
from fxquant.deploy.smoothing import there_and_back


@dataclass(frozen=True)
class Stripped:
    """A float model whose weights lie on their grids, and the tensor that each marker stood on."""

    editor: Editor
    tensors: list[tuple[ir.Value, Marker]]

    def having(self, role: Role) -> list[tuple[ir.Value, Marker]]:
        return [(value, marker) for value, marker in self.tensors if marker.role is role]


def strip(marked: MarkedModel, highest_code: int | None = None) -> Stripped:
    """Where a table can only say "up to ``highest_code``", activations with fewer codes keep a Clip."""
    marked = marked.copy()
    editor = Editor(marked.model)
    tensors = []
    repeats = _second_roundings(marked)
    for node, marker in marked.marked_nodes():
        value = node.inputs[0] if marker.value is None else editor.constant(marker.name, marker.value)
        assert value is not None and marker.grid is not None
        if marker.role is Role.ACTIVATION and highest_code and marker.grid.quant_max < highest_code:
            value = editor.clip(node, marker.name, value, marker.grid)
        if marker.role is Role.RANGE and marker.smoothing_scale is not None:
            tensors.append((there_and_back(editor, node, marker, value), marker))
        elif node in repeats and value is node.inputs[0]:
            editor.replace(node, value)
        else:
            tensors.append((editor.replace(node, value), marker))
    return Stripped(editor, tensors)


def _second_roundings(marked: MarkedModel) -> set[ir.Node]:
    """Return the markers that round a rounded tensor. A table has one range for it, and the first bounds its values."""
    rounded: set[ir.Value | None] = set()
    found = set()
    for node, marker in marked.marked_nodes():
        rounds, was_rounded = marker.role is Role.ACTIVATION, not rounded.isdisjoint(node.inputs)
        if rounds and was_rounded:
            found.add(node)
        if rounds or (was_rounded and marker.smoothing_scale is None):
            rounded.add(node.outputs[0])
    return found
