"""Keeps the optimizer of a plain ONNX Runtime session from changing what a file computes.

    DQ -> layer with a float weight or bias  =>  DQ -> Sum -> layer
    DQ -> Q of another grid                  =>  DQ -> Sum -> Q

The optimizer would round that layer's parameters, and run it in integers that may saturate. It would merge the two Q/DQ
pairs into one with a third grid. A Sum of one operand changes no value, and hides the DQ from it.
"""

from collections.abc import Iterable

import onnx_ir as ir

from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import RESHAPING, kind_of, operand, producer

_REMOVED = (Kind.IDENTITY, Kind.DROPOUT)  # The optimizer removes these first.


class OptimizerBarrierPass(NodePass):
    """Requires a Q/DQ graph. No value changes."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        yield from (node for node in graph if kind_of(node) in PRODUCTS)
        yield from (node for node in graph if node.op_type == "QuantizeLinear")

    def rewrite(self, node: ir.Node) -> None:
        x = operand(node)
        if node.op_type == "QuantizeLinear":
            first = producer(x, _REMOVED)
            if first is None or first.op_type != "DequantizeLinear" or first.inputs[1] is node.inputs[1]:
                raise Declined("its input is not on another grid")
        elif not _is_dequantized(x):
            raise Declined("its input is float")
        elif all(each is None or _is_dequantized(each) for each in node.inputs[1:]):
            raise Declined("all its operands are quantized")
        node.replace_input_with(0, self.editor.add_elementwise(node, f"{x.name}_in_float", "Sum", x))


def _is_dequantized(value: ir.Value | None) -> bool:
    """Return whether a value comes from a DQ, through operators that the optimizer moves a DQ past."""
    node = producer(value, RESHAPING | {Kind.MAX_POOL})
    if node is not None and node.op_type == "Slice":  # The other operators that select values stop it.
        return _is_dequantized(node.inputs[0])
    return node is not None and node.op_type == "DequantizeLinear"
