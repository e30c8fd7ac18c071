"""The fast paths by name, so that tests and benchmarks can leave out one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, ParamSpec

from fxquant.utils import lowering

_P = ParamSpec("_P")


class FastPath(Generic[_P]):
    """The predicate of a fast path. It is false while the path is left out or acceleration is off."""

    def __init__(self, condition: Callable[_P, bool]) -> None:
        self.condition = condition
        self.enabled = True

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> bool:
        return self.enabled and lowering.acceleration and self.condition(*args, **kwargs)


FAST_PATHS: "dict[str, FastPath[...]]" = {}


def fast_path(name: str) -> Callable[[Callable[_P, bool]], FastPath[_P]]:
    """Decorate the predicate that holds the conditions of a fast path, and register the path as ``name``."""

    def register(condition: Callable[_P, bool]) -> FastPath[_P]:
        path = FastPath(condition)
        FAST_PATHS[name] = path
        return path

    return register


@contextmanager
def left_out(*names: str) -> Iterator[None]:
    """Run without the named paths for a while, in all threads."""
    earlier = {FAST_PATHS[name]: FAST_PATHS[name].enabled for name in names}
    try:
        for path in earlier:
            path.enabled = False
        yield
    finally:
        for path, enabled in earlier.items():
            path.enabled = enabled
