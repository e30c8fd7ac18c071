"""Keeps ONNX Runtime from fusing a residual sum with the norm after it.

    LayerNormalization(Add(x, y))  =>  LayerNormalization(Sum(x, y))

On a CPU, the runtime's SkipLayerNormalization takes three times as long as the two operators.
"""

from collections.abc import Iterable

import onnx_ir as ir

from fxquant.kinds import Kind
from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import kind_of, operand, producer


class ResidualSumsPass(NodePass):
    """No value changes."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        sources = (producer(node.inputs[0]) for node in graph if kind_of(node) is Kind.NORM)
        return dict.fromkeys(node for node in sources if node is not None and kind_of(node) is Kind.ADD)

    def rewrite(self, node: ir.Node) -> None:
        if any(len(operand(node, index).shape or ()) < 2 for index in (0, 1)):
            raise Declined("it adds a bias")
        node.op_type = "Sum"
