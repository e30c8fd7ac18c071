"""The attributes that decide what a model computes but are in no state dict, such as a temperature or a stride.

A checkpoint lists them, so that loading it into a model with other values does not pass in silence.
"""

import inspect
from collections.abc import Mapping, Sequence

from torch import nn

from fxquant.graph.ops import module_op
from fxquant.graph.region import LITERALS
from fxquant.graph.sync.install import live_regions
from fxquant.kinds import RECTIFIERS, Kind
from fxquant.utils.logger import logger
from fxquant.utils.modules import join, own_modules, plain_attributes, user_class

_WITHOUT_EFFECT = frozenset({"inplace", "momentum"})


def attributes_of(model: nn.Module) -> dict[str, str]:
    """Return by path, as text, the plain attributes that the forwards read, and the class of each activation."""
    read = {each for _, live in live_regions(model) for each in live.guards.reads.attributes}
    found: dict[str, str] = {}
    for path, module in own_modules(model).items():
        cls = user_class(module)
        code = getattr(inspect.unwrap(cls.forward), "__code__", None)
        named = {*getattr(cls, "__constants__", ()), *getattr(code, "co_names", ())} - _WITHOUT_EFFECT
        for name, value in plain_attributes(module).items():
            if (name in named or (module, name) in read) and (text := _text(value)) is not None:
                found[join(path, name)] = text
        if (op := module_op(module)) and op.kind in (*RECTIFIERS, Kind.ACTIVATION):
            found[path] = cls.__name__
    return found


def _text(value: object) -> str | None:
    if isinstance(value, tuple | list):
        return repr(tuple(value)) if all(type(each) in LITERALS for each in value) else None
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return repr(value) if type(value) in LITERALS else None


def warn_of_differences(model: nn.Module, saved: Mapping[str, str]) -> None:
    """Warn of the attributes of ``model`` whose values differ from those that were ``saved``."""
    present = attributes_of(model)
    changes = [
        f"{name} was {then} and is {present[name]}" for name, then in saved.items() if present.get(name, then) != then
    ]
    if changes:
        logger.warning(
            f"The model differs from the one that was saved, so its results may too: {first_few(changes)}. "
            "Set these on the float model before loading."
        )


def first_few(facts: Sequence[str]) -> str:
    """Return the first three of ``facts`` for a message, with the number of the others."""
    return "; ".join(facts[:3]) + (f"; and {len(facts) - 3} more" if len(facts) > 3 else "")
