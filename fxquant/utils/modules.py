"""Inspects and copies modules, and adds behaviour to a module without taking away its class."""

import copy
import functools
import importlib
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fxquant.utils.closures import rebound
from fxquant.utils.exporters import call_exported, is_newly_exported
from fxquant.utils.hugging_face import connect_saving
from fxquant.utils.own_fusion import fusion_overrides

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_STATE = frozenset(vars(nn.Module()))
PREPARATION = "_fxquant_preparation"  # The attribute that makes a module a prepared model.


def join(*parts: str) -> str:
    """Return the dotted name made of the parts that are not empty."""
    return ".".join(part for part in parts if part)


def has_hooks(module: nn.Module) -> bool:
    """Return whether a module has a forward or backward hook of its own."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


@contextmanager
def hooks_set_aside(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Take the hooks off ``modules`` for a while."""
    kept = [(module, {kind: vars(module)[kind] for kind in CALL_HOOKS}) for module in modules]
    try:
        for module, hooks in kept:
            vars(module).update({kind: type(each)() for kind, each in hooks.items()})
        yield
    finally:
        for module, hooks in kept:
            vars(module).update(hooks)


def has_replaced_forward(module: nn.Module) -> bool:
    """Return whether the user has set ``forward`` on the instance, before or after preparing."""
    return "forward" in vars(module) or "_own_forward" in vars(module)


def uncompiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return ``function`` in a form that torch.compile calls without tracing it."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def plain_attributes(module: nn.Module) -> dict[str, object]:
    """Return the attributes that are neither parameters, buffers, children nor torch's own bookkeeping."""
    return {name: value for name, value in vars(module).items() if name not in MODULE_STATE}


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside DataParallel, DistributedDataParallel and ``torch.compile`` wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def device_of(model: nn.Module) -> torch.device | None:
    """Return the device of a model's first parameter or buffer, if it has one."""

    def tensors(module: nn.Module, registry: str) -> Iterator[Tensor]:  # A traced model lists all its modules at once.
        yield from (each for each in getattr(module, registry).values() if each is not None)
        for child in module.children():
            yield from tensors(child, registry)

    return next((each.device for kind in ("_parameters", "_buffers") for each in tensors(model, kind)), None)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode without gradients, and afterwards put every module back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def copy_model[M: nn.Module](
    model: M, share_parameters: bool = False, replacing: Mapping[int, object] | None = None
) -> M:
    """Return a deep copy, whatever users keep on their modules.

    Computed tensors are detached, and attributes that cannot be copied (locks, files) are shared. Hooks and functions
    in attributes refer to the copy where they referred to the model, and share all else. ``replacing`` says, by
    the ids of objects, what the copy is to have in their places.
    """
    modules = list(model.modules())
    values = [value for module in modules for value in plain_attributes(module).values()]
    hooks = [hook for module in modules for kind in CALL_HOOKS for hook in getattr(module, kind).values()]
    shared = {id(hook) for hook in hooks} - {id(each) for each in (*modules, *values)}
    memo: dict[int, object] = {id(p): p for p in model.parameters()} if share_parameters else {}
    memo |= {id(hook): hook for hook in hooks if id(hook) in shared}
    memo |= replacing or {}
    for value in (*values, *(buffer for module in modules for buffer in module._buffers.values())):
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        memo |= {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    with torch.inference_mode(False):
        try:
            result = copy.deepcopy(model, copies := dict(memo))
        except Exception:
            stand_ins = {id(module): module for module in modules}
            for value in values:
                try:
                    copy.deepcopy(value, memo | stand_ins)
                except Exception:
                    memo[id(value)] = value
            result = copy.deepcopy(model, copies := memo)
    for key in shared:
        del copies[key]
    modes = {path: module.training for path, module in model.named_modules()}
    for path, module in result.named_modules():
        module.training = modes.get(path, module.training)  # The __deepcopy__ of some classes forgets it.
        for functions in (vars(module), *(getattr(module, kind) for kind in CALL_HOOKS)):
            functions.update({key: rebound(each, copies) for key, each in functions.items() if _is_function(each)})
    return result


def _is_function(value: object) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial)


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


def extend[M: nn.Module](module: nn.Module, mixin: type[M], methods: tuple[str, ...] = ()) -> M:
    """Put ``mixin`` in front of the class of ``module``, in place.

    The module keeps its attributes, methods and hooks, still passes ``isinstance`` for its class, and pickles.
    Calls of ``methods`` go through the mixin's ``run_method``.
    """
    _change_class(module, lambda base: _extended_class(mixin, base, methods))  # type: ignore[arg-type]
    return module  # type: ignore[return-value]


def retract(module: nn.Module) -> None:
    """Undo ``extend``."""
    _change_class(module, lambda base: getattr(base, "float_class", base))


def _change_class(module: nn.Module, change: Callable[[type], type]) -> None:
    cls: Any = type(module)
    if parametrize.is_parametrized(module):  # remove_parametrizations expects its own class to be the outermost.
        module.__class__ = type(cls)(cls.__name__, (change(cls.__bases__[0]),), dict(vars(cls)))
    else:
        module.__class__ = change(cls)


@functools.cache
def _extended_class(mixin: Any, base: Any, methods: tuple[str, ...]) -> type:
    original, extensions = getattr(base, "float_class", base), (*getattr(base, "_extensions", ()), (mixin, methods))
    connect_saving(original)

    # Libraries inspect the name of a class and at the signature of its forward.
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        if is_newly_exported():
            return call_exported(self, forward, self, *args, **kwargs)
        # A patch of the module's forward may hold on to this function after ``retract``.
        return (mixin if isinstance(self, mixin) else original).forward(self, *args, **kwargs)

    def method(name: str) -> Callable[..., object]:
        @functools.wraps(getattr(base, name))
        def call(self: nn.Module, *args: object, **kwargs: object) -> object:
            if is_newly_exported():
                return call_exported(self, call, self, *args, **kwargs)
            return mixin.run_method(self, name, *args, **kwargs)

        return call

    def construct(self: nn.Module, *args: object, **kwargs: object) -> None:
        """Give a module of the user's class to code that calls ``type(module)(...)``, as slicing a Sequential does."""
        self.__class__ = original
        self.__init__(*args, **kwargs)  # type: ignore[misc]

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _as_checkpoint(self) or (_blank, (original, extensions), self.__getstate__())

    members = {"forward": forward, "__reduce_ex__": reduce, "float_class": original, "_extensions": extensions}
    for name, copier in (("__copy__", _shallow_copy), ("__deepcopy__", _deep_copy)):  # Else they would pickle.
        members |= {} if getattr(mixin, name, getattr(base, name, None)) else {name: copier}
    members |= {"__init__": functools.wraps(original.__init__)(construct)} | {name: method(name) for name in methods}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    bases = (base,) if issubclass(base, mixin) else (*_laid_out_as(base), mixin, base)
    extended = type(base)(base.__name__, bases, members | names)
    for name, override in fusion_overrides(original).items():  # Last, since a mixin may wrap the methods of its base.
        setattr(extended, name, override)
    return extended


def _laid_out_as(cls: Any) -> tuple[type, ...]:
    """Return the first base that a subclass needs to be swapped for ``cls``, as for ``class X(ABC, nn.Module)``."""
    while cls.__dictoffset__:
        cls = cls.__base__
    return () if cls is object else (type(cls)("Layout", (cls,), {}),)


def _as_checkpoint(module: nn.Module) -> tuple[object, ...] | None:
    """Return how ``api/pickles.py`` pickles a module, if it does. That file lies above, and is loaded by name."""
    state = vars(module)
    # A class's own __deepcopy__ may hide itself on the instance, to have the usual copy made.
    if (PREPARATION not in state and "_link" not in state) or "__deepcopy__" in state:
        return None
    return importlib.import_module("fxquant.api.pickles").reduced(module)


def _state_of(module: nn.Module) -> object:
    return vars(module) if parametrize.is_parametrized(module) else module.__getstate__()  # That one would raise.


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    twin.__setstate__(_state_of(module))
    return twin


def _deep_copy(module: nn.Module, memo: dict[int, object]) -> nn.Module:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__setstate__(copy.deepcopy(_state_of(module), memo))
    return twin


def _blank(cls: type, extensions: tuple[tuple[type, tuple[str, ...]], ...]) -> object:
    for mixin, methods in extensions:
        cls = _extended_class(mixin, cls, methods)
    return object.__new__(cls)
