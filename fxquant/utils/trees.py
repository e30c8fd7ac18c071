"""The one walk over nested inputs and outputs, and the one user of torch's pytree.

It opens whatever is registered with pytree. Users' dataclasses and mappings rarely are, so it opens those too.
With ``objects``, it opens any other object that holds tensors by its attributes, such as a cache of keys and values.
"""

import copy
import dataclasses
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


class _Container(NamedTuple):
    """One level of nesting. A key is an int for a position, and a string for a name."""

    keys: Sequence[int | str]
    items: Sequence[object]
    rebuild: Callable[[list[object]], object]


def _open(value: object, objects: bool) -> _Container | None:
    """Return the items that ``value`` holds directly, or None if it is a leaf."""
    if isinstance(value, Tensor | type):
        return None
    if not pytree.tree_is_leaf(value):
        return _open_registered(value)
    if isinstance(value, Mapping):
        return _Container([str(key) for key in value], list(value.values()), functools.partial(_mapping_like, value))
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names = list(dict.fromkeys([*fields, *getattr(value, "__dict__", ())]))
        items = [getattr(value, name) for name in names]
        return _Container(names, items, functools.partial(_dataclass_like, value, names))
    if isinstance(value, list | tuple):
        return _Container(range(len(value)), value, type(value))
    if objects and getattr(value, "__dict__", None) and not inspect.isroutine(value) and holds(value, Tensor):
        names = list(vars(value))
        return _Container(names, list(vars(value).values()), functools.partial(_dataclass_like, value, names))
    return None


def children(value: object) -> dict[int | str, object] | None:
    """Return the items that ``value`` holds directly, by position or name, or None if it is no container."""
    container = _open(value, False)
    return None if container is None else dict(zip(container.keys, container.items, strict=True))


def holds(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Return whether ``value`` is or refers to an instance of ``kinds``. Classes and modules are not searched."""
    pending, seen = [value], set()
    while pending:
        if isinstance(each := pending.pop(), kinds):
            return True
        if id(each) not in seen and not isinstance(each, type | types.ModuleType | nn.Module | types.FrameType):
            seen.add(id(each))
            if isinstance(each, types.FunctionType):  # Its globals are not its own.
                pending += [each.__closure__, each.__defaults__]
            else:
                pending += gc.get_referents(each)
    return False


def _open_registered(value: object) -> _Container:
    """Open one level. ``tree_flatten`` would leave the items in a reference cycle, and so keep their memory."""
    node = pytree.SUPPORTED_NODES[pytree._get_node_type(value)]
    items, context = node.flatten_fn(value)
    keys: Sequence[int | str] = range(len(items))
    if node.flatten_with_keys_fn is not None:
        keys = [
            key.idx if isinstance(key, pytree.SequenceKey) else str(getattr(key, "name", getattr(key, "key", key)))
            for key, _ in node.flatten_with_keys_fn(value)[0]
        ]
    return _Container(keys, items, lambda new: node.unflatten_fn(new, context))


def _mapping_like(mapping: Mapping[object, object], items: list[object]) -> object:
    content = dict(zip(mapping, items, strict=True))
    shared = {id(old): new for old, new in zip(mapping.values(), items, strict=True) if not isinstance(old, str | int)}
    try:
        twin = copy.deepcopy(mapping, shared)  # A shallow copy of a wrapped dict would write into the original.
    except (TypeError, KeyError):
        twin = None
    if not isinstance(twin, MutableMapping):
        return type(mapping)(content)  # type: ignore[call-arg]
    for key, item in content.items():
        twin[key] = item
    return twin


def _dataclass_like(instance: object, names: list[str], items: list[object]) -> object:
    twin = copy.copy(instance)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(twin, name, item)  # It may be frozen.
    return twin


def leaves_in(value: object, name: str, objects: bool = False) -> Iterator[tuple[str, object]]:
    """Yield everything in ``value`` that is not a container, named by ``name`` and the keys that lead to it."""
    container = _open(value, objects)
    if container is None:
        yield name, value
        return
    for key, item in zip(container.keys, container.items, strict=True):
        yield from leaves_in(item, f"{name or 'output'}_{key}" if name or isinstance(key, int) else key, objects)


def map_leaves(function: Callable[[object], object], value: object, objects: bool = False) -> Any:
    """Return new containers of the same types, with ``function`` applied in the order of ``leaves_in``."""
    container = _open(value, objects)
    if container is None:
        return function(value)
    return container.rebuild([map_leaves(function, item, objects) for item in container.items])


def tensors_in(value: object, name: str, objects: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in ``value``, named by ``name`` and the keys that lead to them."""
    return ((path, leaf) for path, leaf in leaves_in(value, name, objects) if isinstance(leaf, Tensor))


def map_tensors(function: Callable[[Tensor], object], value: object) -> Any:
    """Return new containers of the same types, with ``function`` applied in the order of ``tensors_in``."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def to_device(value: Any, device: torch.device | None) -> Any:
    """Return ``value`` with its arrays as tensors, and with all its tensors on ``device`` if that is given."""
    if pytree.tree_any_only(np.ndarray, lambda _: True, value):
        value = pytree.tree_map_only(np.ndarray, torch.as_tensor, value)
    if device is None or all(x.device == device for _, x in tensors_in(value, "")):
        return value
    return map_tensors(lambda x: x.to(device), value)


def named_tensors(value: object, name: str = "", objects: bool = False) -> dict[str, Tensor]:
    """Return ``tensors_in`` as a dict. Where two paths spell the same name, the later one gets an underscore."""
    found: dict[str, Tensor] = {}
    for path, tensor in tensors_in(value, name, objects):
        while path in found:
            path += "_"
        found[path] = tensor
    return found


def named_outputs(result: object, objects: bool = False) -> dict[str, Tensor]:
    """Return a model's outputs under the names that they have in an export. Those inside ``objects`` come last."""
    name = "output" if isinstance(result, Tensor) else ""
    return named_tensors(result, name) | (named_tensors(result, name, objects) if objects else {})


def float_tensors(value: object) -> list[Tensor]:
    """Return the float tensors in ``value`` that are not empty."""
    return [tensor for _, tensor in tensors_in(value, "") if tensor.is_floating_point() and tensor.numel()]
