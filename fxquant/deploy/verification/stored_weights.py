"""Checks the weights of embeddings and recurrent layers whole. A run looks up only the rows that its example has."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from fxquant.deploy.passes.lookups import GIVES_ROWS, TAKES_IDS
from fxquant.deploy.passes.recurrent import CODES, INTEGER_LSTM, SCALE, ZERO_POINT
from fxquant.deploy.verification.activations import open_probe
from fxquant.nn.embedding import QuantizedEmbedding
from fxquant.nn.stored import StoredMatrix
from fxquant.runtime.half import WidenPass, holds_half
from fxquant.runtime.operators import constant, operand

_WEIGHTS_AT_ONCE = 1 << 22


def table_names(graph: ir.Graph) -> set[str]:
    """Return the names of the tables that a graph looks up."""
    return {node.metadata_props[GIVES_ROWS] for node in graph if GIVES_ROWS in node.metadata_props}


def lookup_fault(model: ir.Model, simulated: nn.Module) -> str | None:
    """Return the first difference between the rows that the file's own nodes give, and the simulation's."""
    tables, tolerance = dict(simulated.named_modules()), 4e-3 if holds_half(model) else 1e-6
    for name in sorted(table_names(model.graph)):
        if not isinstance(table := tables.get(name), QuantizedEmbedding) or not table.rounds():
            return f"it quantizes the table {name!r}, and the model does not"
        lookup, rank = _lookup_alone(model, name)
        run, weight = open_probe(lookup), table.weight
        for ids in torch.arange(len(weight)).split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
            for part in [ids.reshape(-1, *[1] * (rank - 1))] if rank else ids:
                expected = table.look_up(part, partial(weight.__getitem__, part))
                (found,) = run({"ids": part}).values()
                if found.shape != expected.shape:
                    return f"the rows of the table {name!r} have another length"
                limit = tolerance * expected.abs().amax(-1, keepdim=True)
                if (wrong := ~((found - expected).abs() <= limit).all(-1)).any():
                    return f"row {part[wrong][0].item()} of the table {name!r} differs"
    return None


def matrix_fault(graph: ir.Graph, matrices: Mapping[str, tuple[StoredMatrix, ...]]) -> str | None:
    """Return the first difference in the weights of recurrent layers. The graph may lack those of dead code."""
    for name, directions in matrices.items():
        if (stored := graph.initializers.get(name + CODES)) is None:
            continue
        is_transposed = any(node.op_type == INTEGER_LSTM for node in stored.consumers())
        for ending, part in ((CODES, "codes"), (SCALE, "scale"), (ZERO_POINT, "zero_point")):
            expected = np.stack([getattr(each, part).numpy() for each in directions])
            expected = expected.transpose(0, 2, 1) if is_transposed else expected
            found = constant(graph.initializers.get(name + ending))
            found = np.zeros_like(expected) if found is None else found
            if not np.array_equal(found.ravel(), expected.astype(found.dtype).ravel()):
                return f"{name + ending!r} differs"
    return None


def _lookup_alone(model: ir.Model, name: str) -> tuple[ir.Model, int]:
    """Return the first lookup of a table as a model with the input "ids", and the rank of that."""
    model = WidenPass()(model.clone()).model
    graph = model.graph
    last = next(node for node in graph if node.metadata_props.get(GIVES_ROWS) == name)
    takers = [node for node in graph if node.metadata_props.get(TAKES_IDS) == name]
    rank, ids = len(operand(takers[0], 1).shape or ()), ir.val("ids", ir.DataType.INT64, None)
    for node in takers:
        node.replace_input_with(1, ids)
    graph.outputs[:] = [rows := last.outputs[0]]
    rows.name, rows.type = "rows", ir.TensorType(ir.DataType.FLOAT)
    RemoveUnusedNodesPass()(model)
    graph.inputs[:] = [ids]
    return model, rank
