"""Checks TensorRT's table route against the Q/DQ graph, which has been checked against the simulation."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.passes.table_gaps import APART
from fxquant.deploy.verification.activations import run
from fxquant.deploy.writers.tensorrt import TABLE_NAMES
from fxquant.runtime import create_runner, read_table, replay_table
from fxquant.utils.metrics import OutputErrors

_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Identity", "Cast")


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
        other = explicit.initializers.get(name)
        if other and other.dtype == value.dtype and _bytes(other) != _bytes(value):
            return f"the constant {name!r} of {stripped_path.name} differs from the Q/DQ graph's"
    trained: dict[str, list[float]] = {}
    for node in explicit:
        source, scale = (*node.inputs, None, None)[:2]
        if node.op_type == "QuantizeLinear" and source and source.const_value is None and scale:
            trained.setdefault(str(source.name), []).append(scale.const_value.numpy().item())  # type: ignore[union-attr]
    sources = {str(node.outputs[0].name): str(x.name) for node in apart.values() if (x := node.inputs[0])}
    for path in tables:
        table = read_table(path)
        for name in json.loads(stripped.metadata_props.get(TABLE_NAMES, "[]")):
            if name not in table:
                return f"{path.name} has no range for {name!r}, so the layers at that tensor would run in float"
            scales = trained.get(sources.get(name, name), [])
            scales = scales if name in sources else sorted(scales)[-1:]  # A tensor has one range: the largest.
            if scales and not any(math.isclose(table[name], each, rel_tol=1e-6) for each in scales):
                return f"{path.name} gives {name!r} the scale {table[name]:.8g}, not {max(scales):.8g}"
    return None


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


def _bytes(value: ir.Value) -> bytes | None:
    return None if value.const_value is None else value.const_value.tobytes()


def _summary(node: ir.Node) -> tuple[str, int, list[str]]:
    return node.op_type, len(node.inputs), sorted(node.attributes)


def table_cost(
    exact: Sequence[Tensor], simulated: Sequence[Tensor], inputs: Mapping[str, Tensor], stripped: Path, table: Path
) -> tuple[float, list[str]]:
    """Return the dB that the table route loses on the worst output, and the layers that it leaves in float."""
    replay = replay_table(stripped, table)
    outputs = run(create_runner(replay.model, optimize=False, threads=torch.get_num_threads()), inputs)
    ours, theirs = OutputErrors(), OutputErrors()
    ours.add(list(exact), list(simulated))
    theirs.add(list(exact), list(outputs.values()))
    return 0.0 if ours.snr == theirs.snr else ours.snr - theirs.snr, list(replay.float_layers)
