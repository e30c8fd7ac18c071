"""Recognizes what a forward may consult besides its arguments and its module: random generators and torch's modes.

A graph would keep the answer that it got while it was traced, so such a forward stays Python.
"""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy.random
import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fxquant.graph.proxy import Untraceable
from fxquant.graph.region import is_random

_DRAWS = "it draws random numbers"
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_MODES = {
    torch: "is_grad_enabled is_inference_mode_enabled is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype "
    "get_autocast_cpu_dtype get_autocast_gpu_dtype are_deterministic_algorithms_enabled",
    torch.distributed: "is_initialized get_rank get_world_size",
}
_REASONS = {id(each): _DRAWS for each in (random, numpy.random, secrets)} | {
    id(getattr(space, name)): f"it asks {space.__name__}.{name}()"
    for space, names in _MODES.items()
    for name in names.split()
    if hasattr(space, name)
}
_SHARED = tuple(each.__self__ for each in (random.random, numpy.random.rand))  # type: ignore[attr-defined]
_keeps_answers = ContextVar("keeps_answers", default=False)


@contextmanager
def keeping_answers() -> Iterator[None]:
    """Trace as the release of format 1 did, which refused only a draw from a global generator."""
    token = _keeps_answers.set(True)
    try:
        yield
    finally:
        _keeps_answers.reset(token)


def is_ambient(reason: str) -> bool:
    """Return whether an obstacle is one of those that this module finds."""
    return reason in _REASONS.values()


def refuse_ambient(value: object) -> None:
    """Raise ``Untraceable`` if ``value`` is a source of random numbers, or tells which mode torch is in."""
    if id(value) in _REASONS and not _keeps_answers.get():
        raise Untraceable(_REASONS[id(value)])
    owner = value.__self__ if hasattr(type(value), "__self__") else value  # type: ignore[attr-defined]
    if issubclass(type(owner), _GENERATORS) and (not _keeps_answers.get() or id(owner) in map(id, _SHARED)):
        raise Untraceable(_DRAWS)


class NoDraws(TorchFunctionMode):
    """Refuses a draw from torch's generators that would happen now, and so would not become a node."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        draws = is_random(name) or "dropout" in name
        if _keeps_answers.get():
            draws = is_random(name) and (kwargs or {}).get("generator") is None
        if draws and not any(isinstance(each, fx.Proxy) for each in pytree.tree_leaves((args, kwargs))):
            raise Untraceable(_DRAWS)
        return func(*args, **(kwargs or {}))
