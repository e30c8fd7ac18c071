"""Gives attention that stays in float the four axes that torch's ONNX exporter insists on."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import ExportedProgram

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def with_four_axes(program: ExportedProgram) -> ExportedProgram:
    calls = program.graph.find_nodes(op="call_function", target=_ATTENTION)
    if all(node.meta["val"].dim() == 4 for node in calls):
        return program
    return program.run_decompositions({_ATTENTION: _attend})


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Return the attention, with all axes before the heads merged into one."""
    if query.dim() == key.dim() == value.dim() == 4:
        return NotImplemented
    operands = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    batch, rank = torch.broadcast_shapes(*(x.shape[:-3] for x in operands)), max(x.dim() for x in operands)
    padded = (x[(None,) * (max(rank, 4) - x.dim())] for x in operands)
    query, key, value, *mask = (x.expand(*batch or (1,), -1, -1, -1).flatten(0, -4) for x in padded)
    y = F.scaled_dot_product_attention(query, key, value, mask[0] if mask else None, *args, **kwargs)
    return y.reshape(*batch, *y.shape[-min(rank, 3) :])
