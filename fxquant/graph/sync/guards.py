"""Notices when a model no longer is what its graph was traced from.

The tracer lists what the forward read. The guards keep a fingerprint of each such value, the children of each
module and the options of each single operation, and are checked before every call.
"""

import copy
import enum
import functools
import sys
import types
from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.graph import cpython
from fxquant.graph.region import LITERALS, Reads
from fxquant.graph.user_code import CHILD_LISTINGS, GlobalPath, is_user_file
from fxquant.nn.layer_kinds import LAYER_CLASSES
from fxquant.utils.closures import captured
from fxquant.utils.modules import is_inserted, user_class

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MISSING, _FUNCTION = "<missing>", "<function>"
# A plan depends on these attributes, and on the ``__constants__`` of layers. Others are read only when a module runs.
_PLANNED_OPTIONS = (
    *("in_features", "out_features", "in_channels", "out_channels", "num_features", "groups"),
    *("kernel_size", "stride", "padding", "padding_mode", "dilation"),
    *("inplace", "min_val", "max_val", "mode", "return_indices"),
)
_OPTION_TYPES = (int, float, str, tuple, list)


class Guards:
    """Checks that what a trace read is unchanged, as are the children of ``parents`` and options of ``operations``."""

    def __init__(self, reads: Reads, parents: Iterable[nn.Module] = (), operations: Collection[nn.Module] = ()) -> None:
        self.reads, self.names = reads, frozenset(reads.names)
        counted = not self.names.isdisjoint(CHILD_LISTINGS)
        self.children = [
            (parent, _own_children(parent), counted or isinstance(parent, _CONTAINERS), len(parent._modules))
            for parent in parents
            if parent._modules or isinstance(parent, _CONTAINERS)
        ]
        covered = {(parent, name) for parent, children, *_ in self.children for name in children}
        self.attributes = [
            (module, name, self._attribute(module, name))
            for module, name in reads.attributes
            if (module, name) not in covered
        ]
        self.shapes = [(module, name, _shape(module, name)) for module, name in reads.shapes]
        # The tracer does not see ``type(self).scale``, so each attribute of a class that the code names is guarded.
        classes, names = set(map(user_class, reads.called)), self.names.difference(dir(nn.Module))
        paths = [*reads.settings, *((cls, name) for cls in classes for name in names if hasattr(cls, name))]
        self.settings = [(path, _fingerprint(_setting(path), self.names, 3, shared=True)) for path in paths]
        # torch.compile cannot inspect functions, and torch.export replaces some, so they check only the rest.
        self.data_attributes = [each for each in self.attributes if _FUNCTION not in repr(each[2])]
        data = [each for each in self.settings if isinstance(_setting(each[0]), (*LITERALS, dict, list, tuple))]
        self.data_settings = [each for each in data if _FUNCTION not in repr(each[1])]
        self.options = [(module, options) for module in operations if (options := _options(module))]
        self.norms = [module for module in operations if module._buffers.get("running_mean") is not None]
        self.taken: nn.Module | None = None  # A module that another region has planned since.

    def change(self) -> tuple[nn.Module | None, str] | None:
        """Return the first thing that differs now, as its module, if it has one, and its name."""
        if self.taken is not None:
            return self.taken, ""
        for parent, children, counted, count in self.children:
            present = parent._modules
            for name, child in children.items():
                if present.get(name) is not child:
                    return parent, name
            if counted and len(present) != count:
                return parent, "_modules"
        is_compiling = torch.compiler.is_compiling()
        for module, name, then in self.data_attributes if is_compiling else self.attributes:
            if self._attribute(module, name) != then:
                return module, name
        for module, name, shape in self.shapes:
            if _shape(module, name) != shape:
                return module, name
        for path, then in self.data_settings if is_compiling else self.settings:
            if _fingerprint(_setting(path), self.names, 3, shared=True) != then:
                return None, ".".join(str(getattr(each, "__name__", each)) for each in path)
        for module, options in self.options:
            if torch.compiler.is_dynamo_compiling() or not options.items() <= module.__dict__.items():
                for name, value in options.items():
                    if getattr(module, name) != value:
                        return module, name
        for module in self.norms:
            if "running_mean" in module._buffers and module._buffers["running_mean"] is None:
                return module, "running_mean"
        return None

    def hold_for_copy(self, module: nn.Module, shallow_copy: nn.Module) -> bool:
        """Return whether a shallow copy of ``module`` still has its attributes."""
        own = ((name, then) for each, name, then in self.attributes if each is module)
        return all(self._attribute(shallow_copy, name) == then for name, then in own)

    def _attribute(self, module: nn.Module, name: str) -> object:
        for registry in (module.__dict__, module._parameters, module._buffers, module._modules):
            if name in registry:
                value = registry[name]
                break
        else:
            value = getattr(user_class(module), name, _MISSING)
        # A graph fetches a module's tensors anew in every call.
        return "<tensor>" if isinstance(value, Tensor) else _fingerprint(value, self.names, 4)


def _own_children(parent: nn.Module) -> dict[str, nn.Module | None]:
    return {name: child for name, child in parent._modules.items() if not is_inserted(child)}


def _options(module: nn.Module) -> dict[str, object]:
    state = vars(module)
    declared = getattr(module, "__constants__", ()) if isinstance(module, LAYER_CLASSES) else ()
    names = (*_PLANNED_OPTIONS, *(name for name in declared if name != "output_padding"))  # No plan depends on that.
    return {name: copy.copy(state[name]) for name in names if isinstance(state.get(name), _OPTION_TYPES)}


def _shape(module: nn.Module, name: str) -> tuple[int, ...] | None:
    parameter = module._parameters.get(name)
    return None if parameter is None else tuple(parameter.shape)


def _setting(path: GlobalPath) -> object:
    """Return the value at a path that starts with an object, or with the name of a Python module."""
    value: object = sys.modules.get(path[0]) if isinstance(path[0], str) else path[0]
    for name in path[1:]:
        value = getattr(value, str(name), _MISSING)
    return value


@functools.lru_cache(maxsize=4096)
def _code_fingerprint(code: types.CodeType) -> object:
    constants = [_code_fingerprint(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    return cpython.compiled_form(code), constants


class _Identical:
    """Equals only a wrapper of the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and other.value is self.value


def _attributes_among(owner: object, names: frozenset[str]) -> list[object]:
    """Return the values of the attributes that ``owner`` holds under one of ``names``, or a private form of it."""
    own: Iterable[str] = owner.__dict__
    if torch.compiler.is_dynamo_compiling():  # In torch 2.11 it can look attributes up, but not list them.
        own = {each for name in names for each in (name, f"_{name}", f"__{name}") if each in owner.__dict__}
    return [owner.__dict__[name] for name in sorted(x for x in own if x in names or x.lstrip("_") in names)]


def _fingerprint(value: object, names: frozenset[str], depth: int, shared: bool = False) -> object:
    """Return what can be compared, copied and pickled in place of ``value``. Of an object, only ``names`` count.

    A copy of the model has copies of its guards, but the same functions and globals. In such ``shared`` values,
    modules and tensors cannot count by identity. No graph holds their contents.
    """
    if type(value) in LITERALS:
        return value if value == value else "<nan>"
    if isinstance(value, nn.Module | Tensor):
        if shared:
            return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else type(value).__name__
        return _Identical(value)
    if isinstance(value, types.MethodType):
        value = value.__func__
    if isinstance(value, types.FunctionType):
        code = value.__code__
        if not is_user_file(code.co_filename):  # torch.fx wraps global functions while any thread traces.
            wrapped = getattr(value, "__wrapped__", None)
            return _fingerprint(wrapped, names, depth) if wrapped else (_FUNCTION, value.__name__)
        held = captured(value) if depth and code.co_qualname in names else []
        return _FUNCTION, _code_fingerprint(code), [_fingerprint(each, names, depth - 1, True) for each in held]
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return value.__name__
    if isinstance(value, enum.Enum | torch.dtype | torch.device | np.generic | slice | range):
        return str(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    parts: Iterable[object] = ()
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, dict):
        parts = (*value, *value.values())
    elif isinstance(value, functools.partial):
        parts = (value.func, value.args, value.keywords)
    elif type(value).__dictoffset__:  # It has a __dict__.
        parts = _attributes_among(value, names)
        of_classes = (item for cls in type(value).__mro__[:-1] for item in _attributes_among(cls, names))
        parts += [item for item in of_classes if type(item) in LITERALS]
    else:
        parts = [getattr(value, name, _MISSING) for name in getattr(value, "__slots__", ()) if name in names]
    return type(value).__name__, [_fingerprint(each, names, depth - 1, shared) for each in parts] if depth else []
