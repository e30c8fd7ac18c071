"""Recomputing a tensor in the backward pass, from tensors that other operations save for it anyway.

The operation that makes a tensor notes how with ``recomputable``. An autograd function that reads the tensor asks for
a ``stand_in``, and saves the inputs of the recomputation in its place, at no cost in memory.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxquant.fake_quantize.rounding import Context

MIN_ELEMENTS = 1 << 17  # Recomputing fewer elements than this costs more in calls than the memory is worth.
_RECOMPUTATIONS = WeakIdKeyDictionary()


class Recomputation(NamedTuple):
    function: Callable[..., Tensor]
    inputs: "tuple[Tensor | Recomputation | None, ...]"


class StandIn(NamedTuple):
    """What an autograd function saves in place of a tensor."""

    recomputation: Recomputation
    link: Tensor  # Zeros in no memory. Added to the recomputed tensor, they connect it for second derivatives.


class SavingContext[State](Context[State], Protocol):
    """The ``ctx`` of an autograd function that uses ``save`` and ``restore``."""

    saved_items: list[StandIn | None]  # Without their tensors, which autograd holds.


def is_large_float(x: Tensor) -> bool:
    """Return whether autograd is recording, and a tensor like ``x`` would be worth recomputing."""
    if not (torch.is_grad_enabled() and x.is_cpu) or torch.compiler.is_compiling():
        return False
    return x.numel() >= MIN_ELEMENTS and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def recomputable(result: Tensor, function: Callable[..., Tensor], *inputs: Tensor | Recomputation | None) -> Tensor:
    """Note that ``function(*inputs)`` gives ``result`` again, and return ``result``."""
    if result.requires_grad and is_large_float(result):
        _RECOMPUTATIONS[result] = result._version, Recomputation(function, inputs)
    return result


def recomputation_of(x: Tensor | None) -> Recomputation | None:
    """Return how to recompute ``x``, or None if that is not known or ``x`` has been written to since."""
    if x is None or not (x.requires_grad and is_large_float(x)):
        return None
    version, recomputation = _RECOMPUTATIONS.get(x, (None, None))
    return recomputation if version == x._version else None


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


class StraightThrough(torch.autograd.Function):
    """Returns a result that was computed outside autograd, and passes its gradient to ``x``."""

    @staticmethod
    def forward(ctx: object, x: Tensor, result: tuple[Tensor]) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def stand_in(x: Tensor | None, recomputation: Recomputation | None = None) -> StandIn | None:
    """Return what an autograd function may save in place of ``x``. Call this before that function, not inside it."""
    if x is None or (recomputation := recomputation or recomputation_of(x)) is None:
        return None
    return StandIn(recomputation, StraightThrough.apply(x, (_zero(x.dtype, x.device).expand(x.shape),)))


def save[State](ctx: SavingContext[State], *items: Tensor | StandIn | None) -> None:
    """Do what ``ctx.save_for_backward`` does, for tensors and stand-ins."""
    tensors: list[Tensor | None] = []
    ctx.saved_items = []
    for item in items:
        if isinstance(item, StandIn):
            ctx.saved_items.append(StandIn(_move_tensors(item.recomputation, tensors), item.link))
        else:
            ctx.saved_items.append(None)
            tensors.append(item)
    ctx.save_for_backward(*tensors)


def _move_tensors(recomputation: Recomputation, tensors: list[Tensor | None]) -> Recomputation:
    """Append the inputs of a recomputation to ``tensors``, and return it with None in their place."""
    inputs: list[Recomputation | None] = []
    for each in recomputation.inputs:
        if isinstance(each, Recomputation):
            inputs.append(_move_tensors(each, tensors))
        else:
            inputs.append(None)
            tensors.append(each)
    return Recomputation(recomputation.function, tuple(inputs))


def restore[State](ctx: SavingContext[State]) -> list[Tensor]:
    """Return the items that ``save`` was given, with each stand-in recomputed."""
    saved, results = iter(ctx.saved_tensors), []
    for item in ctx.saved_items:
        if item is None:
            results.append(next(saved))
            continue
        with torch.no_grad():
            tensor = _recompute(item.recomputation, saved)
        results.append(tensor + item.link if torch.is_grad_enabled() else tensor)
    return results


def _recompute(recomputation: Recomputation, saved: Iterator[Tensor]) -> Tensor:
    inputs = [
        _recompute(each, saved) if isinstance(each, Recomputation) else next(saved) for each in recomputation.inputs
    ]
    return recomputation.function(*inputs)


def gradients_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Run ``function`` again with autograd, and return a gradient or None for each of ``needed``."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that no gradient reaches one input through another.
        aliases = [
            each if each is None or not wanted else each.view_as(each) if nested else each.detach().requires_grad_()
            for each, wanted in zip(inputs, needed, strict=False)
        ]
        y = function(*aliases)
    sources = [each for each in itertools.compress(aliases, needed) if each is not None]
    found = iter(torch.autograd.grad(y, sources, grad, create_graph=nested))
    return tuple(next(found) if wanted else None for wanted in needed)
