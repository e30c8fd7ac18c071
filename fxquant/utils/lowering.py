"""The seam between reference code and its fast forms in ``accel/``, and the switches that govern those.

Reference code marks a function or method as ``@lowerable``. A file in ``accel/`` attaches a fast form to it with
``@lowers``, together with the condition under which that form is taken. No reference code imports ``accel/``: it is
loaded here, by name, when a lowerable function is first called.
"""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fxquant.errors import unknown

_KERNEL_MODES = ("auto", "compiled", "eager")

acceleration = True  # Set it by ``set_acceleration``.
kernel_mode = "auto"  # Set it by ``set_kernel_mode``.


def set_acceleration(enabled: bool) -> None:
    """Turn all fast paths on, as they are by default, or off. Without them every model runs as plain torch."""
    global acceleration
    acceleration = bool(enabled)


@contextmanager
def unaccelerated() -> Iterator[None]:
    """Run models as plain torch, for code that has to see each of their operations."""
    before = acceleration
    set_acceleration(False)
    try:
        yield
    finally:
        set_acceleration(before)


def is_accelerated() -> bool:
    """Return whether a model is to run its lowered graphs. An export always traces the planned ones."""
    return acceleration and not (torch.compiler.is_exporting() or torch.jit.is_tracing())


def set_kernel_mode(mode: str) -> None:
    """Choose "auto" (compile in long jobs), "compiled" (compile at first use) or "eager" (never compile)."""
    global kernel_mode
    if mode not in _KERNEL_MODES:
        raise unknown("kernel mode", mode, _KERNEL_MODES)
    kernel_mode = mode


set_kernel_mode(os.environ.get("FXQUANT_KERNELS", "auto"))


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run the kernels eagerly. A backward pass is otherwise taken as a sign of training, which repays compiling."""
    global kernel_mode
    before, kernel_mode = kernel_mode, "eager"
    try:
        yield
    finally:
        kernel_mode = before


@functools.cache
def _load_fast_paths() -> None:
    importlib.import_module("fxquant.accel")


def lowerable[**P, R](reference: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that a call takes the first of its fast forms whose condition holds.

    ``torch.compile``, ``torch.export`` and ``torch.jit.trace`` see the function itself.
    """
    lowerings: list[tuple[Callable[P, bool] | None, Callable[P, R]]] = []

    @functools.wraps(reference)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            _load_fast_paths()
            for condition, fast in lowerings:
                if condition is None or condition(*args, **kwargs):
                    return fast(*args, **kwargs)
        return reference(*args, **kwargs)

    vars(call)["lowerings"] = lowerings
    return call


def lowers[Fast: Callable[..., object]](
    function: Callable[..., object], when: Callable[..., bool] | None
) -> Callable[[Fast], Fast]:
    """Decorate a fast form of a lowerable ``function``. Both it and ``when`` take that function's arguments."""

    def attach(fast: Fast) -> Fast:
        vars(function)["lowerings"].append((when, fast))
        return fast

    return attach


def reference_of[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return a lowerable function as it was written, for a fast form that builds on it."""
    return vars(function)["__wrapped__"]


@lowerable
def expect_hidden_writes() -> None:
    """Tell the fast paths that user code may write to tensors in a way that their versions do not show."""
