"""The fast paths by name, so that tests and benchmarks can leave out one at a time."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fxquant.utils import lowering


class FastPath[**P]:
    """The predicate of a fast path. It is false while the path is left out or acceleration is off."""

    def __init__(self, name: str, condition: Callable[P, bool]) -> None:
        self.condition, self.enabled = condition, True
        FAST_PATHS[name] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> bool:
        return self.enabled and lowering.acceleration and self.condition(*args, **kwargs)


FAST_PATHS: "dict[str, FastPath[...]]" = {}


def fast_path[**P](name: str) -> Callable[[Callable[P, bool]], FastPath[P]]:
    """Decorate the predicate that holds the conditions of a fast path, and register the path as ``name``."""
    return functools.partial(FastPath, name)


@contextmanager
def left_out(name: str) -> Iterator[None]:
    """Run without one path for a while, in all threads."""
    path = FAST_PATHS[name]
    earlier, path.enabled = path.enabled, False
    try:
        yield
    finally:
        path.enabled = earlier
