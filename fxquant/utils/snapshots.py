"""Copies of whatever users put into a batch or keep on a module, which later changes to the original do not reach."""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.utils.trees import leaves_in, map_leaves

_DEPTH = 4  # How many levels of plain objects to look into, such as a cache that holds a list of layers.


def snapshot[T](value: T) -> T:
    """Return a deep copy. Modules, parameters, functions and what cannot be copied are shared.

    A tensor that occurs twice is still one tensor. A view is copied without the rest of its storage.
    """
    memo: dict[int, object] = {}
    for part in _parts(value):
        if callable(part) or isinstance(part, nn.Parameter):
            memo[id(part)] = part
        elif isinstance(part, Tensor) and id(part) not in memo:
            memo[id(part)] = part.detach().clone()

    def copied(leaf: object) -> object:
        try:
            return copy.deepcopy(leaf, memo)
        except Exception:  # A lock or an open file.
            memo[id(leaf)] = leaf
            return leaf

    try:
        return copy.deepcopy(value, dict(memo))
    except Exception:
        return map_leaves(copied, value)


def size_of(value: object) -> int:
    """Return the bytes of the tensors and arrays in ``value``."""
    return sum(each.nbytes for each in _parts(value) if isinstance(each, np.ndarray) or _is_dense(each))  # type: ignore[attr-defined]


def is_same(value: object, copied: object) -> bool:
    """Return whether ``value`` still holds what its snapshot does."""
    if value is copied:
        return True
    now, then = list(_parts(value)), list(_parts(copied))
    return type(value) is type(copied) and len(now) == len(then) and all(map(_is_same_part, now, then))


def _is_same_part(now: object, then: object) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return now.device == then.device and (not _is_dense(now) or torch.equal(now, then))
    if isinstance(now, torch.Generator) and isinstance(then, torch.Generator):
        return torch.equal(now.get_state(), then.get_state())
    if isinstance(now, np.ndarray | np.generic | int | float | str):
        return np.array_equal(now, then)  # type: ignore[arg-type]
    return True


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested and not value.is_meta


def _parts(value: object, depth: int = _DEPTH) -> Iterator[object]:
    """Yield the leaves of ``value``, and those of the attributes of the plain objects among them."""
    for _, leaf in leaves_in(value, ""):
        yield leaf
        if depth and not isinstance(leaf, Tensor) and not callable(leaf):
            attributes = getattr(leaf, "__dict__", None)
            yield from _parts(attributes, depth - 1) if isinstance(attributes, Mapping) else ()
