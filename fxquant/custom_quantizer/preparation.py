"""What a prepared model remembers of how it was prepared."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.call_sites import Sites
from fxquant.custom_quantizer.plan import Plan
from fxquant.custom_quantizer.rules import Rules
from fxquant.errors import ConfigError
from fxquant.graph.sync.install import live_regions
from fxquant.nn.parts import standalone
from fxquant.utils.modules import unwrap

_ATTRIBUTE = "_fxquant_preparation"


@dataclass(frozen=True)
class Preparation:
    """The arguments with which a model was prepared, and what came of them."""

    rules: Rules
    first_plan: Plan  # ``get_plan`` adds what has changed since.
    freeze_bn: bool
    custom_code: tuple[str, ...]  # The arguments that were code, which a checkpoint cannot hold.
    merged_bn: bool = False
    accuracy: Mapping[str, Any] | None = None  # What ``quantize`` measured, in plain values that JSON can hold.

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def __deepcopy__(self, memo: object) -> "Preparation":
        return self  # It never changes.


def is_prepared(model: nn.Module) -> bool:
    return _ATTRIBUTE in vars(model)


def preparation_of(model: nn.Module) -> Preparation:
    """Return how ``model`` was prepared, after planning again the regions that the user has changed."""
    model = unwrap(model)
    if not is_prepared(model):
        inner = [name for name, module in model.named_modules() if is_prepared(module)]
        remedy = f"Pass its part {inner[0]!r}." if inner else "Pass the whole model that prepare_by_platform returned."
        raise ConfigError(f"This {type(model).__name__} is not a prepared model. {remedy}")
    list(live_regions(model))
    return vars(model)[_ATTRIBUTE]


def backends_in(model: nn.Module) -> dict[str, Backend]:
    """Return by name the backends for which ``model``, or any code in it, was prepared."""
    found: list[Rules] = []
    for module in standalone(model).modules():
        if is_prepared(module):
            found.append(vars(module)[_ATTRIBUTE].rules)
        elif isinstance(module, Sites):
            found.append(module.rules)
        elif (live := vars(module).get("_live")) is not None:
            found.append(live.plan_again.rules)
    return {rules.backend.name: rules.backend for rules in found}


def backend_of(model: nn.Module) -> Backend:
    """Return the backend of a prepared model, of a part of one, or of a module that wraps such."""
    found = backends_in(model)
    if len(found) > 1:
        raise ConfigError(f"The model has parts that were prepared for {' and '.join(found)}. Prepare all for one.")
    return next(iter(found.values())) if found else preparation_of(model).rules.backend


def get_config(model: nn.Module) -> dict[str, Any]:
    """Return the config that a model was prepared with, in plain values that JSON or YAML can hold."""
    config = preparation_of(model).rules.config.as_dict()
    return json.loads(json.dumps({key: value for key, value in config.items() if value}))
