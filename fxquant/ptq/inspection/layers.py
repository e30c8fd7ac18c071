"""Intercepting the weights and activations of a prepared model, and changing a layer's weight and bias."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.pairs import PAIR_LIMIT, BoundedPairs, pair_bounds, partners
from fxquant.nn import QuantizedLayer, QuantizedWeights
from fxquant.nn.interception import intercept
from fxquant.nn.layer import Constant
from fxquant.nn.pruning import MaskedWeight, masked_weight
from fxquant.nn.ranges import quantizers
from fxquant.nn.weights import Operands
from fxquant.scheme import Grid


@dataclass(frozen=True)
class LayerCall:
    """One call of an operation with weights. Its weight is ``parameter``, times the ``mask`` of a pruning tool.

    The runtime's weight is that weight with BN, equalization and smoothing folded in.
    """

    name: str
    layer: QuantizedWeights
    parameter: Tensor
    bias: Tensor | None
    source: FakeQuantize | None  # The quantizer of the input.
    folded: tuple[Constant, Constant] | None  # The constant scale and shift, if those or a BN are folded in.
    operands: Callable[[], Operands]  # Returns the runtime's weight and bias, rounded.
    mask: Tensor | None = None

    @property
    def quantizer(self) -> FakeQuantize:
        return self.layer.weight_fake_quant

    @property
    def norm(self) -> Any:
        """The BN that is fused behind the layer, or None."""
        return getattr(self.layer, "bn", None)

    @property
    def weight(self) -> Tensor:
        return self.parameter if self.mask is None else self.parameter * self.mask

    @property
    def pruned(self) -> Tensor:
        """Whether each weight is exactly zero. Those stay zero, with or without a mask."""
        return self.weight == 0

    @property
    def has_bias(self) -> bool:
        """Whether ``shift_bias`` has a stored bias or a BN to write to."""
        is_stored = self.bias is not None and isinstance(base_of(self.bias), nn.Parameter)
        return is_stored or (self.folded is not None and self.norm is not None)

    def float_operands(self) -> Operands:
        """Return the runtime's weight and bias before rounding."""
        weight, bias, layer = self.layer.rescaled(self.weight, self.source), self.bias, self.layer
        if self.folded is not None and isinstance(layer, QuantizedLayer):
            factor, offset = layer.affine(weight, *self.folded)
            bias = (offset if bias is None else bias * factor + offset).to(weight.dtype)
            weight = (weight * layer.by_output_channel(factor, weight)).to(weight.dtype)
        return Operands(weight, layer.compensated(bias, weight, self.source))

    @torch.no_grad()
    def detached_operands(self) -> Operands:
        """Return ``float_operands`` as new tensor objects that need no gradient."""
        plain = self.float_operands()
        return Operands(plain.weight.detach(), None if plain.bias is None else plain.bias.detach())

    def with_weight(self, plain: Operands, weight: Tensor) -> Operands:
        """Return the float operands ``plain`` with another weight, and the bias that goes with it."""
        return Operands(weight, self.layer.compensated(plain.bias, weight - plain.weight, self.source))

    def store_weight(self, weight: Tensor) -> None:
        """Overwrite the parameter so that the runtime's weight, before rounding, is ``weight`` where not pruned."""
        multiplier = self.layer.rescaled(torch.ones_like(self.weight), self.source)
        if self.folded is not None and isinstance(self.layer, QuantizedLayer):
            factor = self.layer.affine(self.weight, *self.folded)[0]
            multiplier = multiplier * self.layer.by_output_channel(factor, multiplier)
        kept = self.pruned | (multiplier.abs() < 1e-20)
        self.parameter.copy_(torch.where(kept, self.parameter, weight / multiplier))

    def shift_bias(self, shift: Tensor) -> None:
        """Add ``shift`` to the runtime's bias."""
        if self.folded is not None and isinstance(self.layer, QuantizedLayer):
            factor = self.layer.affine(self.weight, *self.folded)[0]
            shift = (shift / factor).masked_fill(factor.abs() < 1e-20, 0)
        if self.folded is not None and self.norm is not None:
            self.norm.running_mean.sub_(shift)  # Training on batch statistics needs no correction, and forgets this.
        elif self.bias is not None:
            self.bias.add_(shift)

    def refit_grid(self) -> None:
        """Have the weight's quantizer choose its grid again."""
        observing, self.quantizer.observing = self.quantizer.observing, True
        self.operands()
        self.quantizer.observing = observing

    def code_bounds(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the step of each element of the runtime's ``weight``, and the lowest and highest code it may take."""
        grid, quantizer = self.operands().weight_grid, self.quantizer
        assert grid is not None
        scale, low, high = grid.broadcast(weight.dim())
        steps, follows_weight = weight / scale, not quantizer.needs_calibration
        code, pinned = steps.round().clamp(low, high), self.pruned
        if follows_weight:  # Such a grid would move with the extremes, so they must stay.
            pinned = pinned | _sets_range(steps, grid, low, high)
        if isinstance(quantizer, BoundedPairs) and quantizer.bounds_pairs_of(weight):
            axis = quantizer.output_axis
            code = code.clamp(*pair_bounds(code, axis))
            lowest, highest = pair_bounds(code, axis)
            low, high = torch.maximum(low, lowest), torch.minimum(high, highest)
            if follows_weight:
                pinned = pinned | ((steps + partners(steps, axis)).abs() > PAIR_LIMIT - 2e-3)
        return scale, torch.where(pinned, code, low), torch.where(pinned, code, high)


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which ``tensor`` is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def _sets_range(steps: Tensor, grid: Grid, low: Tensor, high: Tensor) -> Tensor:
    """Return which weights are the extremes that a grid takes its scales from."""
    if grid.block_size:  # Each block has its own, at the end of the range.
        extreme = (steps > high - 1e-3) | (steps < low + 1e-3)
    else:
        others = [axis for axis in range(steps.dim()) if axis != grid.axis]
        extreme = (steps == steps.amax(others, keepdim=True)) | (steps == steps.amin(others, keepdim=True))
    return extreme & ((steps > high - 0.5) | (steps < low + 0.5))


def intercepting_layers(model: nn.Module, handle: Callable[[LayerCall], Operands]) -> AbstractContextManager[None]:
    """Return a context in which ``handle`` gives the operands of every operation with weights."""
    masks: dict[str, MaskedWeight | None] = {}

    def operands(
        name: str, layer: QuantizedWeights, own: Callable[..., Operands], *args: Any, **kwargs: Any
    ) -> Operands:
        weight, bias, source, *constants = args
        folds = kwargs.get("fold") and isinstance(layer, QuantizedLayer) and layer.folds(*constants)
        if name not in masks:
            masks[name] = masked_weight(layer, weight)
        parameter, mask = masks[name] or (weight, None)

        def compute() -> Operands:
            return own(parameter if mask is None else parameter * mask, *args[1:], **kwargs)

        folded = (constants[0], constants[1]) if folds else None
        return handle(LayerCall(name, layer, parameter, bias, source, folded, compute, mask))

    return intercept(model, operands=operands)


def intercepting_activations(
    model: nn.Module, handle: Callable[[FakeQuantize, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """Return a context in which ``handle`` gets each smoothed activation, and stands in for its rounding."""

    def rounding(name: str, quantizer: FakeQuantize, own: Callable[..., Tensor], x: Tensor) -> Tensor:
        return handle(quantizer, x)

    return intercept(model, rounding=rounding)


def unrounded_activations(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which no activation is rounded. ``model`` may be a single quantizer."""
    return intercepting_activations(model, lambda _, x: x)


@contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    """Round neither weights nor activations, and change no switch."""
    with intercepting_layers(model, LayerCall.detached_operands), unrounded_activations(model):
        yield


def require_quantizing(model: nn.Module) -> nn.Module:
    """Return ``model``, or raise unless it is calibrated and rounds to fixed grids."""
    found = quantizers(model).values()
    observing = any(each.observing and not each.for_weight for each in found)
    if observing or not any(each.calibrated and each.quantizing for each in found):
        raise ConfigError(
            "The model must be calibrated, with quantization on and observers off. Call fxquant.calibrate(model, "
            "batches) first, or enable_quantization(model) after calibrating by hand."
        )
    return model
