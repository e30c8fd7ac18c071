"""Lets learned scales train in an optimizer that was set up for weights, by hooks around the step of every optimizer.

Adam moves each parameter by about ``lr``, which may be ten times a whole scale, and SGD's steps do not shrink with the
scale either. So a step is bounded, relative to the scale and in step with the schedule:

    |new - old| <= |old| * min(10 * lr, 0.02)

Weight decay can outweigh an activation scale's gradient a hundred times, and is cancelled in torch's SGD, Adam, AdamW
and RMSprop. Both work on all scales at once, keep no state between steps and do not wait for the device.

A parameter group that holds only quantizers' parameters keeps its decay. If it also has a rate of its own, which no
group of weights has, its steps are not bounded.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from fxquant.fake_quantize.base import FakeQuantize

_SHARE_PER_RATE, _LARGEST_SHARE = 10.0, 0.02
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Scales:
    """The scales in one parameter group."""

    index: int
    parameters: list[Tensor]
    among_weights: bool
    before: list[Tensor] | None = None  # Their values, during a step.


# Parameters are not marked, since copying, pickling and sharding replace them. Their owners are asked instead.
_quantizers: WeakSet["FakeQuantize"] = WeakSet()
_found: WeakKeyDictionary[Optimizer, tuple[list[int], list[_Scales]]] = WeakKeyDictionary()


def guard_scale(quantizer: "FakeQuantize") -> None:
    """Have the hooks cover ``quantizer.scale``, if it is a parameter, in whichever optimizer gets it."""
    _install_hooks()
    _quantizers.add(quantizer)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    """Begin the step now, or else after its closure, which makes the gradients and may run the observers."""
    if not _scales_in(optimizer):
        return None
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_begin_after, kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(_begin_after, args[1], optimizer), *args[2:]), kwargs
    _begin(optimizer)
    return None


def _begin_after(closure: Callable[..., object], optimizer: Optimizer, *args: object, **kwargs: object) -> object:
    loss = closure(*args, **kwargs)
    _begin(optimizer)
    return loss


@torch.no_grad()
def _begin(optimizer: Optimizer) -> None:
    """Note the scales' values, and take from their gradients the decay that the optimizer is about to add."""
    for scales in _scales_in(optimizer):
        group, values = optimizer.param_groups[scales.index], [_local(each) for each in scales.parameters]
        scales.before = list(torch._foreach_mul(values, 1.0))
        decay, trained = _decay(optimizer, scales, decoupled=False), _with_gradient(scales)
        if decay and trained and not group.get("maximize"):
            terms = torch._foreach_mul([values[i] for i in trained], decay)
            if (loss_scale := getattr(optimizer, "grad_scale", None)) is not None:  # A fused step unscales by itself.
                torch._foreach_mul_(terms, loss_scale.reshape(()))
            torch._foreach_sub_([_local(scales.parameters[i].grad) for i in trained], terms)


@torch.no_grad()
def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Give back what a decoupled decay took, and bound the step."""
    for scales in _scales_in(optimizer):
        noted, scales.before = scales.before, None
        if noted is None or not (trained := _with_gradient(scales)):
            continue
        rate: Any = optimizer.param_groups[scales.index].get("lr")
        rate = rate.reshape(()) if isinstance(rate, Tensor) else rate
        values, before = [_local(scales.parameters[i]) for i in trained], [noted[i] for i in trained]
        if decay := _decay(optimizer, scales, decoupled=True):
            skipped = getattr(optimizer, "found_inf", None)  # A fused step skips an overflow by itself.
            taken = rate * decay if skipped is None else rate * decay * (skipped.reshape(()) == 0)
            torch._foreach_add_(values, torch._foreach_mul(before, taken))
        reach = torch._foreach_abs(before)
        torch._foreach_mul_(reach, _share(rate))
        torch._foreach_clamp_min_(values, torch._foreach_sub(before, reach))
        torch._foreach_clamp_max_(values, torch._foreach_add(before, reach))


def _share(rate: float | Tensor | None) -> Any:
    """Return the share of itself by which a scale may move. Some optimizers choose their own rate, and state none."""
    if isinstance(rate, Tensor):
        return (rate * _SHARE_PER_RATE).clamp(max=_LARGEST_SHARE)
    return _LARGEST_SHARE if rate is None else min(rate * _SHARE_PER_RATE, _LARGEST_SHARE)


def _decay(optimizer: Optimizer, scales: _Scales, decoupled: bool) -> float:
    """Return the weight decay to cancel, if the optimizer is known to apply it in this way, or else 0."""
    group = optimizer.param_groups[scales.index]
    # Not subclasses: if their step calls their parent's, the hooks run twice.
    known = scales.among_weights and type(optimizer) in (SGD, Adam, AdamW, RMSprop)
    return group["weight_decay"] if known and group.get("decoupled_weight_decay", False) == decoupled else 0.0


def _with_gradient(scales: _Scales) -> list[int]:
    return [index for index, each in enumerate(scales.parameters) if each.grad is not None]


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # FSDP shards parameters.


def _scales_in(optimizer: Optimizer) -> list[_Scales]:
    """Return the scales that train at a rate that was chosen for weights. They are sought again if groups grow."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if optimizer not in _found or _found[optimizer][0] != sizes:
        _found[optimizer] = sizes, _find_scales(optimizer.param_groups)
    return _found[optimizer][1]


def _find_scales(groups: list[dict[str, Any]]) -> list[_Scales]:
    owners = {parameter: each for each in list(_quantizers) for parameter in each.parameters()}
    has_weights = [any(each not in owners for each in group["params"]) for group in groups]
    scales = [[each for each in group["params"] if each in owners and each is owners[each].scale] for group in groups]
    if not any(scales):
        return []
    rates = [_first_rate(group) for group in groups]
    for_weights = {rate for rate, found in zip(rates, has_weights, strict=True) if found}
    return [_Scales(i, each, has_weights[i]) for i, each in enumerate(scales) if each and rates[i] in for_weights]


def _first_rate(group: dict[str, Any]) -> float | None:
    """Return a group's rate from before any scheduler changed it. One that is a tensor is read, this once."""
    rate = group.get("initial_lr", group.get("lr"))
    return None if rate is None else float(rate)
