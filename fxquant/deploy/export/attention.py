"""Spells attention that stays in float in the form that the runtime runs fastest."""

import enum
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxquant.nn.attention import AttentionOptions, causal_mask, masked_scores, repeat_heads

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_OPERATOR_OPSET = 23


class Spelling(enum.Enum):
    TORCH = enum.auto()  # As torch's exporter writes it, which wants four axes.
    PRODUCTS = enum.auto()  # Two products and a softmax, as TensorRT fuses them.
    OPERATOR = enum.auto()  # ONNX's Attention.

    @classmethod
    def of(cls, rewrites: Container[str], opset: int | None) -> "Spelling":
        """Return the spelling for a backend's ``rewrites``, and the ``opset`` that the user has asked for, if any."""
        if "attention_operator" in rewrites and (opset or _OPERATOR_OPSET) >= _OPERATOR_OPSET:
            return cls.OPERATOR
        return cls.PRODUCTS if "attention" in rewrites else cls.TORCH


def with_attention(program: ExportedProgram, spelling: Spelling) -> tuple[ExportedProgram, int]:
    """Return the program with its attention ready to export, and the lowest opset that this needs."""
    calls = program.graph.find_nodes(op="call_function", target=_ATTENTION)
    # Torch 2.11 leaves no trace of a ``contiguous`` that had nothing to do, and another spelling has other strides.
    for view in program.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default) if calls else ():
        view.target = torch.ops.aten.reshape.default
    program.graph_module.recompile()
    if calls and spelling is Spelling.PRODUCTS:
        return program.run_decompositions({_ATTENTION: _spelled_out}), 0
    if calls and spelling is Spelling.OPERATOR:
        return program.run_decompositions({_ATTENTION: _as_operator}), _OPERATOR_OPSET
    if all(node.meta["val"].dim() == 4 for node in calls):
        return program, 0
    return program.run_decompositions({_ATTENTION: _attend}), 0


def _as_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return the attention from ONNX's operator, or spelled out where that would have to broadcast or to drop."""
    operands = query, key, value
    is_plain = all(x.dim() == 4 and x.dtype == torch.float32 and isinstance(x.shape[1], int) for x in operands)
    is_plain = is_plain and len({statically_known_true(x.shape[0] == 1) for x in operands}) == 1
    is_plain = is_plain and key.shape[1] == value.shape[1] and not query.shape[1] % key.shape[1]
    scale = AttentionOptions(dropout_p, is_causal, scale).scale_for(query)
    if not is_plain or dropout_p or not isinstance(scale, float) or scale <= 0:
        return _spelled_out(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is not None:
        if attn_mask.is_floating_point():
            # ONNX Runtime takes the lowest float for minus infinity. In torch, a row of nothing else sees all keys.
            attn_mask = attn_mask * (1 - 2.0**-23)
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())].expand(-1, -1, query.shape[2], key.shape[2])
    attributes: dict[str, Any] = {"is_causal": int(is_causal), "scale": scale}
    inputs = [*operands] if attn_mask is None else [*operands, attn_mask]
    shape = *query.shape[:3], value.shape[3]
    return torch.onnx.ops.symbolic(
        "Attention", inputs, attributes, dtype=query.dtype, shape=shape, version=_OPERATOR_OPSET
    )


def _spelled_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return the attention, with nothing between its softmax and its second product."""
    key, value = repeat_heads(query, key, value) if enable_gqa else (key, value)
    # Scaling the queries keeps the product within FP16.
    scores = (query * AttentionOptions(dropout_p, is_causal, scale).scale_for(query)) @ key.transpose(-2, -1)
    visible = causal_mask(0, scores.shape[-2], scores.shape[-1], scores.device) if is_causal else None
    scores, blind = masked_scores(scores, visible, attn_mask)
    weights = scores.softmax(-1)
    y = (F.dropout(weights, dropout_p) if dropout_p else weights) @ value
    return y if blind is None else y.masked_fill(blind, 0)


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
