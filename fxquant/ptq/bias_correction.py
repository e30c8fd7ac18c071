"""Bias correction (Nagel et al., 2019): shifts each layer's bias by the mean error that rounding leaves in it."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.layerwise import ProductPairs, fit_model
from fxquant.ptq.core.regression import Regression
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.core.steps import Candidate, Context, run_alone
from fxquant.utils.autocast import outside_autocast


@outside_autocast
def correct_bias(
    model: nn.Module, batches: Iterable[object] | Sample, forward: Forward | None = None, *, progress: bool = True
) -> bool:
    """Shift the biases of a calibrated model so that each layer's mean output is the float layer's, in place.

    The change is undone if it loses on examples held out from ``batches``. Return whether it was kept.
    """
    return run_alone(bias_correction_step, model, batches, forward, progress)


def bias_correction_step(model: nn.Module, context: Context) -> Iterator[Candidate]:
    """Propose to correct all biases."""
    if context.fitting is not None:
        apply = partial(fit_model, model, context.fitting, correct_layer_bias, context.progress)
        yield Candidate("biases", apply, fits_weights=True)


def correct_layer_bias(pairs: ProductPairs, generator: torch.Generator) -> None:
    """Correct one layer's bias, if that helps on held-out data."""
    if pairs[0][0].op.kind is Kind.DECONV:
        _correct_from_outputs(pairs)
    elif (layer := Regression(pairs, generator)).usable:
        shift_by_mean_error(layer, layer.rounded_weight())


def shift_by_mean_error(layer: Regression, weight: Tensor, always: bool = False) -> None:
    """Add to the bias the mean error that ``weight`` leaves. Unless ``always``, that must help the held-out rows."""
    if layer.call.has_bias:
        shift, error = layer.mean_target - layer.mean_x @ weight.mT, layer.held_out_error(weight)
        roots = layer.held_roots
        if always or error.norm() < (error + shift * roots).norm():
            rows = roots.square().sum() + layer.x.shape[1]
            layer.call.shift_bias((shift + (error * roots).sum(1, keepdim=True) / rows).reshape(-1))


def _correct_from_outputs(pairs: ProductPairs) -> None:
    """Correct the bias of a layer whose input cannot be cut into rows, by running it."""
    call = pairs[0][0].call
    if not call.has_bias:
        return
    errors = (exact.run() - ours.run(ours.call.operands()) for ours, exact in pairs)
    means = torch.stack([each.movedim(1 - call.weight.dim(), 0).flatten(1).float().mean(1) for each in errors])
    count = max(1, len(means) // 5)
    fitted, held_out = means[:-count], means[-count:].mean(0)
    if means.isfinite().all() and (not len(fitted) or (held_out - fitted.mean(0)).norm() < held_out.norm()):
        call.shift_bias(means.mean(0))
