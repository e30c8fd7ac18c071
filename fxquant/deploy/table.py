"""A grid for each tensor of the float model, for the runtimes that read one from a table."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fxquant.deploy.markers import Role
from fxquant.deploy.strip import Stripped
from fxquant.scheme import Grid

_REARRANGING = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "MaxPool", "DepthToSpace"}
# Rounding before one of these gives the same as rounding after it.
_COMMUTING = _REARRANGING | {"Relu", "Clip", "Concat"}
# The result of one of these is no larger than its input.
SHRINKING = _REARRANGING | {"Relu", "Clip", "Slice", "Split", "Gather", "Resize"}
_AVERAGING = {"GlobalAveragePool", "AveragePool", "ReduceMean"}


def tensor_grids(stripped: Stripped) -> dict[str, Grid]:
    """Trained grids come first, and reach as far as they are exact. Observed ranges fill the gaps."""
    graph = stripped.editor.graph
    grids: dict[ir.Value, Grid] = {}
    for role in (Role.ACTIVATION, Role.RANGE):
        own: dict[ir.Value, Grid] = {}
        before_gains: dict[ir.Value, Grid] = {}
        for value, marker in stripped.having(role):
            if value.const_value is None and value not in grids and marker.grid is not None:
                grid = own[value] = max(own.get(value, marker.grid), marker.grid, key=lambda each: each.scale.item())
                # A range before a gain would invite rounding there, so only other readers get that tensor one.
                if marker.smoothing_scale is not None and (mul := value.producer()) and mul.op_type == "Mul":
                    source: Any = mul.inputs[0]
                    if len(source.consumers()) > 1:
                        before_gains.setdefault(source, replace(grid, scale=grid.scale / marker.smoothing_scale.min()))
        grids |= before_gains | own
        for node in reversed(graph):
            if node.outputs[0] in grids:
                for source in _same_scale_inputs(node):
                    if all(user is node or user.op_type == "Shape" for user in source.consumers()):
                        grids.setdefault(source, grids[node.outputs[0]])
        for node in graph if role is Role.RANGE else ():
            if node.op_type in SHRINKING and node.inputs[0] in grids:
                for output in node.outputs:
                    grids.setdefault(output, grids[node.inputs[0]])
    trained = dict(stripped.having(Role.ACTIVATION))
    unrounded = {
        each for value, marker in trained.items() if marker.smoothing_scale is not None for each in _pooled(value)
    }
    kept = grids.keys() - (unrounded - trained.keys())
    return {str(value.name): grids[value] for value in float_tensors(graph) if value in kept}


def _pooled(value: Any) -> list[ir.Value]:
    """The tensors between an average pool and its gain, ``value``. Without ranges they stay float, as in Q/DQ."""
    chain = []
    while (node := value.producer()) is not None and node.op_type not in _AVERAGING:
        constant = node.op_type in ("Mul", "Add") and node.inputs[1].const_value is not None
        if not (constant or node.op_type in _REARRANGING):
            return []
        chain.append(value := node.inputs[0])
        if sum(reader.op_type != "Shape" for reader in value.consumers()) > 1:
            return []
    return chain if node else []


def float_tensors(graph: ir.Graph) -> list[ir.Value]:
    values = (*graph.inputs, *(output for node in graph for output in node.outputs))
    return [value for value in values if value.dtype in (None, ir.DataType.FLOAT)]


def constant_grids(stripped: Stripped, *roles: Role) -> dict[str, Grid]:
    return {str(value.name): marker.grid for value, marker in stripped.tensors if marker.role in roles and marker.grid}


def _same_scale_inputs(node: ir.Node) -> list[ir.Value]:
    sources = [each for each in node.inputs if each is not None and each.const_value is None]
    producer = sources[0].producer() if sources else None
    is_bias = node.op_type == "Add" and len(sources) == 1 and producer is not None and producer.op_type == "MatMul"
    if node.op_type == "Concat" or is_bias:
        return sources
    repeats = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return sources[:1] if (repeats or node.op_type in _COMMUTING) and sources[:1] == [node.inputs[0]] else []
