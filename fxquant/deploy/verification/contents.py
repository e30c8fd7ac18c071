"""Checks what the files hold, without running them.

The scales, zero points and weight codes of the Q/DQ graph must be the simulation's exactly. The float model and the
tables of TensorRT's table route must then agree with that graph.
"""

import json
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.passes.blocks import BLOCK_SCALE
from fxquant.deploy.passes.dynamic import UNROUNDED
from fxquant.deploy.passes.integer_products import ONE
from fxquant.deploy.passes.nbits import IN_FLOAT, IN_INTEGERS, is_nbits, pack
from fxquant.deploy.passes.table_gaps import APART
from fxquant.deploy.verification.simulation import Record
from fxquant.deploy.writers.tensorrt import TABLE_NAMES
from fxquant.formats import BlockScaled
from fxquant.runtime.half import half_scale
from fxquant.runtime.operators import constant, is_dequantize, is_quantize, operand
from fxquant.runtime.tables import read_table
from fxquant.runtime.unsigned_codes import SHIFT

_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Identity", "Cast")
_PACKED_PARTS = ("bytes of codes", "scales", "bytes of zero points")


def constant_fault(graph: ir.Graph, steps: list[Record], smoothing_scales: list[Tensor]) -> str | None:
    """Return the first difference in the constants of ``steps``. The graph may lack those of dead code.

    Any of the ``smoothing_scales`` may have been folded into a weight's scale.
    """
    numbered = defaultdict(list)  # A layer whose calls differ in their input's scale has a numbered bias for each.
    for name in graph.initializers:
        numbered[re.sub(r"(?<=\.weight)_\d+$|(?<=\.bias)_\d+$", "", name)].append(name)
    for step in (each for each in steps if each.grid is not None):
        names = [step.name] if step.round else numbered[step.name]
        if (faults := [_fault(graph, name, step, smoothing_scales) for name in names]) and all(faults):
            return step.describe(faults[0])
    return None


def _fault(graph: ir.Graph, name: str, step: Record, smoothing_scales: list[Tensor]) -> str | None:
    grid, constants = step.grid, graph.initializers
    assert grid is not None
    if grid.format.onnx_type(grid) is None:
        return None if step.round or torch.equal(_tensor(constants[name]), step.value) else "its values differ"
    if isinstance(grid.format, BlockScaled):
        return _block_fault(graph, name, step, grid.format)
    if f"{name}.scale" not in constants:
        return None if step.round else "it is not quantized"
    if not step.round and name in constants and any(map(is_nbits, constants[name].consumers())):
        return _packed_fault(graph, name, step)
    axis = grid.axis if grid.axis is None else grid.axis % step.value.dim()
    nodes = constants[f"{name}.scale"].consumers()
    scale = _tensor(constants[f"{name}.scale"]).reshape(-1)
    folded = [each for each in smoothing_scales if not step.round and len(each) == len(scale)]
    expected = [grid.scale.reshape(-1) * factor for factor in (torch.ones(1), *folded)]
    if constants[f"{name}.scale"].dtype == ir.DataType.FLOAT16:
        expected = [torch.tensor(half_scale(each.numpy())).float() for each in expected]
    if nodes and not any(torch.equal(scale, each) for each in expected):
        return "its scale differs"
    for node in nodes:
        if not (is_quantize(node) or is_dequantize(node)) or node.inputs[0] is constants.get(ONE):
            continue  # It scales an integer product. Running shows its layout.
        if len(node.inputs) < 3 or any(each is None or each.const_value is None for each in node.inputs[1:]):
            return f"{node.name} lacks a constant scale or zero point"
        stored_axis = None if axis is None else node.attributes.get_int("axis", 1)
        layout = stored_axis, node.attributes.get_int("block_size", 0)
        if layout != (axis, grid.block_size):
            return f"its axis and block size are {layout}, not {(axis, grid.block_size)}"
        shift = SHIFT * bool(step.round and grid.quant_min < 0 and operand(node, 2).dtype == ir.DataType.UINT8)
        if not torch.equal(_tensor(node.inputs[2]).float().reshape(-1), grid.zero_point.reshape(-1) + shift):
            return "its zero point differs"
        if operand(node, 1) is not constants[f"{name}.scale"]:
            return "its scale differs"
    if step.round or not nodes:
        return None
    stored = _tensor(constants[name])
    if constants[name].dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        stored = replace(grid, scale=scale.reshape(grid.scale.shape)).codes(stored)
    return _difference(stored, grid.codes(step.value), "codes")


def _packed_fault(graph: ir.Graph, name: str, step: Record) -> str | None:
    """Return the first difference in the constants of a weight that MatMulNBits reads. Running shows their layout."""
    assert step.grid is not None
    packed = pack(step.grid, step.value)
    for node in filter(is_nbits, graph.initializers[name].consumers()):
        for what, expected, value in zip(_PACKED_PARTS, packed, (*node.inputs, None)[1:], strict=False):
            if (stored := constant(value)) is None or expected is None:
                if stored is not expected:
                    return f"its {what} differ"
            elif fault := _difference(torch.tensor(stored), torch.from_numpy(expected), what):
                return fault
        level = IN_INTEGERS if str(operand(node).name).endswith(UNROUNDED) else IN_FLOAT
        if node.attributes.get_int("accuracy_level") != level:
            return f"the accuracy level of {node.name} is not {level}"
    return None


def _block_fault(graph: ir.Graph, name: str, step: Record, number: BlockScaled) -> str | None:
    """Return the first difference in the constants of a format with its own blocks. Running shows their layout."""
    grid, constants = step.grid, graph.initializers
    assert grid is not None
    tensor_scale = grid.scale if grid.tensor_scale is None else grid.tensor_scale
    if f"{name}.scale" in constants and _tensor(constants[f"{name}.scale"]).item() != tensor_scale.item():
        return "its scale differs"
    if step.round:
        return None
    if name + BLOCK_SCALE not in constants:
        return "it is not quantized"
    scales = number.stored_scales(grid.scale, tensor_scale)
    fault = _difference(_tensor(constants[name + BLOCK_SCALE]), scales, "block scales")
    return fault or _difference(_tensor(constants[name]), grid.codes(step.value), "codes")


def _difference(stored: Tensor, expected: Tensor, what: str) -> str | None:
    if stored.shape != expected.shape:
        return f"its shape is {list(stored.shape)}, not {list(expected.shape)}"
    wrong = int((stored != expected).sum())
    return f"{wrong} of its {expected.numel()} {what} differ" if wrong else None


def _tensor(value: ir.Value | None) -> Tensor:
    assert value is not None and value.const_value is not None
    array = value.const_value.numpy()
    return torch.tensor(array if array.dtype == np.int32 else array.astype(np.float32))


def table_fault(explicit: ir.Graph, stripped_path: Path, tables: list[Path]) -> str | None:
    """Return the first difference of the float model and its tables from the Q/DQ graph ``explicit``."""
    stripped = ir.load(stripped_path)
    own, theirs = (
        {node.name: node for node in graph if node.op_type not in _ROUNDING} for graph in (stripped.graph, explicit)
    )
    apart = {name: node for name, node in own.items() if node.op_type == "Max" and APART in str(name)}
    for name in {**theirs, **own}:
        if name not in theirs and (name in apart or _cancels(own[name])):
            continue
        if name not in own or name not in theirs or _summary(own[name]) != _summary(theirs[name]):
            return f"the node {name!r} of {stripped_path.name} is missing or differs from the Q/DQ graph's"
    for name, value in stripped.graph.initializers.items():
        ours, other = value.const_value, explicit.initializers.get(name, value).const_value
        if ours and other and ours is not other and _differ(ours, other):
            return f"the constant {name!r} of {stripped_path.name} differs from the Q/DQ graph's"
    trained: dict[str, list[tuple[float, bool]]] = {}  # Each scale, and whether it is stored in FP16.
    for node in explicit:
        source, scale = (*node.inputs, None, None)[:2]
        if node.op_type == "QuantizeLinear" and source and source.const_value is None and scale:
            source = operand(cast) if (cast := source.producer()) and cast.op_type == "Cast" else source
            for name in {str(source.name), str(operand(node).name)}:
                trained.setdefault(name, []).append((_tensor(scale).item(), scale.dtype == ir.DataType.FLOAT16))
    sources = {str(node.outputs[0].name): str(x.name) for node in apart.values() if (x := node.inputs[0])}
    for path in tables:
        table = read_table(path)
        for name in json.loads(stripped.metadata_props.get(TABLE_NAMES, "[]")):
            if name not in table:
                return f"{path.name} has no range for {name!r}, so the layers at that tensor would run in float"
            scales = trained.get(sources.get(name, name), [])
            scales = scales if name in sources else sorted(scales)[-1:]  # A tensor has one range: the largest.
            if scales and not any(_is_same_scale(table[name], *each) for each in scales):
                return f"{path.name} gives {name!r} the scale {table[name]:.8g}, not {max(scales)[0]:.8g}"
    return None


def _differ(ours: ir.TensorProtocol, other: ir.TensorProtocol) -> bool:
    """Return whether an FP32 constant is not the Q/DQ graph's, which may be rounded to FP16 as its scale is too."""
    if other.dtype == ir.DataType.FLOAT16 and ours.shape == other.shape:
        return not np.allclose(other.numpy().astype(np.float32), ours.numpy(), rtol=2e-3, atol=1e-5)
    return ours.dtype == other.dtype and ours.tobytes() != other.tobytes()


def _is_same_scale(listed: float, trained: float, is_half: bool) -> bool:
    return math.isclose(listed, trained, rel_tol=1e-6) or (is_half and half_scale(listed).item() == trained)


def _cancels(node: ir.Node) -> bool:
    """Return whether a node is one of the two products that smooth and restore a tensor which only the table rounds."""
    source, readers = node.inputs[0] if node.inputs else None, node.outputs[0].consumers()
    pairs = [(source.producer() if source else None, node), *((node, each) for each in readers)]
    for first, second in pairs:
        if first and first.op_type == second.op_type == "Mul" and len(first.outputs[0].consumers()) == 1:
            scale, inverse = (each.inputs[1] and each.inputs[1].const_value for each in (first, second))
            if scale and inverse and scale.shape == inverse.shape and np.allclose(scale.numpy() * inverse.numpy(), 1):
                return True
    return False


def _summary(node: ir.Node) -> tuple[str, int, list[str]]:
    return node.op_type, len(node.inputs), sorted(node.attributes)
