"""Recomputing a tensor in the backward pass, from tensors that other operations save for it anyway.

The operation that makes a tensor notes how with ``recomputable``. An autograd function that reads the tensor asks for
a ``stand_in``, and saves the inputs of the recomputation in its place, at no cost in memory.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxquant.accel.compiler import will_compile
from fxquant.accel.conditions import is_plain_float
from fxquant.fake_quantize.rounding import Context
from fxquant.utils.lowering import expect_hidden_writes, lowers

MIN_ELEMENTS = 1 << 17  # Recomputing fewer elements than this costs more in calls than the memory is worth.
_RECOMPUTATIONS = WeakIdKeyDictionary()
type _Item = Tensor | Recomputation | None


class Recomputation(NamedTuple):
    function: Callable[..., Tensor]
    inputs: tuple[_Item, ...]
    # Only in a stand-in: zeros in no memory. Added to the recomputed tensor, they connect it for second derivatives.
    link: Tensor | None = None


class SavingContext[State](Context[State], Protocol):
    """The ``ctx`` of an autograd function that uses ``save`` and ``restore``."""

    saved_items: tuple[Recomputation | None, ...]  # Without their tensors, which autograd holds.


def is_large_float(x: Tensor) -> bool:
    """Return whether autograd is recording, and a tensor like ``x`` would be worth recomputing."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if not is_plain_float(x) or (x.is_cpu and not will_compile()):  # Uncompiled, it adds a tenth to a step's time.
        return False
    return x.numel() >= MIN_ELEMENTS and not _is_checkpointed()


def _is_checkpointed() -> bool:
    """A checkpoint saves nothing anyway, and its second run must save as many tensors as its first."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def recomputable(result: Tensor, function: Callable[..., Tensor], *inputs: _Item) -> Tensor:
    """Note that ``function(*inputs)`` gives ``result`` again, and return ``result``."""
    if is_large_float(result):
        _RECOMPUTATIONS[result] = result._version, Recomputation(function, inputs)
    return result


@lowers(expect_hidden_writes, when=None)
def _forget() -> None:
    _RECOMPUTATIONS.clear()


def recomputation_of(x: Tensor | None) -> Recomputation | None:
    """Return how to recompute ``x``, or None if that is not known or ``x`` has been written to since."""
    if x is None or not is_large_float(x):
        return None
    version, recomputation = _RECOMPUTATIONS.get(x, (None, None))
    may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
    return recomputation if version == x._version and (not may_be_sharded or _is_in_memory(recomputation)) else None


def _is_in_memory(item: _Item) -> bool:
    """Return False once FSDP has freed a parameter. It gathers that again only after the reader's backward pass."""
    if isinstance(item, Recomputation):
        return all(map(_is_in_memory, item.inputs))
    return item is None or item.untyped_storage().nbytes() > 0


@functools.lru_cache(4096)
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def straight_through(x: Tensor, result: Tensor) -> Tensor:
    """Return a ``result`` that was computed outside autograd, as a tensor that passes its gradient to ``x``.

    An autograd function would take five times as long. Unlike ``view``, this operator keeps no reference to ``x``.
    """
    y = torch.ops.aten._unsafe_view.default(x, x.shape)
    y.data = result
    return y


def stand_in(x: Tensor | None, recomputation: Recomputation | None = None, nested: bool = True) -> Recomputation | None:
    """Return what an autograd function may save in place of ``x``. Call this before that function, not inside it.

    Without ``nested``, a recomputation whose own input has to be recomputed does not count.
    """
    if x is None or (recomputation := recomputation or recomputation_of(x)) is None:
        return None
    if not nested and isinstance(recomputation.inputs[0], Recomputation):
        return None
    link = straight_through(x, _zeros(x.shape, x.dtype, x.device))
    return Recomputation(recomputation.function, recomputation.inputs, link)


def save[State](ctx: SavingContext[State], *items: _Item) -> None:
    """Do what ``ctx.save_for_backward`` does, for tensors and stand-ins."""
    tensors: list[Tensor | None] = []
    ctx.saved_items = _move_tensors(items, tensors)
    ctx.save_for_backward(*tensors)


class Precomputed(torch.autograd.Function):
    """Gives a backward pass, which a subclass defines, to a result that was computed outside autograd.

    ``call`` is that result, the state, and the items to ``save``. The other arguments are what gets a gradient.
    """

    @staticmethod
    def forward(ctx: SavingContext[Any], call: tuple[Any, ...], *inputs: Tensor | None) -> Tensor:
        y, ctx.state, *saved = call
        save(ctx, *saved)
        return y.detach()


def _move_tensors(items: Sequence[_Item], tensors: list[Tensor | None]) -> tuple[Recomputation | None, ...]:
    """Append the tensors among ``items`` and their inputs to ``tensors``, and return the items with None for each."""
    kept: list[Recomputation | None] = []
    for item in items:
        if isinstance(item, Recomputation):
            kept.append(Recomputation(item.function, _move_tensors(item.inputs, tensors), item.link))
        else:
            kept.append(None)
            tensors.append(item)
    return tuple(kept)


def restore[State](ctx: SavingContext[State]) -> list[Tensor]:
    """Return the items that ``save`` was given, with each stand-in recomputed."""
    return _recompute(ctx.saved_items, iter(ctx.saved_tensors))


def _recompute(items: Sequence[_Item], saved: Iterator[Tensor]) -> list[Tensor]:
    results = []
    for item in items:
        if not isinstance(item, Recomputation):
            results.append(next(saved))
            continue
        with torch.no_grad():
            tensor = item.function(*_recompute(item.inputs, saved))
        results.append(tensor + item.link if item.link is not None and torch.is_grad_enabled() else tensor)
    return results


def gradients_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Run ``function`` again with autograd, and return a gradient or None for each of ``needed``."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that no gradient reaches one input through another.
        aliases = [
            each if each is None or not wanted else each.view_as(each) if nested else each.detach().requires_grad_()
            for each, wanted in zip(inputs, needed, strict=False)
        ]
        y = function(*aliases)
    sources = [each for each in itertools.compress(aliases, needed) if each is not None]
    found = iter(torch.autograd.grad(y, sources, grad, create_graph=nested))
    return tuple(next(found) if wanted else None for wanted in needed)
