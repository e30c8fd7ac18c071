"""How to make a tensor again from what other operations keep for the backward pass anyway.

An operation that reads the tensor can then keep those ingredients in its place, at no cost in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    ingredients: tuple[Any, ...]  # Tensors, None, and recipes for tensors.


_SMALL = 1 << 17  # Making fewer elements than this again costs more in calls than the memory is worth.
_RECIPES = WeakIdKeyDictionary()


def is_worth_remaking(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (x.requires_grad and x.is_cpu and torch.is_grad_enabled()):
        return False
    return x.numel() >= _SMALL and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def with_recipe(result: Tensor, make: Callable[..., Tensor], *ingredients: Any) -> Tensor:
    if is_worth_remaking(result):
        _RECIPES[result] = result._version, Recipe(make, ingredients)
    return result


def recipe_of(x: Tensor | None) -> Recipe | None:
    """None if there is none, or if ``x`` has been written to since."""
    if x is None or not is_worth_remaking(x):
        return None
    version, recipe = _RECIPES.get(x, (None, None))
    return recipe if version == x._version else None
