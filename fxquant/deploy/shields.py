"""Keeps two passes of a plain ONNX Runtime session from changing what a file computes.

One rounds the float weight and bias of any layer between a DQ and a Q, and runs it in integers that may saturate. The
other merges two Q/DQ pairs in a row into one with a third grid. A Sum of one operand changes no value, and hides the DQ
from both.
"""

import onnx_ir as ir

from fxquant.deploy.edit import Editor

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The session first removes these, and moves a DQ past those.
_REMOVED = ("Identity", "Dropout")
_PASSING = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", *_REMOVED)


def shield_float_layers(editor: Editor) -> None:
    """Put a Sum before each layer that reads a dequantized tensor, and has a float weight or bias."""
    for node in list(editor.graph):
        if node.op_type in _LAYERS and (x := node.inputs[0]) is not None and _is_dequantized(x):
            operands = node.inputs[1:]
            if any(each is not None and not _is_dequantized(each) for each in operands):
                _shield(editor, node, x)


def shield_second_roundings(editor: Editor) -> None:
    """Put a Sum before each Q that rounds a dequantized tensor to another grid."""
    for node in list(editor.graph):
        if node.op_type == "QuantizeLinear" and (x := node.inputs[0]) is not None:
            first = x.producer()
            while first is not None and first.op_type in _REMOVED and first.inputs[0] is not None:
                first = first.inputs[0].producer()
            if first is not None and first.op_type == "DequantizeLinear" and first.inputs[1] is not node.inputs[1]:
                _shield(editor, node, x)


def _shield(editor: Editor, node: ir.Node, x: ir.Value) -> None:
    copy = editor.add(node, f"{x.name}_in_float", "Sum", x)
    copy.type, copy.shape = x.type, x.shape
    node.replace_input_with(0, copy)


def _is_dequantized(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is None or node.op_type not in _PASSING:
        return node is not None and node.op_type == "DequantizeLinear"
    return _is_dequantized(node.inputs[0])
