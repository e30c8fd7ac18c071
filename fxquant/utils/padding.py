"""Which positions of a batch of sequences are padding, so that they count towards no range and no error.

The call of the model says so, with an ``attention_mask`` of [batch, length] that is zero there. The padding of any
tensor whose first two axes have those sizes is taken to lie in the same places.
"""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.utils.trees import map_tensors, named_tensors

_MASK, _DECODER = "attention_mask", "decoder_"
type Padding = Mapping[tuple[int, ...], Tensor]  # Where the padding is, by [batch, length].
_running = threading.local()


def padding_of(inputs: Mapping[str, Tensor], is_encoder_decoder: bool = False) -> Padding:
    """Return the padding of a call's named inputs. Where two sequences are as long, it is what both have."""
    found: dict[tuple[int, ...], Tensor] = {}
    for name, mask in inputs.items():
        if name.endswith(_MASK) and mask.dim() == 2 and bool(((mask == 0) | (mask == 1)).all()):
            found[mask.shape] = found.get(mask.shape, mask == 0) & (mask == 0)
    if not any(name.endswith(_DECODER + _MASK) for name in inputs):  # Then nothing says what the decoder pads.
        for name, x in inputs.items():
            if _DECODER in name or (is_encoder_decoder and name.endswith("labels")):
                found.pop(x.shape[:2], None)
    # With no position left, the zeros would mean something else.
    return {shape: each for shape, each in found.items() if each.any() and not each.all()}


@contextmanager
def noting_padding(model: nn.Module) -> Iterator[None]:
    """Make the padding of the latest call of ``model`` the one that this thread's `padded` knows."""
    thread, earlier = threading.get_ident(), current_padding()
    is_encoder_decoder = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            arguments: object = args, kwargs
            with suppress(TypeError, ValueError):  # The call itself then raises, or the forward has no signature.
                arguments = dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)
            _running.padding = padding_of(named_tensors(arguments), is_encoder_decoder)

    try:
        with model.register_forward_pre_hook(note, with_kwargs=True):
            yield
    finally:
        _running.padding = earlier


def current_padding() -> Padding:
    return {} if torch.compiler.is_compiling() else getattr(_running, "padding", {})


def padded(x: Tensor, padding: Padding | None = None) -> Tensor | None:
    """Return which vectors of ``x``, as [batch, length, channels], are padding, or None if none is known to be."""
    padding = current_padding() if padding is None else padding
    found = padding.get(x.shape[:2]) if padding and x.dim() == 3 else None
    return None if found is None else found.to(x.device)


def zero_padding(value: Any, padding: Padding | None = None) -> Any:
    """Return a tensor, or containers of them, with zeros for the padding of all that is floating point."""

    def zeroed(x: Tensor) -> Tensor:
        where = padded(x, padding) if x.is_floating_point() else None
        return x if where is None else x.masked_fill(where[..., None], 0)

    return map_tensors(zeroed, value) if (current_padding() if padding is None else padding) else value
