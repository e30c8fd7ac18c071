"""Keeps ONNX Runtime from quantizing the layers that the plan leaves in float.

A plain session rounds the float weight and bias of any layer between a DQ and a Q, and runs it in integers that may
saturate. A Sum of one operand in front of the layer changes no value, and hides the DQ from that pass.
"""

import onnx_ir as ir

from fxquant.deploy.edit import Editor

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The session first moves a DQ past these, or removes them.
_PASSING = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity", "Dropout")


def shield_float_layers(editor: Editor) -> None:
    """Put a Sum before each layer that reads a dequantized tensor, and has a float weight or bias."""
    for node in list(editor.graph):
        if node.op_type in _LAYERS and (x := node.inputs[0]) is not None and _is_dequantized(x):
            operands = node.inputs[1:]
            if any(each is not None and not _is_dequantized(each) for each in operands):
                copy = editor.add(node, f"{x.name}_in_float", "Sum", x)
                copy.type, copy.shape = x.type, x.shape
                node.replace_input_with(0, copy)


def _is_dequantized(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is None or node.op_type not in _PASSING:
        return node is not None and node.op_type == "DequantizeLinear"
    return _is_dequantized(node.inputs[0])
