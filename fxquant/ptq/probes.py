"""Looking inside a prepared model while it runs."""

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
from fxquant.nn.pruning import MaskedWeight, masked_weight
from fxquant.nn.ranges import quantizers
from fxquant.nn.weights import Operands
from fxquant.scheme import Grid


@dataclass(frozen=True)
class LayerCall:
    """One call of an operation with weights. Its weight is ``parameter``, times the ``mask`` of a pruning tool."""

    name: str
    holder: QuantizedWeights
    parameter: Tensor
    bias: Tensor | None
    source: FakeQuantize | None
    terms: tuple[Any, ...] | None  # The constant scale and shift, if those or a BN are folded in.
    operands: Callable[[], Operands]
    mask: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        return self.parameter if self.mask is None else self.parameter * self.mask

    @property
    def pruned(self) -> Tensor:
        """Whether each weight is exactly zero. Those stay zero, with or without a mask."""
        return self.weight == 0

    @property
    def factor(self) -> Tensor | None:
        return None if self.terms is None else self.holder.affine(self.weight, *self.terms)[0]  # type: ignore[operator]

    def multiplier(self) -> Tensor:
        """What turns the stored weight into the one that the runtime holds, before rounding."""
        ones = self.holder.rescaled(torch.ones_like(self.weight), self.source)
        return ones if self.factor is None else ones * self.holder.by_output_channel(self.factor, ones)  # type: ignore[operator]

    def store_weight(self, weight: Tensor) -> None:
        """Overwrite the parameter so that the runtime's weight, before rounding, is ``weight`` where not pruned."""
        multiplier = self.multiplier()
        kept = self.pruned | (multiplier.abs() < 1e-20)
        self.parameter.copy_(torch.where(kept, self.parameter, weight / multiplier))

    @property
    def has_bias(self) -> bool:
        stored = self.bias is not None and isinstance(
            self.bias if self.bias._base is None else self.bias._base, nn.Parameter
        )
        return stored or (self.factor is not None and getattr(self.holder, "bn", None) is not None)

    def shift_bias(self, shift: Tensor) -> None:
        """Add ``shift`` to the runtime's bias."""
        if self.factor is not None:
            shift = (shift / self.factor).masked_fill(self.factor.abs() < 1e-20, 0)
        if self.factor is not None and (norm := getattr(self.holder, "bn", None)) is not None:
            norm.running_mean.sub_(shift)  # Training with batch statistics needs no correction, and forgets this one.
        elif self.bias is not None:
            self.bias.add_(shift)

    def refit(self) -> None:
        """Have the weight's quantizer choose its grid again."""
        quantizer = self.holder.weight_fake_quant
        observing, quantizer.observing = quantizer.observing, True
        self.operands()
        quantizer.observing = observing

    def code_bounds(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the step of each element of the runtime's ``weight``, and the lowest and highest code it may take."""
        grid, quantizer = self.operands().weight_grid, self.holder.weight_fake_quant
        assert grid is not None
        scale, low, high = grid.broadcast(weight.dim())
        steps, tracks = weight / scale, not quantizer.needs_calibration
        code, pinned = steps.round().clamp(low, high), self.pruned
        if tracks:  # This grid follows the extremes, so they must stay.
            pinned = pinned | _sets_range(steps, grid, low, high)
        if isinstance(quantizer, BoundedPairs) and quantizer.bounds_pairs_of(weight):
            axis = quantizer.output_axis
            code = code.clamp(*pair_bounds(code, axis))
            lowest, highest = pair_bounds(code, axis)
            low, high = torch.maximum(low, lowest), torch.minimum(high, highest)
            if tracks:
                pinned = pinned | ((steps + partners(steps, axis)).abs() > PAIR_LIMIT - 2e-3)
        return scale, torch.where(pinned, code, low), torch.where(pinned, code, high)

    @torch.no_grad()
    def detached_operands(self) -> Operands:
        plain = self.float_operands()
        return Operands(plain.weight.detach(), None if plain.bias is None else plain.bias.detach())

    def float_operands(self) -> Operands:
        weight, holder = self.holder.rescaled(self.weight, self.source), self.holder
        if self.terms is None or not isinstance(holder, QuantizedLayer):
            return Operands(weight, holder.compensated(self.bias, weight, self.source))
        factor, offset = holder.affine(weight, *self.terms)
        bias = offset if self.bias is None else self.bias * factor + offset
        weight = (weight * holder.by_output_channel(factor, weight)).to(weight.dtype)
        return Operands(weight, holder.compensated(bias.to(weight.dtype), weight, self.source))

    def with_weight(self, plain: Operands, weight: Tensor) -> Operands:
        """The float operands ``plain`` with another weight, and the bias that goes with it."""
        return Operands(weight, self.holder.compensated(plain.bias, weight - plain.weight, self.source))


def _sets_range(steps: Tensor, grid: Grid, low: Tensor, high: Tensor) -> Tensor:
    """Return which weights are the extremes that a tracking grid takes its scales from."""
    if grid.block_size:  # Each block has its own, at the end of the range.
        extreme = (steps > high - 1e-3) | (steps < low + 1e-3)
    else:
        others = [axis for axis in range(steps.dim()) if axis != grid.axis]
        extreme = (steps == steps.amax(others, keepdim=True)) | (steps == steps.amin(others, keepdim=True))
    return extreme & ((steps > high - 0.5) | (steps < low + 0.5))


def intercepting_layers(model: nn.Module, handle: Callable[[LayerCall], Operands]) -> AbstractContextManager[None]:
    """Let ``handle`` give the operands of every operation with weights."""
    masks: dict[str, MaskedWeight | None] = {}

    def operands(name: str, holder: Any, own: Any, *args: Any, **kwargs: Any) -> Operands:
        weight, bias, source, *terms = args
        folds = kwargs.get("fold") and holder.folds(*terms)
        if name not in masks:
            masks[name] = masked_weight(holder, weight)
        parameter, mask = masks[name] or (weight, None)

        def compute() -> Operands:
            return own(parameter if mask is None else parameter * mask, *args[1:], **kwargs)

        return handle(LayerCall(name, holder, parameter, bias, source, tuple(terms) if folds else None, compute, mask))

    return intercept(model, operands=operands)


def intercepting_activations(
    model: nn.Module, handle: Callable[[FakeQuantize, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """Let ``handle`` stand in for the rounding of every activation quantizer that is on. It gets the smoothed input."""

    def rounding(name: str, quantizer: FakeQuantize, own: Callable[..., Tensor], x: Tensor) -> Tensor:
        return handle(quantizer, x)

    return intercept(model, rounding=rounding)


@contextmanager
def in_float(model: nn.Module, handle: Tensor | None = None) -> Iterator[None]:
    """Round nothing, on the same fast path as when quantized, and with no switch changed.

    With a ``handle``, a zero that needs a gradient, every activation depends on that and no weight needs one.
    """
    with (
        intercepting_layers(model, LayerCall.detached_operands),
        intercepting_activations(model, lambda _, x: x if handle is None else x + handle.to(x)),
    ):
        yield


def activation_quantizers(model: nn.Module) -> dict[str, FakeQuantize]:
    return {name: each for name, each in quantizers(model).items() if not each.for_weight}


def require_quantizing(model: nn.Module) -> nn.Module:
    """``model``, if it is calibrated and rounds to grids that stay put."""
    found = quantizers(model).values()
    observing = any(each.observing and not each.for_weight for each in found)
    if observing or not any(each.calibrated and each.quantizing for each in found):
        raise ConfigError(
            "The model must be calibrated, with quantization on and observers off. Call fxquant.calibrate(model, "
            "batches) first, or enable_quantization(model) after calibrating by hand."
        )
    return model
