"""What an autograd function keeps for its backward pass: tensors, or recipes in their place."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.accel.recipes import Recipe, recipe_of

_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")


class _Tie(torch.autograd.Function):
    """Zeros that take no memory and pass their gradient to the given tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _ZERO.expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class StandIn(NamedTuple):
    recipe: Recipe
    tie: Tensor  # Gives the remade tensor its place in the graph, for second derivatives.


def stand_in(x: Tensor | None, recipe: Recipe | None = None) -> StandIn | None:
    """What an autograd function may keep in place of ``x``. Call it before the function."""
    recipe = recipe or recipe_of(x)
    return None if recipe is None else StandIn(recipe, _Tie.apply(x))


def keep(ctx: Any, *items: Tensor | StandIn | None) -> None:
    """``ctx.save_for_backward``, which also takes stand-ins."""
    tensors: list[Tensor | None] = []
    pairs = (each if isinstance(each, StandIn) else (each, None) for each in items)
    ctx.outlines = [(_outline(item, tensors), tie) for item, tie in pairs]
    ctx.save_for_backward(*tensors)


def _outline(item: Any, tensors: list[Tensor | None]) -> Any:
    """A recipe without its tensors, which are added to the list."""
    if isinstance(item, Recipe):
        return item.make, [_outline(each, tensors) for each in item.ingredients]
    tensors.append(item)
    return None


def kept(ctx: Any) -> list[Any]:
    """The tensors that ``keep`` was given, made again where it was given a stand-in."""
    saved, results = iter(ctx.saved_tensors), []
    for outline, tie in ctx.outlines:
        if outline is None:
            results.append(next(saved))
            continue
        with torch.no_grad():
            made = _made(outline, saved)
        results.append(made + tie if torch.is_grad_enabled() else made)
    return results


def _made(outline: Any, saved: Any) -> Any:
    return next(saved) if outline is None else outline[0](*[_made(each, saved) for each in outline[1]])


def gradients_of(function: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad: Tensor) -> Any:
    """A backward pass that runs ``function`` again. It gives a gradient or None for each of ``needed``."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that no gradient reaches one input through another.
        inputs = [
            each if not wanted else each.view_as(each) if nested else each.detach().requires_grad_()
            for each, wanted in zip(inputs, needed, strict=False)
        ]
        y = function(*inputs)
    found = iter(torch.autograd.grad(y, list(itertools.compress(inputs, needed)), grad, create_graph=nested))
    return tuple(next(found) if wanted else None for wanted in needed)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *inputs, (ctx.function, stand_ins) = args
        keep(ctx, *(remade or each for remade, each in zip(stand_ins, inputs, strict=True)))
        return ctx.function(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return gradients_of(ctx.function, kept(ctx), ctx.needs_input_grad, grad)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """``function(*inputs)``, keeping only the inputs, or their recipes, for the backward pass."""
    return _Recomputed.apply(*inputs, (function, [stand_in(each) for each in inputs]))
