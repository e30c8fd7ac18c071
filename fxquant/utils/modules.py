"""Copying modules, and adding behaviour to a module without taking away its class."""

import copy
import functools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_M = TypeVar("_M", bound=nn.Module)
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_STATE = frozenset(vars(nn.Module()))


def join(*parts: str) -> str:
    """A dotted name; the root's name is empty."""
    return ".".join(part for part in parts if part)


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_unwatched(module: nn.Module) -> bool:
    """Whether a call does no more than the forward of the module's class."""
    return not has_hooks(module) and "forward" not in vars(module)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes that are neither parameters, buffers, children nor torch's own bookkeeping."""
    return {name: value for name, value in vars(module).items() if name not in MODULE_STATE}


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and ``torch.compile`` wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def device_of(model: nn.Module) -> torch.device | None:
    tensor = next(model.parameters(), next(model.buffers(), None))
    return None if tensor is None else tensor.device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards every module is back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def copy_model(model: _M, share_parameters: bool = False) -> _M:
    """A deep copy that does not fail on what users keep on their modules.

    Computed tensors are detached. Hooks, and attributes that cannot be copied (locks, files), are shared.
    """
    modules = list(model.modules())
    known = {id(module) for module in modules}
    memo: dict[int, Any] = {id(p): p for p in model.parameters()} if share_parameters else {}
    for module in modules:
        for kind in CALL_HOOKS:
            hooks = getattr(module, kind).values()
            memo |= {id(hook): hook for hook in hooks if id(getattr(hook, "__self__", None)) not in known}
        for value in (*plain_attributes(module).values(), *module._buffers.values()):
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            memo |= {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    with torch.inference_mode(False):
        try:
            return copy.deepcopy(model, dict(memo))
        except Exception:
            stand_ins = {id(module): module for module in modules}
            for module in modules:
                for value in plain_attributes(module).values():
                    try:
                        copy.deepcopy(value, memo | stand_ins)
                    except Exception:
                        memo[id(value)] = value
            return copy.deepcopy(model, memo)


def is_inserted(module: nn.Module | None) -> bool:
    """Return whether preparing added a module to the user's."""
    return module is not None and "_inserted" in vars(module)


def own_modules(root: nn.Module, closed: Container[nn.Module] = ()) -> dict[str, nn.Module]:
    """Return the user's modules under ``root`` by path, leaving out what is inside the ``closed`` ones."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, path: str) -> None:
        if module not in found and not is_inserted(module):
            found[module] = path
            for name, child in () if module in closed else module._modules.items():
                if child is not None:
                    visit(child, join(path, name))

    visit(root, "")
    return {path: module for module, path in found.items()}


def user_class(module: nn.Module) -> type[nn.Module]:
    """Return the class of a module without what ``extend`` has added."""
    return getattr(type(module), "float_class", type(module))


def extend(module: nn.Module, mixin: type[_M], methods: tuple[str, ...] = ()) -> _M:
    """Put ``mixin`` in front of the class of ``module``, in place.

    The module keeps its attributes, methods and hooks, still passes ``isinstance`` for its class, and pickles.
    Calls of ``methods`` go through the mixin's ``run_method``.
    """
    _change_class(module, lambda base: _extended_class(mixin, base, methods))
    return module  # type: ignore[return-value]


def retract(module: nn.Module) -> None:
    """Undo ``extend``."""
    _change_class(module, lambda base: getattr(base, "float_class", base))


def _change_class(module: nn.Module, change: Callable[[type], type]) -> None:
    cls = type(module)
    if parametrize.is_parametrized(module):  # remove_parametrizations expects its own class to be the outermost.
        module.__class__ = type(cls)(cls.__name__, (change(cls.__bases__[0]),), dict(vars(cls)))
    else:
        module.__class__ = change(cls)


@functools.cache
def _extended_class(mixin: Any, base: Any, methods: tuple[str, ...]) -> type:
    original, extensions = getattr(base, "float_class", base), (*getattr(base, "_extensions", ()), (mixin, methods))

    # Libraries look at the name of a class and at the signature of its forward.
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    def method(name: str) -> Any:
        @functools.wraps(getattr(base, name))
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return mixin.run_method(self, name, *args, **kwargs)

        return call

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original, extensions), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "float_class": original, "_extensions": extensions}
    members |= {name: method(name) for name in methods}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    bases = (base,) if issubclass(base, mixin) else (mixin, base)
    return type(base)(base.__name__, bases, members | names)


def _blank(cls: type, extensions: tuple[tuple[type, tuple[str, ...]], ...]) -> Any:
    for mixin, methods in extensions:
        cls = _extended_class(mixin, cls, methods)
    return object.__new__(cls)
