"""The figures that ``quantize`` has measured: logging them, and keeping them with the model."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.ptq.pipeline.steps import Outcome
from fxquant.utils.logger import logger
from fxquant.utils.metrics import OutputErrors

_MOST_DB = 200.0  # JSON has no infinity.
_USELESS_DB = 6  # Here the error is half as large as the output.


def get_accuracy(model: nn.Module) -> dict[str, Any] | None:
    """Return what ``quantize`` measured, in plain values, or None for a model that it did not make.

    "snr_db" and "plain_snr_db" give each output's signal to noise against the float model, for the result and for
    plain calibration. "steps" says of each step tried whether it was kept, "uncompared" names the outputs that could
    not be measured, and "notes" holds the other messages. Later training does not update the figures.
    """
    accuracy = preparation_of(model).accuracy
    return None if accuracy is None else copy.deepcopy(dict(accuracy))


def record_accuracy(outcome: Outcome, plain: OutputErrors, progress: bool) -> None:
    """Keep the figures with the model, and log them if ``progress`` is on. Warnings are logged in any case."""
    if outcome.errors.snr < _USELESS_DB and not outcome.warnings:
        warning = (
            f"The quantized model is far from the float one: {outcome.errors}. Check that the calibration data is "
            "preprocessed as the model expects, and see fxquant.layer_errors for the layers to leave in float."
        )
        outcome = replace(outcome, warnings=(warning,))
    accuracy = {
        "snr_db": _plain_values(outcome.errors),
        "plain_snr_db": _plain_values(plain),
        "steps": dict(outcome.steps),
        "uncompared": dict(outcome.errors.uncompared),
        "notes": [*outcome.notes, *outcome.warnings],
    }
    replace(preparation_of(outcome.model), accuracy=accuracy).attach_to(outcome.model)
    if progress:
        undone = ", ".join(name for name, kept in outcome.steps.items() if not kept)
        undone = undone and f" Undone for losing accuracy: {undone}."
        logger.info("Signal to noise against float: %s. Plain calibration: %s.%s", outcome.errors, plain, undone)
        for note in outcome.notes:
            logger.info("%s", note)
    for warning in outcome.warnings:
        logger.warning("%s", warning)


def _plain_values(errors: OutputErrors) -> dict[str, float]:
    return {name: round(max(-_MOST_DB, min(level, _MOST_DB)), 2) for name, level in errors.by_output.items()}
