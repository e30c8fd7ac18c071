"""Writes FP16 into the graph, for builds that take every type from it.

Q and DQ stay in FP32 between casts, so that the scales are the trained ones. So does any operator that is not known
to be safe, and any whose constants FP16 cannot hold, such as an attention mask. So do attention's scores until
they have been scaled down, if the grids of their operands let them overflow. Inputs and outputs stay FP32.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from fxquant.deploy.edit import Editor

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max)
_SAFE = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Softmax", "LayerNormalization"),
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Concat", "Split", "Slice", "Gather", "Pad"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand", "DepthToSpace", "Resize"),
}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVING = ("Reshape", "Transpose", "Unsqueeze", "Expand", "Gather")
_BEFORE_SOFTMAX = ("MatMul", "Mul", "Div", "Add", "Where", "Reshape")


def to_half(editor: Editor) -> None:
    graph = editor.graph
    ShapeInferencePass(strict_mode=False)(editor.model)
    # What no layer follows, such as box decoding, needs more than 11 bits.
    inner: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in _LAYERS or any(user in inner for each in node.outputs for user in each.consumers()):
            inner.add(node)
    inner -= {each for node in graph if node.op_type == "Softmax" for each in _unscaled_scores(node)}
    floats = {value for node in graph for value in (*node.inputs, *node.outputs) if value and value.dtype == _FLOAT}
    floats |= {node.outputs[0] for node in graph if node.op_type == "DequantizeLinear"}
    halves: set[ir.Value] = set()
    cast: dict[ir.Value, ir.Value] = {}

    def in_other_type(value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in cast:
            dtype = _FLOAT if value in halves else _HALF
            name = f"{value.name}_{dtype.short_name()}"
            if value.const_value is not None:
                cast[value] = editor.constant(name, value.const_value.numpy(), dtype)
            else:
                cast[value] = editor.add(reader, name, "Cast", value, to=dtype)
        return cast[value]

    for node in list(graph):
        data = [(index, value) for index, value in enumerate(node.inputs) if value in floats and value is not None]
        half = node in inner and node.op_type in _SAFE and node.outputs[0] in floats and all(_fits(v) for _, v in data)
        for index, value in data:
            if (value in halves) != (half and not (node.op_type == "Resize" and index)):
                node.replace_input_with(index, in_other_type(value, node))
        for value in floats.intersection(node.outputs) if half else ():
            halves.add(value)
            value.type = ir.TensorType(_HALF)
    for index, value in enumerate(graph.outputs):
        if value in halves:
            name, value.name = value.name, editor.fresh(f"{value.name}_f16")
            graph.append(node := ir.node("Cast", [value], {"to": _FLOAT}, name=f"Cast_{name}"))
            node.outputs[0].name, node.outputs[0].type, node.outputs[0].shape = name, ir.TensorType(_FLOAT), value.shape
            graph.outputs[index] = node.outputs[0]


def _unscaled_scores(softmax: ir.Node) -> list[ir.Node]:
    """Return the nodes from a product up to its softmax, if the product may overflow until it is scaled."""
    path = [softmax]
    while path[-1].op_type != "MatMul":
        sources = [each.producer() for each in path[-1].inputs if each is not None]
        steps = [each for each in sources if each is not None and each.op_type in _BEFORE_SOFTMAX]
        if not steps:
            return []
        path.append(steps[-1] if path[-1].op_type == "Where" else steps[0])
    query, key = path[-1].inputs
    width = query.shape[-1] if query is not None and query.shape else None
    overflows = isinstance(width, int) and width * _reach(query) * _reach(key) > _LARGEST
    return path if overflows and any(each.op_type in ("Mul", "Div") for each in path) else []


def _reach(value: ir.Value | None) -> float:
    """Return the largest magnitude on the grid that a value comes from, or 0 if it is not quantized."""
    node = None if value is None else value.producer()
    if node is None or node.op_type != "DequantizeLinear":
        return _reach(node.inputs[0]) if node is not None and node.op_type in _MOVING else 0.0
    scale, zero = (each.const_value for each in node.inputs[1:] if each is not None)
    assert scale is not None and zero is not None
    offset = zero.numpy().astype(np.float32)
    return float((scale.numpy() * np.maximum(float(zero.dtype.max) - offset, offset - float(zero.dtype.min))).max())


def _fits(value: ir.Value) -> bool:
    """Whether a value is known to stay within FP16's range. A mask that is computed comes out of a Where."""
    producer = value.producer()
    if producer is not None and producer.op_type in ("Where", "Mul", "Expand", "Unsqueeze", "Reshape", "Slice", "Cast"):
        return all(_fits(each) for each in producer.inputs if each is not None and each.dtype == _FLOAT)
    return value.const_value is None or bool(np.abs(value.const_value.numpy()).max(initial=0) <= _LARGEST)
