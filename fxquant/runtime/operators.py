"""The kind of each ONNX operator, and the questions about a graph that several passes ask.

Passes speak of kinds, so that an operator is listed here and nowhere else.
"""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from fxquant.kinds import Kind

_OPERATORS = {
    Kind.CONV: "Conv",
    Kind.DECONV: "ConvTranspose",
    Kind.LINEAR: "Gemm",
    Kind.MATMUL: "MatMul",
    Kind.ADD: "Add",
    Kind.SUB: "Sub",
    Kind.MUL: "Mul",
    Kind.DIV: "Div",
    Kind.CONCAT: "Concat",
    Kind.RELU: "Relu",
    Kind.RELU6: "Clip",  # With any bounds.
    Kind.ACTIVATION: "LeakyRelu PRelu Sigmoid HardSigmoid HardSwish Swish Tanh Erf Gelu",
    Kind.SOFTMAX: "Softmax",
    Kind.BATCH_NORM: "BatchNormalization",
    Kind.NORM: "LayerNormalization",
    Kind.MAX_POOL: "MaxPool",
    Kind.AVG_POOL: "AveragePool GlobalAveragePool ReduceMean",
    Kind.RESIZE: "Resize",  # In the mode "nearest", its kind is UPSAMPLE.
    Kind.RESHAPE: "Reshape Flatten Transpose Squeeze Unsqueeze DepthToSpace",
    Kind.SELECT: "Slice Split Gather",
    Kind.REPEAT: "Expand Tile",
    Kind.PAD: "Pad",
    Kind.DROPOUT: "Dropout",
    Kind.IDENTITY: "Identity",
    Kind.METADATA: "Shape",
}
_KINDS = {op_type: kind for kind, op_types in _OPERATORS.items() for op_type in op_types.split()}

RESHAPING = frozenset({Kind.RESHAPE, Kind.IDENTITY, Kind.DROPOUT})
"""The result holds each value of the first input exactly once."""
COPYING = RESHAPING | {Kind.SELECT, Kind.REPEAT}
"""Each value of the result is one of the first input's, chosen by its position."""


def kind_of(node: ir.Node | None) -> Kind | None:
    """Return the kind of a standard operator's node, or None if it has none."""
    if node is None or node.domain:
        return None
    is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return Kind.UPSAMPLE if is_nearest else _KINDS.get(node.op_type)


def is_quantize(node: ir.Node | None) -> bool:
    """Return whether a node turns values into codes."""
    return node is not None and node.op_type == "QuantizeLinear"


def is_dequantize(node: ir.Node | None) -> bool:
    """Return whether a node turns codes into values."""
    return node is not None and node.op_type == "DequantizeLinear"


def suppresses_boxes(graph: ir.Graph) -> bool:
    """Return whether a graph holds the operator of non-maximum suppression."""
    return any(node.op_type == "NonMaxSuppression" for node in graph.all_nodes())


def label(node: ir.Node) -> str:
    """Return what a message calls the node."""
    return node.name or node.outputs[0].name or node.op_type


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the node's operator requires."""
    value = node.inputs[index]
    assert value is not None, f"{label(node)} lacks its input {index}."
    return value


def producer(value: ir.Value | None, skipping: Container[Kind | None] = ()) -> ir.Node | None:
    """Return the node that computes ``value``. From a node of a kind in ``skipping``, go on to its first input."""
    node = None if value is None else value.producer()
    return producer(node.inputs[0], skipping) if node is not None and kind_of(node) in skipping else node


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the data of ``value``, and not just its shape."""
    return [node for node in value.consumers() if kind_of(node) is not Kind.METADATA]


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the array of an initializer or a Constant node, or None for any other value."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def weight_array(value: ir.Value | None) -> np.ndarray | None:
    """Return a constant's array, also through the Identity and Transpose nodes that exporters put after a weight."""
    node = producer(value)
    if node is None or node.op_type not in ("Identity", "Transpose"):
        return constant(value)
    array = weight_array(node.inputs[0])
    return array if array is None or node.op_type == "Identity" else array.transpose(node.attributes.get_ints("perm"))


def activations(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs of a graph and the results of its nodes, in order."""
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def may_be_float32(value: ir.Value) -> bool:
    """Return whether a value is float32, or of unknown type."""
    return value.dtype in (None, ir.DataType.FLOAT)
