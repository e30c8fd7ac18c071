"""Tells a model's own code from that of torch, fxquant and the standard library."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType

import torch

TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]
_FXQUANT_FOLDER = str(Path(__file__).parent.parent / "_")[:-1]
_PYTHON_FOLDER = str(Path(inspect.__file__).parent / "_")[:-1]
GRAPH_CODE = "<eval_with_key>"  # The start of the file name that torch.fx gives to the code of a graph.
CHILD_LISTINGS = frozenset({"children", "named_children", "_modules"})


@functools.cache
def is_user_file(filename: str) -> bool:
    """Return whether the code in this file can be part of a model."""
    standard_library = filename.startswith(_PYTHON_FOLDER) and "-packages" not in filename
    return not standard_library and not filename.startswith((TORCH_FOLDER, _FXQUANT_FOLDER, "<frozen", GRAPH_CODE))


def user_code(function: Callable[..., object] | None) -> CodeType | None:
    """Return the code under the decorators of a function, or None if it is not the user's."""
    code = inspect.unwrap(function).__code__ if inspect.isfunction(function) else None
    return code if code and is_user_file(code.co_filename) else None


def reachable_code(cls: type, method: str) -> Iterator[CodeType]:
    """Yield the code of a method, of the functions nested in it, and of the methods that it names."""
    seen, pending = {method}, [user_code(inspect.getattr_static(cls, method, None))]
    while pending:
        if code := pending.pop():
            yield code
            pending += [each for each in code.co_consts if isinstance(each, CodeType)]
            pending += [user_code(inspect.getattr_static(cls, name, None)) for name in set(code.co_names) - seen]
            seen.update(code.co_names)


def names_used(cls: type, method: str) -> set[str]:
    """Return the attribute names, variable names and strings in the code that a method can reach."""
    return {
        name
        for code in reachable_code(cls, method)
        for name in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_consts)
        if isinstance(name, str)
    }


class _Globals:
    """The globals of code that is not in ``sys.modules``, as attributes. A copy of a model shares them."""

    def __init__(self, scope: dict[str, object]) -> None:
        self.__dict__ = scope

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Globals) and other.__dict__ is self.__dict__

    def __hash__(self) -> int:
        return id(self.__dict__)

    def __deepcopy__(self, memo: dict[int, object]) -> "_Globals":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _Globals, ({"__name__": ""},)  # An unpickled guard then sees a change, and the code is traced again.


# A module's name or an object, and then the names of the attributes that lead to a value.
type GlobalPath = tuple[object, ...]


def owner_of_globals(scope: dict[str, object]) -> str | _Globals:
    """Return the name of the module that has these globals, or else an object that has them as attributes."""
    name = str(scope.get("__name__"))
    return name if getattr(sys.modules.get(name), "__dict__", None) is scope else _Globals(scope)
