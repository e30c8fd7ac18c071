"""The mixins that make a module run its untraced code under the mode of ``products.py``."""

import functools
import inspect
from collections.abc import Iterator

from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.graph.attach import attach
from fxquant.graph.cpython import Function
from fxquant.graph.ops import module_op
from fxquant.graph.untraced.products import Source, add_constants_if_unknown, invoke, paused
from fxquant.graph.user_code import user_code
from fxquant.kinds import LAYERS
from fxquant.nn.layer_kinds import LAYER_CLASSES
from fxquant.utils.exporters import call_exported, is_newly_exported
from fxquant.utils.modules import extend, join, uncompiled, user_class


def route_to_sites(module: nn.Module, sites: nn.Module) -> None:
    """Send the products in the Python forward of ``module``, and in its other methods, to ``sites``."""
    path = attach(module, "sites", sites)
    mixin = ReplacedForward if "_own_forward" in vars(module) else PythonForward
    vars(extend(module, mixin))["_sites_path"] = path


class PythonForward(nn.Module):
    """Mixed into a module whose forward stays Python. Its other methods use the same quantizers."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        base = vars(cls).get("float_class")
        for name in dir(base) if base else ():
            method = inspect.getattr_static(base, name)
            if user_code(method) and not name.startswith("__") and not hasattr(nn.Module, name):
                setattr(cls, name, _entry_point(name, method))

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.call_method("forward", *args, **kwargs)

    def call_method(self, method: str, /, *args: object, **kwargs: object) -> object:
        """Run a method of the user's class. torch.compile is kept out, as it would rewrite the frames of its calls."""
        function = functools.partial(getattr(self.float_class, method), self)
        return uncompiled(_invoke_method)(self, method, function, *args, **kwargs)


class ReplacedForward(PythonForward):
    """Mixed into a module whose forward was replaced on the instance. That may go on to call the class's forward."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "float_class" in vars(cls):
            cls.forward = _InstanceForward(cls.forward)  # type: ignore[method-assign,assignment]


class _InstanceForward:
    """Gives ``forward`` when it is read from the class, and the replacement when it is read from the module."""

    def __init__(self, forward: Function) -> None:
        self.forward = forward

    def __get__(self, module: nn.Module | None, cls: type | None = None) -> Function:
        if module is None:
            return self.forward
        own = vars(module)["_own_forward"]
        call = functools.partial(uncompiled(_invoke_method), module, "forward", own)
        return functools.update_wrapper(call, own, updated=())  # Libraries inspect signatures.

    def __set__(self, module: nn.Module, forward: Function) -> None:
        vars(module)["_own_forward"] = forward

    def __delete__(self, module: nn.Module) -> None:
        self.__set__(module, functools.partial(user_class(module).forward, module))


def _entry_point(name: str, method: Function) -> Function:
    @functools.wraps(method)  # Libraries inspect signatures.
    def entry_point(self: PythonForward, /, *args: object, **kwargs: object) -> object:
        return self.call_method(name, *args, **kwargs)

    return entry_point


def _invoke_method(module: nn.Module, method: str, function: Function, /, *args: object, **kwargs: object) -> object:
    if is_newly_exported():
        return call_exported(module, _invoke_method, module, method, function, *args, **kwargs)
    path = vars(module)["_sites_path"]
    try:
        sites = module.get_submodule(path)
    except AttributeError:
        raise ConfigError(
            f"The part {path.rpartition('.')[0]!r} of this {type(module).__name__} held its quantizers, and has been "
            "replaced. Replace it in the float model, and prepare that."
        ) from None
    constants = functools.partial(_constants_of, module, str(sites.path))
    if (first := next(module.parameters(), None)) is not None:
        add_constants_if_unknown(first, constants)  # FSDP has only now gathered the parameters of this block.
    return invoke(module, sites, method, constants, functools.partial(function, *args, **kwargs))


def _constants_of(root: nn.Module, root_path: str) -> Iterator[tuple[Tensor, Source]]:
    for path, module in root.named_modules():
        # DataParallel's replicas hold their parameters apart.
        for held in (module._parameters, module._buffers, vars(module).get("_former_parameters", {})):
            for name, tensor in held.items():
                if tensor is not None:
                    in_float, added = isinstance(module, FloatLayer), is_added_layer(module)
                    yield tensor, Source(join(root_path, path, name), in_float, added)


def is_added_layer(module: nn.Module) -> bool:
    """Return whether a module that untraced code can reach is a layer that preparing has not seen."""
    if not isinstance(module, LAYER_CLASSES) or user_class(module) is not type(module):
        return False
    op = module_op(module)
    return op is None or op.kind in LAYERS


class OwnRounding(nn.Module):
    """Mixed into a quantized embedding or recurrent layer, whose inner products are none of the calling code's."""

    def forward(self, *args: object, **kwargs: object) -> object:
        return uncompiled(_forward_paused)(self, *args, **kwargs)


def _forward_paused(module: OwnRounding, /, *args: object, **kwargs: object) -> object:
    with paused():
        return super(OwnRounding, module).forward(*args, **kwargs)


class FloatLayer(nn.Module):
    """Mixed into a layer that stays in float and that untraced code can call, whatever its weight is tied to."""

    def forward(self, *args: object, **kwargs: object) -> object:
        with paused():
            return user_class(self).forward(self, *args, **kwargs)
