"""Lets the Attention operator split and merge the heads itself, which saves four copies.

    Attention(split(q), split(k), split(v))  =>  split(Attention(q, k, v))         merge(split(y)) => y

Here split turns [batch, length, heads * width] into [batch, heads, length, width], and merge turns it back.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import operand, producer

_HEADS_FIRST = (0, 2, 1, 3)


class MergedHeadsPass(NodePass):
    """No value changes."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = super().call(model)
        return RemoveUnusedNodesPass()(model) if result.modified else result

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "Attention" and not node.domain)

    def rewrite(self, node: ir.Node) -> None:
        sources, result = [producer(each) for each in node.inputs[:3]], node.outputs[0]
        split = [operand(each) for each in sources if each is not None and _swaps_heads(each)]
        sizes = [_heads_and_width(each) for each in split]
        if len(sizes) < 3 or len(node.inputs) > 4 or len(node.outputs) > 1:
            raise Declined("its heads come from a cache or a computation")
        merged = [self._merged(node, x, heads * width) for x, (heads, width) in zip(split, sizes, strict=True)]
        attributes: dict[str, Any] = {**node.attributes, "q_num_heads": sizes[0][0], "kv_num_heads": sizes[1][0]}
        width = sizes[2][1]
        shape = ir.Shape([*(split[0].shape or ())[:2], sizes[0][0] * width])
        y = ir.val(self.editor.fresh(f"{result.name}_merged"), result.dtype, shape)
        node.prepend(ir.node("Attention", [*merged, *node.inputs[3:]], attributes, outputs=[y], name=node.name))
        self._bypass_reshapes(result, result)
        for swap in filter(_swaps_heads, result.consumers()):
            self._bypass_reshapes(swap.outputs[0], y)
        apart = self._reshaped(node, y, [0, 0, sizes[0][0], width])
        self.editor.replace(node, self.editor.add(node, f"{y.name}_apart", "Transpose", apart, perm=_HEADS_FIRST))

    def _bypass_reshapes(self, x: ir.Value, same: ir.Value) -> None:
        """Put ``same``, which has the values of ``x`` in order, in place of each Reshape of ``x`` to its shape."""
        for node in x.consumers():
            if node.op_type == "Reshape" and _same_sizes(node.outputs[0].shape, same.shape):
                self.editor.replace(node, same)

    def _merged(self, before: ir.Node, x: ir.Value, channels: int) -> ir.Value:
        """Return a tensor of [batch, length, heads, width] with its last two axes as one."""
        source, shape = x.producer(), ir.Shape([*(x.shape or ())[:2], channels])
        if source is not None and source.op_type == "Reshape" and _same_sizes(operand(source).shape, shape):
            return operand(source)
        return self._reshaped(before, x, [0, 0, channels])

    def _reshaped(self, before: ir.Node, x: ir.Value, sizes: list[int]) -> ir.Value:
        shape = self.editor.constant(f"shape_{'_'.join(map(str, sizes))}", np.array(sizes, np.int64))
        return self.editor.add(before, f"{x.name}_reshaped", "Reshape", x, shape)


def keeps_value_channels(node: ir.Node) -> bool:
    """Return whether a node is an attention in which each channel of the result mixes that one of the values."""
    heads = [node.attributes.get_int(name) for name in ("q_num_heads", "kv_num_heads")]
    return node.op_type == "Attention" and heads[0] is not None and heads[0] == heads[1]


def _swaps_heads(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == _HEADS_FIRST


def _heads_and_width(x: ir.Value) -> tuple[int, int]:
    if x.shape is None or not isinstance(heads := x.shape[2], int) or not isinstance(width := x.shape[3], int):
        raise Declined("the sizes of its heads are not known")
    return heads, width


def _same_sizes(first: ir.Shape | None, second: ir.Shape | None) -> bool:
    return first is not None and second is not None and not first.has_unknown_dim() and first == second
