"""The kinds of layer whose weights are quantized. A new one is a file with a ``LayerKind``, and an entry here."""

from torch import nn

from fxquant.nn.layer_kinds.base import LayerKind
from fxquant.nn.layer_kinds.conv import Conv
from fxquant.nn.layer_kinds.linear import Linear
from fxquant.nn.layer_kinds.transposed_conv import TransposedConv

LAYER_KINDS: tuple[type[LayerKind], ...] = (Conv, TransposedConv, Linear)
LAYER_CLASSES = tuple(cls for kind in LAYER_KINDS for cls in kind.classes)

__all__ = ["LAYER_CLASSES", "LAYER_KINDS", "LayerKind", "layer_kind"]


def layer_kind(layer: nn.Module) -> LayerKind:
    """Return the description of a float or quantized layer, which must be an instance of one of ``LAYER_CLASSES``."""
    for kind in LAYER_KINDS:
        if isinstance(layer, kind.classes):
            return kind(layer)
    raise TypeError(f"{type(layer).__name__} is of no known kind of layer.")
