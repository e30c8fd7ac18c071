"""Recognizes other libraries' batch norms by what they compute, so that they fold like torch's own.

A module qualifies if its forward has no branch on its input, and on random data equals a plain or a frozen batch norm
followed by its children in order (as in a fused norm-dropout-activation), in train and in eval mode.
"""

import copy
import copyreg
import functools
import itertools
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.graph.ops import module_op
from fxquant.graph.tracing.isolation import isolated
from fxquant.nn.batch_norm import FORMER_CLASS, FrozenBatchNorm
from fxquant.utils.modules import CALL_HOOKS, MODULE_STATE, has_hooks, plain_attributes, user_class

_PLAIN = {nn.BatchNorm1d: 3, nn.BatchNorm2d: 4, nn.BatchNorm3d: 5, nn.SyncBatchNorm: 4}


class NormThen(nn.Module):
    """A batch norm, then the other children in order. It passes on the attributes and the state of that norm."""

    _steps: tuple[str, ...]

    def forward(self, x: Tensor) -> Tensor:
        for name in self._steps:
            x = getattr(self, name)(x)
        return x

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._modules["norm"], name)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        norm = self._modules.get("norm")
        if norm is not None and not hasattr(nn.Module, name) and name not in MODULE_STATE and name in dir(norm):
            setattr(norm, name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, object], prefix: str, *args: object) -> None:
        for name in (*vars(self.norm)["_parameters"], *vars(self.norm)["_buffers"]):
            if prefix + name in state_dict:  # The state is the float model's.
                state_dict[f"{prefix}norm.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _DerivedClass(type):
    """The metaclass of the classes that ``_derived`` makes. They pickle by their bases."""


@functools.cache
def _derived(behaviour: type, original: type) -> Any:
    """Return a class that computes as ``behaviour`` does and passes ``isinstance`` for ``original``."""
    if type(original) is not type:
        return behaviour
    return _DerivedClass(original.__name__, (behaviour, original), {"__module__": original.__module__})


copyreg.pickle(_DerivedClass, lambda cls: (_derived, cls.__bases__))


def canonicalize_norms(model: nn.Module) -> None:
    """Turn each module of ``model`` that computes a batch norm into one that the op table knows, in place."""
    verdicts: dict[str, bool] = {}
    for module in list(model.modules())[1:]:
        statistics = module._buffers.get("running_var"), module._buffers.get("running_mean")
        if any(each is None for each in statistics) or module_op(module) or has_hooks(module):
            continue
        options = {name: value for name, value in plain_attributes(module).items() if name != "num_features"}
        children = [(type(each), plain_attributes(each)) for each in list(module.modules())[1:]]
        key = repr((type(module), options, children))
        if key not in verdicts:
            verdicts[key] = _is_batch_norm(module)
        if verdicts[key]:
            _convert(module)


def _convert(module: nn.Module) -> None:
    plain = next((cls for cls in _PLAIN if isinstance(module, cls)), FrozenBatchNorm)
    vars(module).setdefault("eps", 1e-5)
    vars(module).setdefault("num_features", len(module.get_buffer("running_var")))
    # A library finds its frozen norms by their class, to unfreeze them. It finds the others by torch's.
    original: type = user_class(module)
    is_frozen = plain is FrozenBatchNorm
    if not module._modules:
        vars(module)[FORMER_CLASS] = original
        module.__class__ = _derived(plain, original) if is_frozen else plain
        return
    norm: nn.Module = object.__new__(plain)
    vars(norm).update(vars(module), _modules={})
    children, training = dict(module._modules), module.training
    vars(module).clear()
    module.__class__ = _derived(NormThen, original) if is_frozen else NormThen
    nn.Module.__init__(module)
    module._modules.update({"norm": norm, **children})
    vars(module).update(_steps=tuple(module._modules), training=training, **{FORMER_CLASS: original})


def restore_norms(model: nn.Module) -> None:
    """Give the norms that were converted or frozen their own classes back, in place."""
    for module in list(model.modules()):
        state = vars(module)
        if (original := state.pop(FORMER_CLASS, None)) is None:
            continue
        if isinstance(module, NormThen):
            norm = vars(module._modules.pop("norm"))
            own = {"_modules", "_steps", "training", FORMER_CLASS, *CALL_HOOKS}
            state.update({name: norm.pop(name) for name in list(norm) if name not in own})
            del state["_steps"]
        object.__setattr__(module, "__class__", original)


def _is_batch_norm(module: nn.Module) -> bool:
    """Return whether a copy with random statistics can be traced, and computes the same once it is converted."""
    rank = next((rank for cls, rank in _PLAIN.items() if isinstance(module, cls)), 4)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        try:
            trial = copy.deepcopy(module).to("cpu", torch.float32)
            for tensor in itertools.chain(trial.parameters(), trial.buffers()):
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5, generator=generator)
            variance = trial.get_buffer("running_var")
            variance[0] = 1e-4  # Small enough to show a different epsilon.
            x = 4 * torch.randn(2, len(variance), *[3] * (rank - 2), generator=generator, device="cpu")
            for training in (False, True):
                trial.eval().training = training  # A child that is a dropout stays off.
                tracer = fx.Tracer()
                isolated(tracer, functools.partial(tracer.trace, copy.deepcopy(trial)))
                original, converted = copy.deepcopy(trial), copy.deepcopy(trial)
                _convert(converted)
                results = [(each(x.clone()), each.running_mean, each.running_var) for each in (original, converted)]
                torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        except Exception:
            return False
    return True
