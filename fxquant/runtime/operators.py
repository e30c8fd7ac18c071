"""The kind of each ONNX operator. Passes speak of kinds, so that an operator is listed here and nowhere else."""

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
