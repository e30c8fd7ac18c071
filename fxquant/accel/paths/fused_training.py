"""Training BN and the steps after it, in one pass over a channels-last tensor.

    y = fake_quantize(activation(x * a + b + summand)),   a = gamma / batch_std,   b = beta - batch_mean * a

Each of the three later steps may be absent. Only x and the summand are saved for the backward pass, which recomputes
the tensors in between.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel import chains, recomputation
from fxquant.accel.chains import Activation, Fused, Started, Tail, activated, for_kernel, run_tail
from fxquant.accel.codes import decode, encode, has_codes
from fxquant.accel.compiler import LONG_SUM, BackwardKernel, Kernel
from fxquant.accel.conditions import may_skip
from fxquant.accel.layouts import dense_view, shaped_like
from fxquant.accel.recomputation import Recomputation, SavingContext, recomputable
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize, gradients, learned_gradient, rounded
from fxquant.nn.layer import LayerInputs, QuantizedLayer
from fxquant.observer.range_only import extremes_of, follow
from fxquant.scheme import Grid
from fxquant.utils.lowering import lowers

MIN_RECOMPUTED = 1 << 19  # Running the kernel again for a smaller result costs more time than the memory is worth.


@fast_path("fused_training")
def applies(layer: QuantizedLayer, x: object, *others: object) -> bool:
    norm = layer.bn
    if type(norm) is not nn.BatchNorm2d or not (norm.training and torch.is_grad_enabled()):
        return False
    affine = norm.bias is not None and norm.weight.dtype == torch.float32
    tracks = norm.track_running_stats and norm.running_mean is not None and norm.momentum is not None
    return affine and tracks and not layer.folds_batch_statistics and may_skip(norm) and chains.can_start(layer, x)


@lowers(chains.start_chain, when=applies)
def _start(layer: QuantizedLayer, x: Tensor, source: FakeQuantize | None, steps: Tail, feeds_chains: bool) -> Started:
    y = layer.before_training_bn(LayerInputs(x, layer.weight, layer.bias, source))
    norm = layer.bn
    if not (isinstance(norm, nn.BatchNorm2d) and chains.fits_kernel(y)):
        return Started(layer.activate_(layer.after_operation(y)), steps, run_tail)
    assert norm.momentum is not None and norm.num_batches_tracked is not None
    with torch.no_grad():  # Not when the chain finishes, since the BN may be called again before that.
        statistics = torch.batch_norm_update_stats(y, norm.running_mean, norm.running_var, norm.momentum)
        norm.num_batches_tracked.add_(1)

    def finish(y: Tensor, steps: Tail, other: object) -> Tensor:
        fused, rest = chains.split_steps(steps, y, other)
        return run_tail(_norm_and_round(y, norm, *statistics, fused, layer.output_factor), rest, other)

    return Started(y, chains.with_own_activation(layer, steps), finish)


class _Settings(NamedTuple):
    """What the backward pass needs besides the saved tensors."""

    eps: float
    activation: Activation
    code_range: tuple[int, ...]  # The grid's quant_min and quant_max, or nothing without a quantizer.
    gradient_scale: float
    beta: Tensor
    learned: Tensor | None


def _norm_and_round(
    x: Tensor, norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, fused: Fused, factor: Tensor | None
) -> Tensor:
    observer, summand, name, quantizer = fused
    gamma, beta = (norm.weight, norm.bias) if factor is None else (norm.weight * factor, norm.bias * factor)
    with torch.no_grad():
        inverse_std = variance.add_(norm.eps).rsqrt_()
        a = gamma * inverse_std
        vectors = [a, torch.addcmul(beta, mean, a, value=-1)]  # a and b, and then the grid's scale and zero point.
        if observer is not None:
            _follow_range(_rows(x, x), *vectors, observer.min_val, observer.max_val, observer.count)
    activation, learned, gradient_scale = for_kernel(name, x.device), None, 1.0
    code_range: tuple[int, ...] = ()
    if quantizer is not None:
        (learned, gradient_scale), grid = quantizer.learning(x), quantizer.grid()
        vectors, code_range = [*vectors, grid.scale, grid.zero_point], (grid.quant_min, grid.quant_max)
    settings = _Settings(norm.eps, activation, code_range, gradient_scale, beta, learned)
    saved = recomputation.stand_in(summand), [mean, inverse_std, *vectors]
    y = _NormAndRound.apply(x, gamma, beta, summand, learned, settings, saved)
    if summand is None:
        if y.numel() >= MIN_RECOMPUTED:
            recomputable(y, functools.partial(_result, activation, code_range), x, None, *vectors)
    elif quantizer is not None and y.requires_grad and recomputation.is_large_float(y) and has_codes(quantizer):
        # Recomputed from its operands, the last of a row of residual sums would need all those before it.
        with torch.no_grad():
            codes = encode(y, quantizer)
        if codes is not None:
            recomputable(y, decode, *codes)
    return y


class _NormAndRound(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: SavingContext[_Settings],
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        summand: Tensor | None,
        learned: Tensor | None,
        settings: _Settings,
        saved: tuple[Recomputation | None, list[Tensor]],
    ) -> Tensor:
        ctx.state, (for_summand, (mean, inverse_std, *vectors)) = settings, saved
        sign = None if learned is None else learned.sign()
        recomputation.save(ctx, x, for_summand or summand, gamma, sign, mean, inverse_std, *vectors)
        return _result(settings.activation, settings.code_range, x, summand, *vectors)

    @staticmethod
    def backward(ctx: SavingContext[_Settings], grad: Tensor) -> tuple[Tensor | None, ...]:
        x, summand, gamma, sign, mean, inverse_std, a, b, *grid = recomputation.restore(ctx)
        settings = ctx.state
        if torch.is_grad_enabled():  # This pass is itself being differentiated.
            inputs = x, gamma, settings.beta, summand, settings.learned
            steps = functools.partial(_separate_steps, settings, grid)
            return recomputation.gradients_of(steps, inputs, ctx.needs_input_grad, grad)
        rows, summand_rows = _rows(x, x), None if summand is None else _rows(summand, x)
        grad, *of_scale = _backward(
            rows, a, b, summand_rows, settings.activation, _rows(grad, x), *grid, *settings.code_range
        )
        of_x = shaped_like(grad, x)
        of_summand = of_x.clone() if ctx.needs_input_grad[3] else None
        size = _block_size(rows.shape[0])
        blocks = (each.view(-1, size, x.shape[1]).detach() for each in (grad, rows))
        of_gamma, of_beta = (_through_norm if size > 1 else _through_norm.eager)(*blocks, a, mean, inverse_std)
        of_learned = learned_gradient(of_scale[0].sum(), sign, settings.gradient_scale) if of_scale else None
        return of_x, of_gamma, of_beta, of_summand, of_learned, None, None


def _separate_steps(
    settings: _Settings,
    grid: list[Tensor],
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    summand: Tensor | None,
    learned: Tensor | None,
) -> Tensor:
    z = F.batch_norm(x, None, None, gamma, beta, True, eps=settings.eps)
    y = activated(z if summand is None else z + summand, settings.activation)
    if not grid:
        return y
    (scale, zero_point), (low, high) = grid, settings.code_range
    return fake_quantize(y, Grid(scale, zero_point, low, high), learned, settings.gradient_scale)


def _rows(tensor: Tensor, like: Tensor) -> Tensor:
    return dense_view(tensor, like, like.shape[1])


def _result(
    activation: Activation, code_range: tuple[int, ...], x: Tensor, summand: Tensor | None, *vectors: Tensor
) -> Tensor:
    a, b, *grid = vectors
    y = _forward(_rows(x, x), a, b, None if summand is None else _rows(summand, x), activation, *grid, *code_range)
    return shaped_like(y, x).detach()


def _summed(x: Tensor, a: Tensor, b: Tensor, summand: Tensor | None) -> Tensor:
    z = (x * a).add_(b)
    return z if summand is None else z.add_(summand)


@Kernel
def _follow_range(x: Tensor, a: Tensor, b: Tensor, min_val: Tensor, max_val: Tensor, count: Tensor) -> None:
    follow(extremes_of(_summed(x, a, b, None)), min_val, max_val, count)


@Kernel
def _forward(x: Tensor, a: Tensor, b: Tensor, summand: Tensor | None, activation: Activation, *grid: Any) -> Tensor:
    y = activated(_summed(x, a, b, summand), activation)
    return rounded(y, *grid) if grid else y


@BackwardKernel
def _backward(
    x: Tensor, a: Tensor, b: Tensor, summand: Tensor | None, activation: Activation, grad: Tensor, *grid: Any
) -> tuple[Tensor, ...]:
    """Return the gradient at BN's output and, with a grid, that of its scale for each row."""
    z = _summed(x, a, b, summand)
    of_scale: list[Tensor] = []
    if grid:  # Summing by rows lets the compiler put the sum into the same loop.
        scale, zero_point, low, high = grid
        grad, *of_scale = gradients(activated(z, activation), scale.expand(len(x), 1), zero_point, low, high, grad)
    if isinstance(activation, str):
        return getattr(torch.ops.aten, f"{activation}_backward")(grad, z), *of_scale
    return grad.masked_fill((z <= activation[0]) | (z >= activation[1]), 0), *of_scale


@Kernel
def _through_norm(grad: Tensor, x: Tensor, a: Tensor, mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite ``grad`` with the gradient of ``x``, and return those of gamma and beta.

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
    """Return the divisor of ``rows`` nearest to 64, preferably one that leaves no long sum, or 1 if there is none."""
    sizes = [size for size in range(2, min(rows // 2, LONG_SUM) + 1) if rows % size == 0]
    return min(sizes, key=lambda size: (rows > size * LONG_SUM, max(size / 64, 64 / size)), default=1)
