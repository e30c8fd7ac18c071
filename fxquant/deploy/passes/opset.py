"""Chooses the opset, and rewrites a graph for one below 18, the lowest that torch exports. TensorRT 8.6 stops at 17.

ReduceMean(x, axes)      =>  ReduceMean<axes>(x)        and so for the other reductions
Split<num_outputs>(x)    =>  Split(x, sizes)
Op<new = its default>    =>  Op
"""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from fxquant.deploy.markers import Marker, Role
from fxquant.errors import ConfigError, ExportError
from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.operators import constant, operand

_LOWEST, _EXPORTED, _BEFORE_ATTENTION, _HIGHEST = 13, 18, 21, 23


def choose_opset(asked: int | None, default: int, markers: Sequence[Marker]) -> int:
    """Return ``asked``, checked, or else the first opset from ``default`` on that has the types of all grids.

    FP4 needs opset 23, for which torch writes an Attention operator that TensorRT builds only for some types and sizes.
    Such a model is traced for opset 21, whose operators mean the same in 23, and the pass that writes FP4 raises it.
    """
    grids = [marker.grid for marker in markers if marker.grid and marker.role is not Role.BIAS]
    lowest = max((grid.format.lowest_opset(grid) for grid in grids), default=_LOWEST)
    reason = " for more than 8 bits, FP8, FP4 or blocks" if lowest > _LOWEST else ""
    if asked is not None and (not isinstance(asked, int) or not lowest <= asked <= _HIGHEST):
        raise ConfigError(f"opset must be from {lowest} to {_HIGHEST}{reason}, not {asked!r}.")
    return _BEFORE_ATTENTION if lowest > _BEFORE_ATTENTION else asked or max(lowest, default)


def lower_opset(model: ir.Model, version: int, required: bool) -> None:
    """Rewrite ``model`` for an earlier opset. If it cannot be and that is not ``required``, it stays as it is."""
    if version >= min(_EXPORTED, model.opset_imports[""]):
        return
    downgrade = LowerOpsetPass(version)
    lowered = downgrade(model.clone()).model
    if not downgrade.declined:
        model.graph = lowered.graph
        model.opset_imports[""] = version
        model.ir_version = 8  # The IR version of opset 17, which old parsers insist on.
    elif required:
        op_types = ", ".join(sorted({node.op_type for node in downgrade.declined}))
        raise ExportError(f"Opset {version} cannot express this model's {op_types}. Use a later opset.")


class LowerOpsetPass(NodePass):
    """Fits each node of opset 18 to its schema in ``version``. If it declines any, the model must be discarded."""

    def __init__(self, version: int) -> None:
        self.version = version

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph.all_nodes() if not node.domain)

    def rewrite(self, node: ir.Node) -> None:
        if not onnx.defs.has(node.op_type, self.version):
            raise Declined("its operator is newer")
        node.version = None
        old, new = (onnx.defs.get_schema(node.op_type, each) for each in (self.version, _EXPORTED))
        if "axes" in old.attributes and "axes" not in new.attributes and len(node.inputs) > 1:
            _axes_to_attribute(node)
        if node.op_type == "Split" and "num_outputs" in node.attributes:
            self._give_sizes(node)
        if node.op_type == "Reshape" and "allowzero" not in old.attributes:
            node.attributes.pop("allowzero", None)  # It matters only for empty tensors.
        for name in [name for name in node.attributes if name not in old.attributes]:
            default, value = new.attributes[name].default_value, node.attributes.pop(name).value
            if not default.type or value != (default.i if default.type == default.INT else default.s.decode()):
                raise Declined(f"its attribute {name!r} is newer")
        if sum(each is not None for each in node.inputs) > old.max_input:
            raise Declined("one of its inputs is newer")
        if node.attributes.get_string("reduction") in ("max", "min"):
            raise Declined("its reduction is newer")

    def _give_sizes(self, split: ir.Node) -> None:
        shape, parts = operand(split).shape, len(split.outputs)
        length = shape[split.attributes.get_int("axis", 0)] if shape else None
        if not isinstance(length, int):
            raise Declined("it splits a dynamic axis")
        size = -(-length // parts)
        sizes = [size] * (parts - 1) + [length - size * (parts - 1)]
        del split.attributes["num_outputs"]
        split.resize_inputs(2)
        split.replace_input_with(1, self.editor.constant(f"{split.name}.sizes", sizes))


def _axes_to_attribute(reduction: ir.Node) -> None:
    if reduction.inputs[1] is not None:
        if (axes := constant(reduction.inputs[1])) is None:
            raise Declined("its axes are computed")
        reduction.attributes["axes"] = ir.AttrInt64s("axes", axes.reshape(-1).tolist())
    reduction.resize_inputs(1)
