"""Fits each layer's weights to give the float layer's output from the input that the quantized model gives it.

With X the layer's input in the quantized model and F that in the float model, three stages reduce |X V^T + c - F W^T|:

1. a ridge regression moves the weights V to make up for the error of the layers before;
2. error feedback (GPTQ) rounds them to the grid, in which each block, if it has such, first gets its best range;
3. bias correction removes the mean of what is left.

Weights that are exactly zero stay zero, so a pruned layer keeps its pattern. The layer's held-out rows choose the
ridge, and the new weights are dropped unless they beat nearest rounding there.

Each group of a convolution is a problem of its own, so weights are [groups, outputs, inputs], and the second moments
H = X^T X / n are [groups, inputs, inputs].
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import BlockFakeQuantize
from fxquant.kinds import Kind
from fxquant.ptq.bias_correction import correct_layer_bias, shift_by_mean_error
from fxquant.ptq.block_ranges import best_block_grids
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.layerwise import ProductPairs, fit_model
from fxquant.ptq.core.regression import Regression
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.core.steps import Candidate, Context, run_alone
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.matmul import matmul

_WIDEST = 8_192  # With more inputs for each output, factoring their second moments takes too long.
_BLOCK, _ITERATIONS = 64, 8  # The columns that GPTQ updates together, and the steps of conjugate gradients.
_TRIAL_ROWS = 1024  # The held-out rows that choose the damping.


@outside_autocast
def round_weights(
    model: nn.Module, batches: Iterable[object] | Sample, forward: Forward | None = None, *, progress: bool = True
) -> bool:
    """Replace the weights of a calibrated model by fitted ones on their grids, and correct its biases, in place.

    The change is undone if it loses on examples held out from ``batches``. Return whether it was kept.
    """
    return run_alone(weight_rounding_step, model, batches, forward, progress)


def weight_rounding_step(model: nn.Module, context: Context) -> Iterator[Candidate]:
    """Propose to fit all weights and biases."""
    if context.fitting is not None:
        apply = partial(fit_model, model, context.fitting, round_layer, context.progress)
        yield Candidate("weights", apply, fits_weights=True)


def round_layer(pairs: ProductPairs, generator: torch.Generator, on_grid: bool = True) -> None:
    """Fit one layer's weights and bias. Unless ``on_grid``, the weights are stored as they stood before rounding."""
    call = pairs[0][0].call
    too_wide = call.weight.numel() > _WIDEST * call.weight.shape[call.layer.output_axis]
    if pairs[0][0].op.kind is Kind.DECONV or too_wide or not call.quantizer.scheme.format.takes_any_scale:
        correct_layer_bias(pairs, generator)
        return
    layer = Regression(pairs, generator)
    if not layer.usable:
        return
    original, nearest = call.parameter.clone(), layer.rounded_weight()
    _fit_to_grid(layer, on_grid)
    fitted = layer.rounded_weight()
    if layer.held_out_error(fitted).norm() <= layer.held_out_error(nearest).norm():
        shift_by_mean_error(layer, fitted, always=True)  # The regression has taken this shift for granted.
    else:
        call.parameter.copy_(original)
        call.refit_grid()
        shift_by_mean_error(layer, nearest)


def _fit_to_grid(layer: Regression, on_grid: bool) -> None:
    """Store the weights that the ridge regression and then error feedback give."""
    x, weight, call = layer.x, layer.weight, layer.call
    columns = x.mT.contiguous()
    moments = _gram(columns).div_(x.shape[1])
    damping = 0.002 + 0.05 * x.shape[2] / x.shape[1]
    descent = matmul(columns, matmul(x, weight.mT).sub_(layer.target)) / -x.shape[1]  # The negative gradient.
    del columns
    least, pruned = layer.held_out_error(weight).norm(), layer.as_matrix(call.pruned).bool()
    for ridge in (100 * damping, 10 * damping, damping):
        candidate = layer.weight + solve(moments, descent.mT, ridge, pruned)
        if (error := layer.held_out_error(candidate).norm()) >= least:
            break
        least, weight = error, candidate
    layer.store(weight)
    call.refit_grid()
    if call.quantizer.scheme.block_size:
        damping, costs = _best_damping(moments, layer.held_x, damping)
        if isinstance(call.quantizer, BlockFakeQuantize):
            call.quantizer.adopt(*best_block_grids(weight[0], costs[0], call.quantizer.scheme))
    scale, low, high = (layer.as_matrix(each) for each in call.code_bounds(call.float_operands().weight))
    scheme = call.quantizer.scheme
    nearest = torch.round if scheme.format.is_integer else partial(scheme.format.nearest, grid=scheme)
    sizes = scale if scheme.block_size else 1
    unrounded = round_with_feedback(weight / scale, low, high, moments, damping, nearest, sizes)
    codes = nearest(unrounded)
    layer.store((codes if on_grid else torch.lerp(codes, unrounded, 0.98)) * scale)


def _best_damping(moments: Tensor, held_x: Tensor, least: float) -> tuple[float, Tensor]:
    """Return the damping whose feedback suits the held-out rows best, and what an error at each input then costs.

    Feedback turns independent rounding errors e into e U^-1, where U is the factor of H with ones on its diagonal.
    A sample of text is too small to show all that later text holds, and needs far more damping than one of images.
    """
    order = _rounding_order(moments)
    moments, held_x = moments[:, order][:, :, order], held_x[:, :_TRIAL_ROWS, order]
    lowest, best = math.inf, (least, moments.diagonal(dim1=1, dim2=2))
    for damping in (64 * least, 16 * least, 4 * least, least):
        factor = cholesky(moments, damping)
        pivots = factor.diagonal(dim1=1, dim2=2)
        error = torch.linalg.solve_triangular(factor, held_x.mT, upper=False).mul_(pivots[..., None]).norm().item()
        if not error < lowest:
            break
        lowest, best = error, (damping, pivots.square())
    return best[0], best[1][:, order.argsort()]


def _rounding_order(moments: Tensor) -> Tensor:
    """Return the inputs from the one that is rounded last to the one with the largest second moment."""
    return moments.diagonal(dim1=1, dim2=2).sum(0).argsort()


def _gram(columns: Tensor) -> Tensor:
    """Return X^T X, given X^T. Of a wide one, only the blocks on and above the diagonal are computed."""
    if columns.shape[1] < 512:
        return matmul(columns, columns.mT)
    left, right = columns.chunk(2, 1)
    mixed = matmul(left, right.mT)
    return torch.cat([torch.cat([_gram(left), mixed], 2), torch.cat([mixed.mT, _gram(right)], 2)], 1)


def damped(moments: Tensor, damping: float) -> Tensor:
    """Return H with its diagonal raised, which pulls the solution towards the weights that it starts from."""
    diagonal = moments.diagonal(dim1=1, dim2=2)
    floor = diagonal.mean(1, keepdim=True).clamp(min=1e-20)
    result = moments.clone()
    result.diagonal(dim1=1, dim2=2).add_(damping * (0.9 * diagonal + 0.1 * floor))
    return result


def cholesky(moments: Tensor, damping: float) -> Tensor:
    """Return the lower factor of the damped H, damped further if float32 needs it."""
    for _ in range(8):
        factor, failed = torch.linalg.cholesky_ex(damped(moments, damping))
        if not failed.any():
            return factor
        damping *= 10
    return torch.eye(moments.shape[1], device=moments.device).expand_as(moments)


def solve(moments: Tensor, target: Tensor, damping: float, pruned: Tensor) -> Tensor:
    """Return the V that minimizes V H V^T / 2 - V target^T in each row, and is zero where ``pruned``.

    Each pruned row has a system of its own. Conjugate gradients solve them all with the one factor of H.
    """
    factor = cholesky(moments, damping)
    if not pruned.any():
        return torch.cholesky_solve(target.mT, factor).mT
    moments, inverse, free = damped(moments, damping), torch.cholesky_inverse(factor), ~pruned
    result, direction, residual = torch.zeros_like(target), torch.zeros_like(target), target * free
    size = torch.ones_like(target[..., :1])
    for _ in range(_ITERATIONS):
        guess = (residual @ inverse).mul_(free)
        earlier, size = size, (residual * guess).sum(2, keepdim=True)
        direction = guess.addcmul_(direction, (size / earlier).nan_to_num_(0, 0, 0))
        change = (direction @ moments).mul_(free)
        step = (size / (direction * change).sum(2, keepdim=True)).nan_to_num_(0, 0, 0)
        result, residual = result.addcmul_(step, direction), residual.addcmul_(step, change, value=-1)
    return result


def round_with_feedback(
    steps: Tensor,
    low: Tensor,
    high: Tensor,
    moments: Tensor,
    damping: float,
    nearest: Callable[[Tensor], Tensor] = torch.round,
    sizes: Tensor | float = 1,
) -> Tensor:
    """Return values within ``low..high`` that round to good codes for weights in ``steps`` (GPTQ; Frantar, 2023).

    With H = L L^T the error is |(steps - codes) L|^2. Column j of L involves only the inputs from j on, so going from
    the last input to the first, each is rounded to cancel the error of those after it. The inputs are sorted so that
    those with the largest second moments are rounded first. ``sizes`` are the steps, if they differ within a row.
    """
    order = _rounding_order(moments)
    factor = cholesky(moments[:, order][:, :, order], damping)
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    # Inputs first, so that each step works on contiguous memory.
    operands = (steps, low, high, torch.as_tensor(sizes).to(steps))
    steps, low, high, sizes = (each.expand_as(steps).mT[:, order].contiguous() for each in operands)
    targets, errors = steps * sizes, torch.zeros_like(steps)
    for end in range(steps.shape[1], 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        for column in range(end - 1, start - 1, -1):
            code = nearest(targets[:, column].div_(sizes[:, column]).clamp_(low[:, column], high[:, column]))
            error = torch.sub(steps[:, column], code, out=errors[:, column]).mul_(sizes[:, column])
            targets[:, start:column].addcmul_(feedback[:, column, start:column, None], error[:, None])
        targets[:, :start] += feedback[:, start:end, :start].mT @ errors[:, start:end]
    return targets[:, order.argsort()].mT
