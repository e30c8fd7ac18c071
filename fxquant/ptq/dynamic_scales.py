"""Chooses, for the input of each layer that reads sequences, a static scale or a dynamic one.

A static range clips what calibration did not see, and a dynamic one is as wide as its tensor's largest value. Each
choice rounds the real tensors, and its errors are weighted by the squared gradients of ``error_estimates.py``. A scale
for each token is the most exact, but takes passes of its own over the tensor, so it must save more.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.nn.interception import intercept
from fxquant.ptq.core.error_estimates import WEIGHT_ERROR_SHARE, Projection
from fxquant.ptq.core.inspection import (
    RunningProduct,
    Survey,
    in_float,
    intercepting_activations,
    intercepting_products,
    unrounded_activations,
)
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.core.steps import Candidate, Context, mean_error
from fxquant.utils.metrics import OutputErrors, decibels
from fxquant.utils.modules import evaluating
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import float_tensors

_CHOICES: tuple[dict[str, bool], ...] = ({}, {"dynamic": True}, {"per_token": True})
_STATIC, _DYNAMIC, _PER_TOKEN = range(3)
_MOST_ELEMENTS = 1 << 22  # Of the widest tensor, over all batches that are measured.
_TOKENS_DB = 8.0  # What scales for tokens must gain if all layers have them. The products then take 30 % longer.


@dataclass
class _Tensor:
    """One tensor, with all the quantizers that round it alike. They stay alike, so the export rounds it once."""

    quantizers: list[FakeQuantize] = field(default_factory=list)
    errors: Tensor = field(default_factory=lambda: torch.zeros(len(_CHOICES)))
    work: int = 0  # The values that its layers read and write.


def dynamic_scales_step(model: nn.Module, context: Context) -> Iterator[Candidate]:
    """Propose the scales with the least measured error, if the backend has dynamic ones and the config is silent."""
    rules = preparation_of(model).rules
    schemes = [entry.get("a_qscheme") for entry in (rules.config.qconfig, *rules.config.layers.values())]
    is_chosen = any(isinstance(each, dict) and {"dynamic", "per_token"} & each.keys() for each in schemes)
    if context.fitting is None or is_chosen or not rules.backend.integer_products:
        return
    if not (work := _candidates(model, context.fitting)):
        return
    tensors = _measure(model, context.fitting, work, context.progress)
    if any(choices := _choose(tensors, _error_of_weights(model, context.fitting.batches[0]))):
        yield Candidate("dynamic scales", partial(_apply, tensors, choices))


def _apply(tensors: list[_Tensor], choices: list[int]) -> None:
    for tensor, choice in zip(tensors, choices, strict=True):
        for quantizer in tensor.quantizers:
            quantizer.change_scheme(_CHOICES[choice])


def _choose(tensors: list[_Tensor], error_of_weights: float) -> list[int]:
    """Return each tensor's choice. As many get scales for tokens as gives the most dB beyond their cost."""
    choices = [int(each.errors[:_PER_TOKEN].argmin()) for each in tensors]
    savings = [float(each.errors[:_PER_TOKEN].min() - each.errors[_PER_TOKEN]) for each in tensors]
    error = error_of_weights + sum(float(each.errors[:_PER_TOKEN].min()) for each in tensors)
    order = sorted(range(len(tensors)), key=lambda index: -savings[index] / tensors[index].work)
    work, cost, merits = sum(each.work for each in tensors), 0.0, [decibels(error)]
    for index in order:
        error, cost = max(0, error - savings[index]), cost + _TOKENS_DB * tensors[index].work / work
        merits.append(decibels(error) - cost)
    for index in order[: merits.index(max(merits))]:
        choices[index] = _PER_TOKEN
    return choices


def _error_of_weights(model: nn.Module, batch: RecordedBatch) -> float:
    """Return the relative output error that no choice of scales removes."""
    errors = OutputErrors()
    with evaluating(model):
        with in_float(model):
            exact = snapshot(float_tensors(batch.run(model)))
        with unrounded_activations(model):
            errors.add(exact, float_tensors(batch.run(model)))
    return WEIGHT_ERROR_SHARE * mean_error(errors) if errors.by_output else 0.0


def _candidates(model: nn.Module, sample: Sample) -> dict[FakeQuantize, int]:
    """Return the quantizers that could be dynamic, each with the width of its tensor and of its layers' results."""
    survey, shared = Survey(model, sample.batches[0]), set[FakeQuantize]()
    readers = defaultdict(list)
    for call in survey.calls:
        readers[call.source].append(call)
    found = {}
    for quantizer, shapes in survey.activation_shapes.items():
        scheme, calls = quantizer.scheme, readers[quantizer]
        is_plain = quantizer.has_standard_rounding and quantizer.has_free_scale and quantizer.axis is None
        is_plain = is_plain and scheme.bit == 8 and not scheme.symmetry and quantizer.rescaling == "weights"
        has_matrices = all(each.weight.dim() == 2 and not each.quantizer.scheme.block_size for each in calls)
        if is_plain and calls and has_matrices and min(map(len, shapes)) > 2:
            found[quantizer] = sum(sum(each.weight.shape) for each in calls)

    def note(
        name: str, quantizer: FakeQuantize, own: Callable[..., object], x: object, on_grid: bool = False
    ) -> object:
        if on_grid:  # A part of a rounded tensor would have another range.
            shared.add(quantizer)
        return own(x, on_grid)

    if found:
        with evaluating(model), intercept(model, activation=note):
            sample.batches[0].run(model)
    return {quantizer: width for quantizer, width in found.items() if quantizer not in shared}


def _measure(model: nn.Module, sample: Sample, widths: dict[FakeQuantize, int], progress: bool) -> list[_Tensor]:
    """Return the tensors that the quantizers round, with the output error that each choice causes."""
    own = {quantizer: _Tensor([quantizer]) for quantizer in widths}
    signatures: dict[FakeQuantize, list[float]] = defaultdict(list)
    elements: dict[FakeQuantize, int] = defaultdict(int)

    def weigh(quantizer: FakeQuantize, x: Tensor, gradient: Tensor) -> None:
        static, weights = quantizer.grid(), gradient.float().square()
        grids = (quantizer.scheme.updated(each).grid(static.scale, static.zero_point, None) for each in _CHOICES)
        errors = [(fake_quantize(x, grid) - x).square_().mul_(weights).sum() for grid in grids]
        own[quantizer].errors += torch.stack(errors).cpu()
        own[quantizer].work += x.numel() // x.shape[-1] * widths[quantizer]
        signatures[quantizer] += [*map(float, (static.scale, static.zero_point, x.sum(), x.amax()))]
        elements[quantizer] += x.numel()

    def track(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        if quantizer in own and x.numel() and (x := projection.track(x)).requires_grad:
            x.register_hook(partial(weigh, quantizer, x.detach().float()))
        return x

    with evaluating(model), torch.inference_mode(False), intercepting_activations(model, track):
        projection = Projection()
        for number, batch in enumerate(with_progress(sample.batches, "Choosing scales", progress)):
            with torch.enable_grad(), intercepting_products(model, RunningProduct.run):
                projection.backward(batch.run(model))
            if number and max(elements.values(), default=0) > _MOST_ELEMENTS:
                break
    tensors: dict[tuple[float, ...], _Tensor] = defaultdict(_Tensor)
    for quantizer, each in own.items():
        if each.work and each.errors.isfinite().all():
            tensor = tensors[tuple(signatures[quantizer])]
            tensor.quantizers += each.quantizers
            tensor.errors, tensor.work = tensor.errors + each.errors / (number + 1), tensor.work + each.work
    return list(tensors.values())
