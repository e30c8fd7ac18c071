"""Fits each layer's weights to give the float layer's output from the input that the quantized model gives it.

With X the layer's input in the quantized model and F that in the float model, three stages reduce |X V^T + c - F W^T|:

1. a ridge regression moves the weights V to make up for the error of the layers before;
2. error feedback (GPTQ) rounds them to the grid;
3. bias correction removes the mean of what is left.

Weights that are exactly zero stay zero, so a pruned layer keeps its pattern. The layer's held-out rows choose the
ridge, and the new weights are dropped unless they beat nearest rounding there.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.ptq.bias_correction import correct_layer_bias, shift_by_mean_error
from fxquant.ptq.calibration import Forward
from fxquant.ptq.data.sample import Sample
from fxquant.ptq.layerwise.fitting import ProductPairs, fit_model
from fxquant.ptq.layerwise.gptq import round_with_feedback, solve
from fxquant.ptq.layerwise.regression import Regression
from fxquant.ptq.pipeline.steps import Candidate, Context, run_alone
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.matmul import matmul

_WIDEST = 8_192  # With more inputs for each output, factoring their second moments takes too long.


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
    if pairs[0][0].op.kind is Kind.DECONV or too_wide or not call.quantizer.scheme.format.is_integer:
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
    scale, low, high = (layer.as_matrix(each) for each in call.code_bounds(call.float_operands().weight))
    unrounded = round_with_feedback(weight / scale, low, high, moments, damping)
    codes = unrounded.round()
    layer.store((codes if on_grid else torch.lerp(codes, unrounded, 0.98)) * scale)


def _gram(columns: Tensor) -> Tensor:
    """Return X^T X, given X^T. Of a wide one, only the blocks on and above the diagonal are computed."""
    if columns.shape[1] < 512:
        return matmul(columns, columns.mT)
    left, right = columns.chunk(2, 1)
    mixed = matmul(left, right.mT)
    return torch.cat([torch.cat([_gram(left), mixed], 2), torch.cat([mixed.mT, _gram(right)], 2)], 1)
