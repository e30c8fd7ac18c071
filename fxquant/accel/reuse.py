"""Keeps a layer's folded and rounded operands from one evaluation pass to the next, on a CPU.

They are checked against a copy of all that they came from, since a write through ``.data`` leaves no other trace.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.base import OPTIONAL_BUFFERS
from fxquant.nn.weights import Operands
from fxquant.utils.modules import has_hooks

_LARGEST = 1 << 22  # The two copies of a larger weight would cost more than the time is worth.
_LARGEST_UNROUNDED = 1 << 17  # In calibration, folding a larger one again takes no longer than comparing it.
_KEPT: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Operands]] = weakref.WeakKeyDictionary()


def reused(
    layer: Any, source: FakeQuantize | None, terms: tuple[Any, ...], compute: Callable[[], Operands]
) -> Operands:
    """``compute()``, or its last result if nothing that it reads has changed."""
    if not is_at_rest(layer, source):
        return compute()
    kept = _KEPT.get(layer)
    if kept is None or len(now := _state(layer, source, terms)) != len(kept[0]) or not all(map(_same, now, kept[0])):
        operands = compute()
        copies = [each.clone() if isinstance(each, Tensor) else each for each in _state(layer, source, terms)]
        kept = _KEPT[layer] = copies, operands
    return kept[1]


def forget(layer: nn.Module) -> None:
    _KEPT.pop(layer, None)


def is_at_rest(layer: Any, source: FakeQuantize | None) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or layer.training or "operands" in vars(layer):
        return False
    own, weight = layer.weight_fake_quant, layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or not weight.is_cpu or weight.numel() > _LARGEST or torch.jit.is_tracing():
        return False
    known = (own.gives_codes and own.has_free_scale) if own.quantizing else weight.numel() <= _LARGEST_UNROUNDED
    known = known and (source is None or type(source).grid is FakeQuantize.grid)
    # While scales are deferred, a weight that has been observed once is not looked at again.
    return known and own.calibrated and (own.deferred or not own.observing) and not has_hooks(own)


def _state(layer: Any, source: FakeQuantize | None, terms: tuple[Any, ...]) -> list[Any]:
    """The vectors come as one tensor, which is quicker to compare."""
    vectors, state = [layer.bias], [layer.weight, layer.bias_bit, *terms]
    if (norm := layer.bn) is not None:
        vectors += [norm.weight, norm.bias, norm.running_mean, norm.running_var]
        state.append(norm.eps)
    for each in (layer.weight_fake_quant, source):
        if each is not None:
            vectors += [each.scale, each.zero_point]
            state += [each._buffers[name] for name in OPTIONAL_BUFFERS]
            state += [each.quantizing, each.ceiling, each.scheme]
    present = [each for each in vectors if each is not None]
    return [*state, len(present), torch.cat(present)]


def _same(now: Any, then: Any) -> bool:
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return now.dtype == then.dtype and torch.equal(now, then)
    return now is then or (type(now) is type(then) and now == then)
