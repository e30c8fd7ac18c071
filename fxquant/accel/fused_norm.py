"""Training BN and what follows it, in one pass over a channels-last tensor.

    y = fake_quantize(activation(x * a + b + other)),   a = gamma / batch_std,   b = beta - batch_mean * a

Each of the three later steps may be absent. Only x and ``other`` are kept for the backward pass, which computes
the tensors in between again.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accel.activations import BOUNDS
from fxquant.accel.codes import decode, encode, has_codes
from fxquant.accel.compiler import LONG_SUM, BackwardKernel, Kernel
from fxquant.accel.recipes import is_worth_remaking, with_recipe
from fxquant.accel.saving import gradients_of, keep, kept, stand_in
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.kernels import dense_view, fake_quantize, gradients, rounded, scale_gradient
from fxquant.observer import RangeObserver
from fxquant.scheme import Grid

# To a kernel, an activation is a pair of bounds, so that those share one compilation, or the name of a smooth one.
_BOUNDS = {name: torch.tensor(ends, dtype=torch.float32, device="cpu") for name, ends in BOUNDS.items()}
_LARGE = 1 << 19  # Running the kernel again for a smaller result costs more time than the memory is worth.


class Tail(NamedTuple):
    """The steps after a layer's BN that one kernel does, in their order."""

    observer: RangeObserver | None
    other: Tensor | None
    activation: str | None
    quantizer: FakeQuantize | None


def _activated(z: Tensor, activation: Any) -> Tensor:
    return getattr(F, activation)(z) if isinstance(activation, str) else z.clamp(activation[0], activation[1])


def _summed(x: Tensor, a: Tensor, b: Tensor, other: Tensor | None) -> Tensor:
    z = (x * a).add_(b)
    return z if other is None else z.add_(other)


@Kernel
def _forward(x: Tensor, a: Tensor, b: Tensor, other: Tensor | None, activation: Any, *grid: Any) -> Tensor:
    y = _activated(_summed(x, a, b, other), activation)
    return rounded(y, *grid)[0] if grid else y


@BackwardKernel
def _backward(
    x: Tensor, a: Tensor, b: Tensor, other: Tensor | None, activation: Any, grad: Tensor, *grid: Any
) -> tuple[Tensor, ...]:
    z = _summed(x, a, b, other)
    raw: list[Tensor] = []
    if grid:  # Summing by rows lets the compiler put the sum into the same loop.
        grad, *raw = gradients(_activated(z, activation), grid[0].expand(len(x), 1), *grid[1:], grad)  # type: ignore[call-arg]
    if isinstance(activation, str):
        return getattr(torch.ops.aten, f"{activation}_backward")(grad, z), *raw
    return grad.masked_fill((z <= activation[0]) | (z >= activation[1]), 0), *raw


@Kernel
def _through_norm(grad: Tensor, x: Tensor, a: Tensor, mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites ``grad`` with the gradient of ``x``, and gives those of gamma and beta.

    dx = a * (grad - mean(grad) - normalized * mean(grad * normalized))

    Both are [blocks, rows, channels]. Summing a block at a time keeps the compiled loop within the cache.
    """
    of_gamma, of_beta = (x - mean).mul_(grad).sum(1).sum(0) * inverse_std, grad.sum(1).sum(0)
    share = a * (-1 / (x.shape[0] * x.shape[1]))
    slope = share * of_gamma * inverse_std
    grad.mul_(a).addcmul_(x, slope).add_(share * of_beta - slope * mean)
    return of_gamma, of_beta


@functools.lru_cache(1024)
def _block_size(rows: int) -> int:
    """The divisor that is nearest to 64, with no long sum if that can be. 1 if there is none."""
    sizes = [size for size in range(2, min(rows // 2, LONG_SUM) + 1) if rows % size == 0]
    return min(sizes, key=lambda size: (rows > size * LONG_SUM, max(size / 64, 64 / size)), default=1)


@Kernel
def _in_place(x: Tensor, other: Tensor | None, activation: Any, *grid: Any) -> None:
    x.copy_(rounded(_activated(x if other is None else x + other, activation), *grid)[0])


def _view(other: Tensor | None, x: Tensor, columns: int) -> Tensor | None:
    return None if other is None else dense_view(other, x, columns)


def _result(activation: Any, codes: Any, x: Tensor, other: Tensor | None, a: Tensor, b: Tensor, *grid: Any) -> Tensor:
    y = _forward(dense_view(x, x, x.shape[1]), a, b, _view(other, x, x.shape[1]), activation, *grid, *codes)
    return y.as_strided(x.shape, x.stride()).detach()


class _NormAndRound(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, other: Tensor | None, learned: Tensor | None, options: Any
    ) -> Tensor:
        ctx.eps, ctx.gain, ctx.activation, ctx.codes, for_other, mean, inverse_std, terms = options
        keep(ctx, x, for_other or other, gamma, mean, inverse_std, None if learned is None else learned.sign(), *terms)
        ctx.beta, ctx.learned = beta, learned
        return _result(ctx.activation, ctx.codes, x, other, *terms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, other, gamma, mean, inverse_std, sign, a, b, *grid = kept(ctx)
        if torch.is_grad_enabled():  # This pass is itself being differentiated, so it takes the separate steps.

            def apart(x: Tensor, gamma: Tensor, beta: Tensor, other: Tensor | None, learned: Tensor | None) -> Tensor:
                z = F.batch_norm(x, None, None, gamma, beta, True, eps=ctx.eps)
                y = _activated(z if other is None else z + other, ctx.activation)
                return fake_quantize(y, Grid(*grid, *ctx.codes), learned, ctx.gain) if grid else y

            return gradients_of(apart, (x, gamma, ctx.beta, other, ctx.learned), ctx.needs_input_grad, grad)
        columns = x.shape[1]
        rows, grad = dense_view(x, x, columns), dense_view(grad, x, columns)
        grad, *raw = _backward(rows, a, b, _view(other, x, columns), ctx.activation, grad, *grid, *ctx.codes)
        of_x = grad.as_strided(x.shape, x.stride())
        of_other = of_x.clone() if ctx.needs_input_grad[3] else None
        size = _block_size(rows.shape[0])
        blocks = (each.view(-1, size, columns).detach() for each in (grad, rows))
        of_gamma, of_beta = (_through_norm if size > 1 else _through_norm.eager)(*blocks, a, mean, inverse_std)
        return of_x, of_gamma, of_beta, of_other, scale_gradient(raw[0].sum(), sign, ctx.gain) if raw else None, None


def can_fuse(x: Tensor) -> bool:
    dense = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return dense and x.dtype == torch.float32 and x.is_cpu and x.numel() > x.shape[1] > 1


def norm_and_round(x: Tensor, norm: Any, tail: Tail, factor: Tensor | None = None) -> Tensor:
    observer, other, name, quantizer = tail
    gamma, beta = (norm.weight, norm.bias) if factor is None else (norm.weight * factor, norm.bias * factor)
    with torch.no_grad():
        mean, variance = torch.batch_norm_update_stats(x, norm.running_mean, norm.running_var, norm.momentum)
        norm.num_batches_tracked.add_(1)
        inverse_std = variance.add_(norm.eps).rsqrt_()
        a = gamma * inverse_std
        terms = [a, torch.addcmul(beta, mean, a, value=-1)]
        if observer is not None:
            observer.follow_scaled(dense_view(x, x, x.shape[1]), *terms)
    activation, learned, gain = _BOUNDS.get(name, name), None, 1.0
    codes: tuple[int, ...] = ()
    if quantizer is not None:
        learned, gain = quantizer.learning(x)
        grid = quantizer.grid()
        terms, codes = [*terms, grid.scale, grid.zero_point], (grid.quant_min, grid.quant_max)
    options = (norm.eps, gain, activation, codes, stand_in(other), mean, inverse_std, terms)
    y = _NormAndRound.apply(x, gamma, beta, other, learned, options)
    if other is None:
        make = functools.partial(_result, activation, codes)
        return with_recipe(y, make, x, None, *terms) if y.numel() >= _LARGE else y
    # Made again from its operands, the last sum of a residual stream would need all those before it.
    if quantizer is not None and is_worth_remaking(y) and has_codes(quantizer):
        with torch.no_grad():
            encoded = encode(y, quantizer)
        return y if encoded is None else with_recipe(y, decode, *encoded)
    return y


def activate_and_round_(x: Tensor, other: Tensor | None, name: str | None, quantizer: FakeQuantize) -> Tensor:
    """What is left of that pass in evaluation, where BN is folded. It overwrites ``x``."""
    grid = quantizer.grid()
    ends = grid.scale, grid.zero_point, grid.quant_min, grid.quant_max
    _in_place(dense_view(x, x, 0), _view(other, x, 0), _BOUNDS.get(name, name), *ends)
    return x
