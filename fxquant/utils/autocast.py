"""Keeps fitting and measuring out of the caller's autocast, whose rounding can be coarser than the errors at stake."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from fxquant.utils.cuda import without_tf32
from fxquant.utils.trees import float_tensors

Autocast = tuple[tuple[str, torch.dtype], ...]  # The types of device for which autocast is on, each with its dtype.
_suspended: ContextVar[Autocast] = ContextVar("suspended", default=())


def current_autocast() -> Autocast:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices)


@contextmanager
def autocasting(state: Autocast, enabled: bool = True) -> Iterator[None]:
    """Switch autocast for the devices of ``state``. It has no cache, which would keep weights that fitting changes."""
    with ExitStack() as stack:
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


def outside_autocast[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that it runs with autocast off, and on a GPU with TF32 off."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = _suspended.set((state := current_autocast()) or _suspended.get())
        try:
            with autocasting(state, enabled=False), without_tf32():
                return function(*args, **kwargs)
        finally:
            _suspended.reset(token)

    return call


def needed_autocast(model: nn.Module, data: object) -> Autocast:
    """Return the autocast that ``outside_autocast`` has switched off, if the data and parameters differ in type."""
    state = _suspended.get()
    return state if state and len({each.dtype for each in (*float_tensors(data), *model.parameters())}) > 1 else ()
