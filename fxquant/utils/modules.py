"""Copying modules, and adding behaviour to a module without taking away its class."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_M = TypeVar("_M", bound=nn.Module)
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_STATE = frozenset(vars(nn.Module()))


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
    return {name: value for name, value in vars(module).items() if name not in _MODULE_STATE}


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
        for kind in _CALL_HOOKS:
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


def extend(module: nn.Module, mixin: type[_M], methods: tuple[str, ...] = ()) -> _M:
    """Put ``mixin`` in front of the class of ``module``, in place.

    The module keeps its attributes, methods and hooks, still passes ``isinstance`` for its class, and pickles.
    Calls of ``methods`` go through the mixin's ``call_method``.
    """
    module.__class__ = _extended_class(mixin, type(module), methods)  # type: ignore[arg-type]
    return module  # type: ignore[return-value]


@functools.cache
def _extended_class(mixin: Any, base: Any, methods: tuple[str, ...]) -> type:
    # Libraries look at the name of a class and at the signature of its forward.
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (mixin, base, methods), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "float_class": base, "__doc__": base.__doc__}
    members |= {name: functools.partialmethod(mixin.call_method, name) for name in methods}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (mixin, base), members | names)


def _blank(mixin: type, base: type, methods: tuple[str, ...]) -> Any:
    return object.__new__(_extended_class(mixin, base, methods))
