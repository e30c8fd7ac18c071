"""Points hooks and other functions at the copies of what they refer to, which ``copy.deepcopy`` does not do."""

import functools
import types
from typing import Any


def rebound(value: object, copies: dict[int, object]) -> object:
    """Return ``value`` with each object that it is bound to or closes over replaced by its entry in ``copies``.

    ``copies`` is the memo of a deep copy. What refers to nothing in it is returned as it is.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        parts = captured(value)
    else:
        return value
    copies[id(value)] = value  # A function may refer to itself.
    new: list[Any] = [rebound(each, copies) for each in parts]
    del copies[id(value)]
    if all(mine is theirs for mine, theirs in zip(new, parts, strict=True)):
        return value
    if isinstance(value, types.MethodType):
        return types.MethodType(*new)
    if isinstance(value, functools.partial):
        count = 1 + len(value.args)
        result: object = functools.partial(new[0], *new[1:count], **dict(zip(value.keywords, new[count:], strict=True)))
    else:
        items = iter(new)
        defaults = tuple(next(items) for _ in value.__defaults__ or ())
        keywords = {name: next(items) for name in value.__kwdefaults__ or ()}
        pairs = zip(value.__closure__ or (), items, strict=True)
        cells = tuple(cell if each is _content(cell) else types.CellType(each) for cell, each in pairs)
        result = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        result.__kwdefaults__, result.__qualname__ = keywords or None, value.__qualname__
    vars(result).update(vars(value))
    return result


def captured(function: types.FunctionType) -> list[object]:
    """Return a function's defaults, its keyword-only defaults, and then the values that it closes over."""
    keywords = function.__kwdefaults__ or {}
    return [*(function.__defaults__ or ()), *keywords.values(), *map(_content, function.__closure__ or ())]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
