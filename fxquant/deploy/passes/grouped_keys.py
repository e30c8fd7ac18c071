"""Lets the Attention operator share keys and values among a group of heads, so that no step copies the whole cache.

    Attention(q, repeat(k), repeat(v))  =>  Attention(q, k, v)

Here repeat turns [batch, groups, length, width] into [batch, groups * n, length, width], as Reshape(Expand(Unsqueeze)).
"""

from collections.abc import Iterable

import onnx_ir as ir

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import constant, operand


class GroupedKeysPass(NodePass):
    """No value changes."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "Attention" and not node.domain)

    def rewrite(self, node: ir.Node) -> None:
        if len(node.inputs) > 4 or len(node.outputs) > 1:
            raise Declined("it keeps a cache of its own")
        keys, values = (_before_repeat(operand(node, index)) for index in (1, 2))
        if _sizes(keys)[1] != _sizes(values)[1]:
            raise Declined("its keys and values have different groups")
        node.replace_input_with(1, keys)
        node.replace_input_with(2, values)


def _before_repeat(repeated: ir.Value) -> ir.Value:
    """Return the tensor whose heads are each repeated in a row, or decline."""
    expanded = operand(_made_by(repeated, "Reshape"))
    unsqueeze = _made_by(operand(_made_by(expanded, "Expand")), "Unsqueeze")
    x, axes = operand(unsqueeze), constant(unsqueeze.inputs[1])
    if axes is None or (axes.reshape(-1) % 5).tolist() != [2] or [len(_sizes(x)), len(_sizes(expanded))] != [4, 5]:
        raise Declined("it repeats another axis")
    (batch, groups, *rest), copies = _sizes(x), _sizes(expanded)[2]
    if not (isinstance(groups, int) and isinstance(copies, int)):
        raise Declined("the number of its heads is not known")
    if (_sizes(expanded), _sizes(repeated)) != ([batch, groups, copies, *rest], [batch, groups * copies, *rest]):
        raise Declined("other sizes change too")
    return x


def _made_by(value: ir.Value, op_type: str) -> ir.Node:
    if (node := value.producer()) is None or node.op_type != op_type:
        raise Declined("its keys and values are not repeated")
    return node


def _sizes(value: ir.Value) -> list[int | ir.SymbolicDim]:
    if value.shape is None or value.shape.has_unknown_dim():
        raise Declined("a shape is not known")
    return list(value.shape)
