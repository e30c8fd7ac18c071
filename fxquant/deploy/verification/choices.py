"""Where a graph chooses among floats, as at a threshold or in top-k, the last bit of one can change the answer.

That excuses a later difference only if a value really is within float error of the threshold or of a rival, and only
in as many places as that choice can reach.
"""

from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.fusion_rules import RECTIFIERS
from fxquant.kinds import ARITHMETIC, Kind
from fxquant.runtime.operators import RESHAPING, kind_of

_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
_RANKING = {"TopK", "ArgMax", "ArgMin"}
_CHOOSING = _COMPARING | _RANKING | {"NonMaxSuppression", "Round", "Floor", "Ceil", "Sign", "Cast"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The share of values that a choice can change is no larger after one of these than before.
_SHARE_KEEPING_KINDS = RESHAPING | ARITHMETIC | RECTIFIERS | {Kind.ACTIVATION, Kind.REPEAT, Kind.CONCAT}
_SHARE_KEEPING = _CHOOSING - _RANKING - {"NonMaxSuppression"} | {
    *("Where", "Neg", "Abs", "Not", "And", "Or", "Xor", "Min", "Max", "Pow", "Exp", "Log", "Sqrt"),
    *("QuantizeLinear", "DequantizeLinear"),
}


class Choices:
    """The choices of a graph. ``operands`` are the tensors that they choose among."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.nodes: set[ir.Node] = set()
        self.followers: set[ir.Value] = set()  # All that depends on a choice or on chance.
        computed: set[ir.Value] = set(graph.inputs)
        for node in graph:
            if any(each in computed for each in node.inputs) and node.op_type != "Shape":
                computed.update(node.outputs)
            on_floats = any(x in computed and x.dtype in (None, ir.DataType.FLOAT) for x in node.inputs if x)
            widens = node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).is_floating_point()
            own_rounding = "_post_act_fake_quantizer" in str(node.name)
            if (node.op_type in _CHOOSING and on_floats and not widens and not own_rounding) or _is_random(node):
                self.nodes.add(node)
            if node in self.nodes or any(each in self.followers for each in node.inputs):
                self.followers.update(node.outputs)
        operands = (x for node in graph if node in self.nodes and not _is_random(node) for x in node.inputs)
        self.operands = list(dict.fromkeys(x for x in operands if x is not None and x.const_value is None))

    def uncertain_shares(self, tensors: Mapping[str, Tensor], error: float) -> dict[ir.Value, float]:
        """Return the share of each tensor's values that an ``error``, relative to the largest, could change."""
        shares: dict[ir.Value, float] = {}
        for node in self.graph:
            share = sum(shares.get(each, 0.0) for each in node.inputs if each is not None)
            keeps = node.op_type in _SHARE_KEEPING or kind_of(node) in _SHARE_KEEPING_KINDS
            share = share if keeps else float(share > 0)
            if node in self.nodes:
                share += _share_near_ties(node, tensors, error)
            if share:
                shares |= dict.fromkeys(node.outputs, share)
        return shares


def _is_random(node: ir.Node) -> bool:
    return node.op_type.startswith(_RANDOM)


def _share_near_ties(node: ir.Node, tensors: Mapping[str, Tensor], error: float) -> float:
    """Return the share of a choice's values that lie within ``error`` of its threshold or of a rival."""
    if _is_random(node) or node.op_type == "NonMaxSuppression":
        return 1.0
    operands = [each for each in node.inputs if each is not None]
    arrays = (tensors[str(x.name)] if x.const_value is None else torch.tensor(x.const_value.numpy()) for x in operands)
    x, *others = (each.double() for each in arrays)
    if not x.numel():
        return 0.0
    floats = [x, *others] if node.op_type in _COMPARING else [x]
    error *= max(each.nan_to_num(0, 0, 0).abs().max().item() for each in floats if each.numel())
    if node.op_type in _RANKING:
        axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
        largest = node.op_type != "ArgMin" and node.attributes.get_int("largest", 1) != 0
        best = x.movedim(axis, -1).sort(descending=bool(largest)).values[..., : int(others[0]) + 1 if others else 2]
        return float((~(best.diff().abs() > error)).any())
    if node.op_type in _COMPARING:
        distance = x - others[0]
    elif node.op_type == "Sign" or node.attributes.get_int("to") == ir.DataType.BOOL:
        distance = x
    else:
        shifted = x + 0.5 * (node.op_type == "Round")
        distance = shifted - shifted.round()
    return (distance.abs() <= error).double().mean().nan_to_num().item()
