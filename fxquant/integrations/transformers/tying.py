"""Keeps transformers' handling of tied weights away from the quantizers beside them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fxquant.custom_quantizer.call_sites import Sites
from fxquant.errors import ConfigError
from fxquant.nn import QuantizedLayer
from fxquant.nn.interception import overriding
from fxquant.observer.base import KeepsPrecision


def quantizer_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return how the names of the tensors start that preparing has added."""
    modules = model.named_modules(remove_duplicate=False)
    return tuple(f"{path}." for path, each in modules if isinstance(each, KeepsPrecision | Sites))


def wrap_tying() -> None:
    expand, resize = PreTrainedModel.get_expanded_tied_weights_keys, PreTrainedModel.resize_token_embeddings

    def get_expanded_tied_weights_keys(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        """transformers takes "weight" for a pattern, which matches "weight_fake_quant.scale" too."""
        prefixes = quantizer_prefixes(self)
        with ExitStack() as stack:
            for name in ("named_parameters", "named_buffers") if prefixes else ():
                stack.enter_context(overriding(self, name, partial(_without, prefixes, getattr(self, name))))
            return expand(self, *args, **kwargs)

    def resize_token_embeddings(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        """Resize the embeddings as transformers does, unless a quantized head has a scale for each of their rows."""
        head = self.get_output_embeddings()
        if isinstance(head, QuantizedLayer) and head.weight is (table := self.get_input_embeddings()).weight:
            size = (*args, kwargs.get("new_num_tokens"))[0]
            if size not in (None, table.num_embeddings) or any(args[1:2]) or kwargs.get("pad_to_multiple_of"):
                raise ConfigError("A table with a quantized head cannot be resized. Resize it in the float model.")
        return resize(self, *args, **kwargs)

    PreTrainedModel.get_expanded_tied_weights_keys = get_expanded_tied_weights_keys  # type: ignore[method-assign]
    PreTrainedModel.resize_token_embeddings = resize_token_embeddings  # type: ignore[method-assign]


def _without(
    prefixes: tuple[str, ...], named: Callable[..., Iterator[tuple[str, Tensor]]], **options: object
) -> Iterator[tuple[str, Tensor]]:
    return ((name, x) for name, x in named(**options) if not name.startswith(prefixes))
