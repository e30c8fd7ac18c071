"""Chooses, for the input of each layer that reads sequences, a static scale or a dynamic one.

A static range clips what calibration did not see, and a dynamic one is as wide as its tensor's largest value. Each
choice is judged by the output error that it causes with the smoothing that suits it best. A scale for each token is the
most exact, but takes passes of its own over the tensor, so it must gain more.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.interception import intercept
from fxquant.ptq.core.error_estimates import Influence, Influences, best_range, predicts_tokens
from fxquant.ptq.core.inspection import Survey
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.ptq.smoothing import least_error
from fxquant.utils.metrics import decibels
from fxquant.utils.modules import evaluating

type Choice = dict[str, bool]  # Changes to a scheme.
_CHOICES: tuple[Choice, ...] = ({}, {"dynamic": True}, {"per_token": True})
# What scales for tokens must gain if all layers have them. The products then take 30 % longer, except in a language
# model, whose time goes into reading its weights for one token after another.
_TOKENS_DB, _TOKENS_DB_IN_GENERATION = 6.0, 1.0


class OpenChoices(NamedTuple):
    """The quantizers whose scales could be dynamic, and the dB that scales for tokens must gain."""

    quantizers: set[FakeQuantize]
    tokens_db: float = _TOKENS_DB


def open_choices(model: nn.Module, survey: Survey, batch: RecordedBatch) -> OpenChoices:
    """Return what there is to choose: nothing, unless the backend has dynamic scales and the config is silent."""
    rules = preparation_of(model).rules
    schemes = [entry.get("a_qscheme") for entry in (rules.config.qconfig, *rules.config.layers.values())]
    is_chosen = any(isinstance(each, dict) and {"dynamic", "per_token"} & each.keys() for each in schemes)
    if is_chosen or not rules.backend.integer_products:
        return OpenChoices(set())
    others = {call.source for call in survey.calls if call.weight.dim() != 2 or call.quantizer.scheme.block_size}
    sequences = {quantizer for quantizer, shapes in survey.activation_shapes.items() if min(map(len, shapes)) > 2}
    found = {quantizer for quantizer in sequences - others if _is_plain_uint8(quantizer)}

    def note(
        name: str, quantizer: FakeQuantize, own: Callable[..., object], x: object, on_grid: bool = False
    ) -> object:
        if on_grid:  # A part of a rounded tensor would have another range.
            found.discard(quantizer)
        return own(x, on_grid)

    with evaluating(model), intercept(model, activation=note):
        generates = bool(found) and predicts_tokens(batch.run(model))
    return OpenChoices(found, _TOKENS_DB_IN_GENERATION if generates else _TOKENS_DB)


def _is_plain_uint8(quantizer: FakeQuantize) -> bool:
    is_plain = quantizer.has_standard_rounding and quantizer.has_free_scale and quantizer.rescaling == "weights"
    return is_plain and quantizer.scheme.bit == 8 and not quantizer.scheme.symmetry


def choose_scales(influences: Influences, free: OpenChoices, smoothing: bool) -> dict[FakeQuantize, Choice]:
    """Return the choice for each of the ``free`` quantizers. As many go by token as gives the most dB for its cost."""

    def error_of(quantizer: FakeQuantize, choice: Choice) -> float:
        influence = replace(influences[quantizer], scheme=quantizer.scheme.updated(choice))
        return least_error(quantizer, influence) if smoothing else best_range(quantizer, influence).error

    measured = (quantizer for quantizer, each in influences.items() if quantizer in free.quantizers and each.tokens)
    errors = {quantizer: [error_of(quantizer, choice) for choice in _CHOICES] for quantizer in measured}
    if not errors:
        return {}
    choices = {quantizer: _CHOICES[dynamic < static] for quantizer, (static, dynamic, _) in errors.items()}
    savings = {quantizer: min(static, dynamic) - by_token for quantizer, (static, dynamic, by_token) in errors.items()}
    error = sum(min(errors[q][:2]) if q in errors else error_of(q, {}) for q in influences)
    work = {quantizer: _work(influences[quantizer]) for quantizer in errors}
    order = sorted(errors, key=lambda quantizer: -savings[quantizer] / work[quantizer])
    cost, merits = 0.0, [decibels(error)]
    for quantizer in order:
        error, cost = max(0, error - savings[quantizer]), cost + free.tokens_db * work[quantizer] / sum(work.values())
        merits.append(decibels(error) - cost)
    return choices | dict.fromkeys(order[: merits.index(max(merits))], _CHOICES[2])


def _work(influence: Influence) -> float:
    """Return how many values the layers that read a tensor take and give."""
    return influence.moments[0, 0].item() * sum(sum(call.weight.shape) for call in influence.readers.values()) or 1
