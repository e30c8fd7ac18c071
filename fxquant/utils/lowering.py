"""The seam between reference code and its fast forms in ``accel/``, and the switch that turns those off."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_enabled = True


def set_acceleration(enabled: bool) -> None:
    """Turn all fast paths on, as they are by default, or off. Without them every model runs as plain torch."""
    global _enabled
    _enabled = enabled


def is_accelerated() -> bool:
    return _enabled


class lowerable(Generic[_P, _R]):
    """Decorates a reference function, so that ``accel/`` can give it a faster form with the same result."""

    def __init__(self, reference: Callable[_P, _R]) -> None:
        functools.update_wrapper(self, reference)
        self.reference = self._fast = reference

    def lowering(self, fast: Callable[_P, _R]) -> Callable[_P, _R]:
        self._fast = fast
        return fast

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (self._fast if _enabled else self.reference)(*args, **kwargs)
