"""Writes FP16 into the graph, for builds that take every type from it.

    DQ -> Conv -> Relu -> Q   =>   DQ -> Cast -> Conv -> Relu -> Cast -> Q

Q and DQ stay in FP32, so that the scales are the trained ones. So does an operator that is not known to be safe, and
one whose constants FP16 cannot hold, such as an attention mask. So do attention's scores until they have been scaled
down, if the grids of their operands let them overflow.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.editor import Editor
from fxquant.runtime.operators import COPYING, kind_of, producer

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max)
# Every other kind of operator computes in FP16. A BN's variances may be too small for it, and the rest do no work.
_LEFT_IN_FLOAT = (None, Kind.BATCH_NORM, Kind.IDENTITY, Kind.DROPOUT, Kind.METADATA)
_BEFORE_SOFTMAX = ("MatMul", "Mul", "Div", "Add", "Where", "Reshape")


class HalfPrecisionPass(ir.passes.InPlacePass):
    """Requires a Q/DQ graph in FP32. Ensures that its inputs and outputs stay FP32."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        ShapeInferencePass(strict_mode=False)(model)
        self.editor, graph = Editor(model), model.graph
        self._halves: set[ir.Value] = set()
        self._casts: dict[ir.Value, ir.Value] = {}
        candidates = _candidates(graph)
        floats = {value for node in graph for value in (*node.inputs, *node.outputs) if value and value.dtype == _FLOAT}
        floats |= {node.outputs[0] for node in graph if node.op_type == "DequantizeLinear"}
        for node in list(graph):
            data = {index: value for index, value in enumerate(node.inputs) if value is not None and value in floats}
            in_half = node in candidates and node.outputs[0] in floats and all(map(_fits, data.values()))
            for index, value in data.items():
                wants_half = in_half and not (node.op_type == "Resize" and index)  # Its scales must be FP32.
                if (value in self._halves) != wants_half:
                    node.replace_input_with(index, self._cast(value, node))
            for value in floats.intersection(node.outputs) if in_half else ():
                self._halves.add(value)
                value.type = ir.TensorType(_HALF)
        for index, value in enumerate(graph.outputs):
            if value in self._halves:
                name, value.name = value.name, self.editor.fresh(f"{value.name}_f16")
                graph.outputs[index] = result = ir.val(name, _FLOAT, value.shape)
                graph.append(ir.node("Cast", [value], {"to": _FLOAT}, outputs=[result], name=f"Cast_{name}"))
        return ir.passes.PassResult(model, bool(self._halves))

    def _cast(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return an FP32 value in FP16, or an FP16 value in FP32."""
        if value not in self._casts:
            dtype = _FLOAT if value in self._halves else _HALF
            name = f"{value.name}_{dtype.short_name()}"
            if value.const_value is not None:
                self._casts[value] = self.editor.constant(name, value.const_value.numpy().astype(dtype.numpy()))
            else:
                self._casts[value] = self.editor.add(reader, name, "Cast", value, to=dtype)
        return self._casts[value]


def _candidates(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that may compute in FP16. What no layer follows, such as box decoding, needs more bits."""
    inner: set[ir.Node] = set()
    for node in reversed(graph):
        if kind_of(node) in PRODUCTS or not inner.isdisjoint(node.successors()):
            inner.add(node)
    scores = {each for node in graph if kind_of(node) is Kind.SOFTMAX for each in _unscaled_scores(node)}
    return {node for node in inner - scores if kind_of(node) not in _LEFT_IN_FLOAT}


def _unscaled_scores(softmax: ir.Node) -> list[ir.Node]:
    """Return the nodes from a product up to its softmax, if the product may overflow until it is scaled."""
    path = [softmax]
    while path[-1].op_type != "MatMul":
        steps = [each for each in map(producer, path[-1].inputs) if each and each.op_type in _BEFORE_SOFTMAX]
        if not steps:
            return []
        path.append(steps[-1] if path[-1].op_type == "Where" else steps[0])
    query, key = path[-1].inputs
    width = query.shape[-1] if query is not None and query.shape else None
    overflows = isinstance(width, int) and width * _largest_magnitude(query) * _largest_magnitude(key) > _LARGEST
    return path if overflows and any(kind_of(each) in (Kind.MUL, Kind.DIV) for each in path) else []


def _largest_magnitude(value: ir.Value | None) -> float:
    """Return the largest magnitude on the grid that a value comes from, or 0 if it is not quantized."""
    node = producer(value, COPYING)
    if node is None or node.op_type != "DequantizeLinear":
        return 0.0
    scale, zero = (each.const_value for each in node.inputs[1:] if each is not None)
    assert scale is not None and zero is not None
    offset = zero.numpy().astype(np.float32)
    return float((scale.numpy() * np.maximum(float(zero.dtype.max) - offset, offset - float(zero.dtype.min))).max())


def _fits(value: ir.Value) -> bool:
    """Return whether FP16 holds all constants that a value is copied or selected from, or is a multiple of."""
    node = value.producer()
    if node is not None and (kind_of(node) in COPYING or node.op_type in ("Where", "Mul", "Cast")):
        return all(_fits(each) for each in node.inputs if each is not None and each.dtype == _FLOAT)
    return value.const_value is None or bool(np.abs(value.const_value.numpy()).max(initial=0) <= _LARGEST)
