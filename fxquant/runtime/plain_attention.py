"""Spells ONNX's Attention operator in products and a softmax, for a runtime that lacks it.

Attention(q, k, v, mask)  =>  softmax(scale * q k^T + mask) v        and zero for a query that sees no key
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import operand

_KNOWN = {"scale", "is_causal", "q_num_heads", "kv_num_heads"}


def with_plain_attention(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model without the operator, in the forms that an export writes. Any other stays."""
    if not any(node.op_type == "Attention" and not node.domain for node in model.graph.node):
        return model
    return ir.to_proto(_PlainAttentionPass()(ir.from_proto(model)).model)


class _PlainAttentionPass(NodePass):
    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "Attention" and not node.domain)

    def rewrite(self, node: ir.Node) -> None:
        def op(op_type: str, *inputs: ir.Value | np.ndarray, **attributes: int | Sequence[int]) -> ir.Value:
            name = f"{node.outputs[0].name}_{op_type}"
            values = (x if isinstance(x, ir.Value) else self.editor.initializer(name, ir.tensor(x)) for x in inputs)
            return self.editor.add(node, name, op_type, *values, **attributes)

        attributes, (q, k, v) = node.attributes, (operand(node, index) for index in range(3))
        is_merged, mask = "q_num_heads" in attributes, (*node.inputs, None)[3]
        heads = [attributes.get_int(f"{x}_num_heads") or (y.shape and y.shape[1]) for x, y in (("q", q), ("kv", k))]
        scale, zero = attributes.get_float("scale"), np.zeros((), np.float32)
        is_known = attributes.keys() <= _KNOWN and len(node.inputs) <= 4 and len(node.outputs) == 1
        if not (is_known and scale and isinstance(heads[0], int) and isinstance(heads[1], int)):
            raise Declined("it has a cache, or lacks its scale or its heads")
        if is_merged:
            apart = (
                op("Reshape", x, np.array([0, 0, n, -1])) for x, n in zip((q, k, v), (*heads, heads[1]), strict=True)
            )
            q, k, v = (op("Transpose", x, perm=(0, 2, 1, 3)) for x in apart)
        if heads[0] != heads[1]:
            k, v = (op("Gather", x, np.arange(heads[0]) // (heads[0] // heads[1]), axis=1) for x in (k, v))
        scores = op("MatMul", op("Mul", q, np.array(scale, np.float32)), op("Transpose", k, perm=(0, 1, 3, 2)))
        hidden = np.array(-np.inf, np.float32)
        if attributes.get_int("is_causal"):
            scores = op("Add", scores, op("Trilu", op("Min", scores, hidden), np.array(1)))
        if mask is not None:
            scores = op("Where", mask, scores, hidden) if mask.dtype == ir.DataType.BOOL else op("Add", scores, mask)
        weights = op("Softmax", scores, axis=-1)
        y = op("MatMul", weights if mask is None else op("Where", op("IsNaN", weights), zero, weights), v)
        if is_merged:
            y = op("Reshape", op("Transpose", y, perm=(0, 2, 1, 3)), np.array([0, 0, -1]))
        self.editor.replace(node, y)
