"""Scaled dot-product attention, opened up so that its second product has quantized operands too."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel.recipes import is_worth_remaking
from fxquant.accel.saving import recomputed
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.kernels import fake_quantize
from fxquant.utils.modules import has_hooks


class QuantizedAttention(nn.Module):
    """softmax(Q K^T * scale + mask) V, with the softmax's result quantized. The caller quantizes Q, K and V."""

    def __init__(self, quantizer: FakeQuantize) -> None:
        super().__init__()
        self.softmax_post_act_fake_quantizer = quantizer

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        quantizer = self.softmax_post_act_fake_quantizer
        if not (quantizer.quantizing or quantizer.observing):
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if enable_gqa:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        attend = functools.partial(_attend, dropout_p, is_causal, scale)
        if dropout_p or not is_worth_remaking(query) or has_hooks(quantizer) or not quantizer.is_settled:
            return attend(quantizer, query, key, value, attn_mask)
        grid = quantizer.grid()

        def again(learned: Tensor | None, *operands: Any) -> Tensor:
            return attend(lambda x: fake_quantize(x, grid, learned, quantizer.learning(x)[1]), *operands)

        # The weights are by far the largest tensors here, and a fused float kernel does not keep them either.
        return recomputed(again, quantizer.learning(query)[0], query, key, value, attn_mask)


def _attend(
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    quantizer: Callable[[Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
) -> Tensor:
    device = query.device.type
    autocasts = not query.is_meta and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else query.dtype
    # Scores overflow FP16, so torch's own attention keeps them in float32 too.
    with torch.autocast(device, enabled=False) if autocasts and dtype == torch.float16 else contextlib.nullcontext():
        query, key = (query.float(), key.float()) if dtype == torch.float16 else (query, key)
        scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~visible, -torch.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=scores.dtype).masked_fill(~attn_mask, -torch.inf)
        # Like torch, give zeros and not NaN for a query that may see no key.
        blind = attn_mask.amax(-1, keepdim=True) == -torch.inf
        weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0).to(scores.dtype)
    weights = quantizer(weights.to(dtype) if dtype == torch.float16 else weights)
    return (F.dropout(weights, dropout_p) if dropout_p else weights) @ value
