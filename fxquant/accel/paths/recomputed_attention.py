"""Attention in memory that is linear in the sequence, as in torch's fused float attention.

It takes a few hundred queries at a time, and its backward pass computes their weights again. With p the weights before
rounding and g their gradient, that of the scores is p * (g - sum(g * p)).
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accel import recomputation
from fxquant.accel.compiler import BackwardKernel, Kernel
from fxquant.accel.conditions import autocast_type, is_plain_float, may_skip, only_rounds
from fxquant.accel.fusion import constants, rounding_arguments
from fxquant.accel.recomputation import SavingContext, stand_in
from fxquant.accel.registry import fast_path
from fxquant.accel.steps import grid_of, round_with_autograd
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import gradient_terms, rounded
from fxquant.nn.attention import AttentionOptions, attend, attention_weights, causal_mask
from fxquant.utils.lowering import lowers

QUERIES = 512  # The most that are taken at a time.


@fast_path("recomputed_attention")
def applies(quantizer: FakeQuantize, options: AttentionOptions, query: Tensor, *others: Any) -> bool:
    key, value, mask = others
    if not (may_skip(quantizer) and only_rounds(quantizer) and all(map(is_plain_float, (query, key, value)))):
        return False
    if not (query.dim() > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]):
        return False
    if options.dropout_p and query.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # The generator's state cannot be read then.
    one_type = autocast_type(query) is not None or query.dtype == key.dtype == value.dtype
    return one_type and quantizer.smoothing_scale is None and (mask is None or mask.dim() <= query.dim())


class _State(NamedTuple):
    options: AttentionOptions
    dtype: torch.dtype  # Of the products.
    learned: Tensor | None
    random: Tensor | None  # The state of the generator before dropout drew from it.


@Kernel
def _weights(scores: Tensor, dtype: torch.dtype, factor: Tensor, visible: Any, mask: Any, *grid: Tensor) -> Tensor:
    return rounded(attention_weights(scores * factor, visible, mask), *grid_of(*grid)).to(dtype)


@BackwardKernel
def _gradients(
    scores: Tensor, grad: Tensor, dtype: torch.dtype, factor: Tensor, visible: Any, mask: Any, *grid: Tensor
) -> tuple[Tensor, ...]:
    """Return the rounded weights, and the gradients of the scores before ``factor`` and of the quantizer's scale."""
    weights = attention_weights(scores * factor, visible, mask)
    grad, terms = gradient_terms(weights, *grid_of(*grid), grad)
    of_scores = grad.sub_((grad * weights).sum(-1, keepdim=True)).mul_(weights)
    of_scale = terms.sum(-1).sum() * grid[0].sign() * grid[2][3]
    return rounded(weights, *grid_of(*grid)).to(dtype), of_scores.to(dtype), of_scale


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Return the product in float32, since scores and their gradients overflow FP16."""
    if a.dtype == torch.float32 or a.is_cpu or torch.is_grad_enabled():
        return torch.bmm(a.float(), b.float())
    return torch.bmm(a, b, out_dtype=torch.float32)


def _batched(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format).flatten(0, -3)


def _parts(state: _State, query: Tensor, keys: int, mask: Tensor | None) -> Iterator[tuple[slice, Any]]:
    """Yield each run of queries, with the shape of its scores and the arguments that the kernels take for it."""
    length, device = query.shape[-2], query.device
    factor = constants(device, state.options.scale_for(query))
    for first in range(0, length, QUERIES):
        rows = slice(first, min(first + QUERIES, length))
        shape = *query.shape[:-2], rows.stop - first, keys
        visible = causal_mask(first, shape[-2], keys, device) if state.options.is_causal else None
        own = mask if mask is None or mask.dim() < 2 or mask.shape[-2] == 1 else mask[..., rows, :]
        yield rows, (shape, factor, visible, own)


def _dropout_factors(like: Tensor, state: _State, kept: Tensor | None) -> Tensor:
    """Return what dropout multiplies the weights by. It draws the mask, unless that is given as ``kept``."""
    dropout = state.options.dropout_p
    if kept is None:
        return F.dropout(torch.ones_like(like, dtype=state.dtype), dropout)
    return kept.to(state.dtype).div_(1 - dropout)


def _mask_to_keep(state: _State, query: Tensor, key: Tensor) -> Tensor | None:
    """Draw dropout's mask now if it is to be saved. On a CPU, drawing it twice adds a tenth to BERT's step."""
    length, keys, dropout = query.shape[-2], key.shape[-2], state.options.dropout_p
    if not (query.is_cpu and 0 < dropout < 1 and length <= QUERIES):
        return None
    return query.new_empty(query.shape[:-2].numel(), length, keys, dtype=torch.bool).bernoulli_(1 - dropout)


def _output(
    state: _State, grid: list[Tensor], kept: Any, learned: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any
) -> Tensor:
    """Return the attention's output, by the kernel or, while autograd records, by differentiable operations."""
    queries, keys, values = (_batched(each, state.dtype) for each in (query, key, value))
    parts, dropout = [], state.options.dropout_p
    for rows, (shape, factor, visible, own) in _parts(state, query, key.shape[-2], mask):
        scores = _wide_product(queries[:, rows], keys.mT).view(shape)
        if torch.is_grad_enabled():
            weights = round_with_autograd(attention_weights(scores * factor, visible, own), learned, *grid)
        else:
            weights = _weights(
                scores.detach(), state.dtype, factor, visible, own if own is None else own.detach(), *grid
            )
        weights = weights.to(state.dtype).flatten(0, -3)
        if dropout:
            weights = F.dropout(weights, dropout) if kept is None else weights * _dropout_factors(weights, state, kept)
        parts.append(torch.bmm(weights, values))
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).view(*query.shape[:-1], -1)


def _generator(x: Tensor) -> torch.Generator:
    return torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator


@contextlib.contextmanager
def _replaying(state: _State, x: Tensor) -> Iterator[None]:
    """Run without autocast, and let dropout draw what it drew in the forward pass."""
    with contextlib.ExitStack() as stack:
        if autocast_type(x) is not None:
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
        if state.random is not None:
            stack.callback(_generator(x).set_state, _generator(x).get_state())
            _generator(x).set_state(state.random)
        yield


class _Attention(recomputation.Precomputed):
    @staticmethod
    def backward(ctx: SavingContext[_State], grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, kept, *grid = recomputation.restore(ctx)
        state, needed = ctx.state, ctx.needs_input_grad
        with _replaying(state, query):
            if not torch.is_grad_enabled():
                found = _backward(state, grid, kept, grad, query, key, value, mask, needed[5])
                return None, *[each if wanted else None for each, wanted in zip(found, needed[1:], strict=True)]
            inputs = state.learned, query, key, value, mask  # This pass is itself being differentiated.
            output = functools.partial(_output, state, grid, kept)
            return None, *recomputation.gradients_of(output, inputs, needed[1:], grad)


def _backward(
    state: _State,
    grid: list[Tensor],
    kept: Tensor | None,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    for_mask: bool,
) -> tuple[Tensor | None, ...]:
    queries, keys, values, grads = (_batched(each, state.dtype) for each in (query, key, value, grad))
    scale, dropout = state.options.scale_for(query), state.options.dropout_p
    of_queries, of_masks = [], []
    sums: list[Tensor] = []
    for rows, (shape, factor, visible, own) in _parts(state, query, key.shape[-2], mask):
        scores, of_weights = _wide_product(queries[:, rows], keys.mT), _wide_product(grads[:, rows], values.mT)
        factors = _dropout_factors(scores, state, kept) if dropout else None
        of_weights = of_weights if factors is None else of_weights.mul_(factors)
        arguments = state.dtype, factor, visible, own if own is None else own.detach(), *grid
        weights, of_scores, of_scale = _gradients(
            scores.view(shape).detach(), of_weights.view(shape).detach(), *arguments
        )
        if for_mask:
            of_masks.append(of_scores.sum_to_size(own.shape))
        weights, of_scores = weights.flatten(0, -3), of_scores.flatten(0, -3)
        weights = weights if factors is None else weights.mul_(factors)
        of_queries.append(_scaled_product(of_scores, keys, scale))
        terms = [
            of_scale,
            _scaled_product(of_scores.mT, queries[:, rows], scale),
            torch.bmm(weights.mT, grads[:, rows]),
        ]
        sums = [total.float().add_(term) for total, term in zip(sums, terms, strict=True)] if sums else terms
    of_query, of_mask = of_queries[0] if len(of_queries) == 1 else torch.cat(of_queries, 1), None
    if for_mask:
        of_mask = sum(of_masks[1:], of_masks[0]) if of_masks[0].shape == mask.shape else torch.cat(of_masks, -2)
    return sums[0], of_query.view(query.shape), sums[1].view(key.shape), sums[2].view(value.shape), of_mask


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(len(a), a.shape[1], b.shape[2]).baddbmm_(a, b, beta=0, alpha=scale)


def _to_save(mask: Tensor | None) -> Tensor | None:
    """Return the mask to save. torch saves a converted copy of a boolean one, so its owner may go on writing to it."""
    if mask is None or (mask.is_floating_point() and not mask.is_inference()):
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())].clone()


@lowers(attend, when=applies)
def _attend(quantizer: FakeQuantize, options: AttentionOptions, *inputs: Any) -> Tensor:
    query, key, *_ = inputs
    # The gradient scale depends on the number of all weights.
    learned, grid = rounding_arguments(quantizer, query[..., :1].expand(*query.shape[:-1], key.shape[-2]))
    state = _State(options, autocast_type(query) or query.dtype, learned, None)
    kept = _mask_to_keep(state, query, key)
    random = _generator(query).get_state() if options.dropout_p and kept is None else None
    with torch.no_grad(), _replaying(state, query):
        y = _output(state, grid, kept, learned, *inputs)
    if not torch.is_grad_enabled():
        return y
    saved = [stand_in(each) or each for each in inputs[:3]] + [_to_save(inputs[3]), kept]
    return _Attention.apply((y, state._replace(random=random), *saved, *grid), learned, *inputs)
