"""What the rounding in each embedding and recurrent layer costs a model, measured by switching it off."""

from collections.abc import Container

from torch import nn

from fxquant.analysis.precision import LayerSettings
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.nn.interception import overriding
from fxquant.nn.recurrent import QuantizedRecurrent
from fxquant.nn.stored import stored_modules
from fxquant.ptq.core.steps import Context, Outcome, mean_error

# Below these levels a model gives up the speed of an integer LSTM, and the size of a module's codes.
_SLOWER_DB, _LARGER_DB = 30, 20


def stored_errors(model: nn.Module, context: Context) -> dict[str, float]:
    """Return by how much the model's relative squared error falls with each such module in float."""
    if not (modules := stored_modules(model)) or not (errors := context.measure(model)).by_output:
        return {}
    return {x.owner: mean_error(errors) - _error_with(model, context, x, "rounds", lambda: False) for x in modules}


def costly_modules(outcome: Outcome, context: Context, free: Container[str]) -> LayerSettings:
    """Return settings for the modules that cause most of a large error, if their key is ``free`` to be chosen."""
    level, found = outcome.errors.snr, dict[str, dict[str, object]]()
    if not (level < _SLOWER_DB and stored_modules(outcome.model)):
        return found
    model = outcome.unfitted_model()  # Fitted layers count on the errors before them.
    rules, half = preparation_of(model).rules, mean_error(context.measure(model)) / 2
    for module in stored_modules(model):
        is_recurrent = isinstance(module, QuantizedRecurrent)
        if ("recurrent" if is_recurrent else "embeddings") not in free or rules.names(module.owner):
            continue
        if is_recurrent and module.rounds_inputs and _error_with(model, context, module, "rounds_inputs", False) < half:
            found[module.owner] = {"weight_only": True}
        elif level < _LARGER_DB and _error_with(model, context, module, "rounds", lambda: False) < half:
            found[module.owner] = {"exclude": "it causes most of the model's error"}
    return found


def _error_with(model: nn.Module, context: Context, module: nn.Module, attribute: str, value: object) -> float:
    with overriding(module, attribute, value):  # type: ignore[arg-type]
        return mean_error(context.measure(model))
