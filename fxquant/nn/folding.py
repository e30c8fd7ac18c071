"""Folding into a layer's weight and bias all that stands between its operation and its activation.

(bn(op(x, weight) + bias) * scale + shift) * output_factor  =  op(x, weight * factor) + bias * factor + offset
"""

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.batch_norm import FORMER_CLASS, Statistics, scale_and_shift
from fxquant.nn.layer_kinds import layer_kind
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.scheme import along, usable_scale
from fxquant.utils.lowering import lowerable

Constant = Tensor | float | None  # A ``scale`` or a ``shift`` from the graph: one value, or one for each channel.
DEAD_FACTOR = 1e-12


class FoldedWeights(QuantizedWeights):
    """The part of a quantized layer that makes its operands."""

    weight: Tensor
    bias: Tensor | None
    bn: nn.Module | None  # It stays where the user's model has it, so it is no child of the layer.
    merged = False  # Whether a BN has been written into the weight.

    @property
    def output_factor(self) -> Tensor | None:
        """The factor by which equalization scales each output channel. The weight's quantizer keeps it."""
        return self.weight_fake_quant.input_factor

    def folds(self, scale: Constant = None, shift: Constant = None) -> bool:
        """Return whether anything stands between the operation and the activation."""
        return not (self.bn is None and scale is None and shift is None and self.output_factor is None)

    @property
    def folding_only_rescales(self) -> bool:
        """Whether the folded weight has the codes of the plain one, as it does with a free scale for each channel."""
        scheme = self.weight_fake_quant.scheme
        own_scales = scheme.per_channel and not scheme.block_size and self._has_channel_axis
        any_scale = scheme.format.takes_any_scale and not scheme.pot_scale
        return own_scales and any_scale and scheme.quant_min == -scheme.quant_max

    @property
    def _has_channel_axis(self) -> bool:
        """Whether one axis of the weight lists all output channels. A grouped transposed convolution has none."""
        return self.output_axis == 0 or layer_kind(self).groups == 1

    def by_output_channel(self, factor: Tensor, weight: Tensor) -> Tensor:
        """Return a vector over the output channels in a shape that multiplies the weight."""
        if self._has_channel_axis:
            return along(factor, self.output_axis, weight.dim())
        groups = layer_kind(self).groups
        by_input = factor.reshape(groups, -1).repeat_interleave(weight.shape[0] // groups, dim=0)
        return by_input.reshape(*weight.shape[:2], *[1] * (weight.dim() - 2))

    def affine(
        self, weight: Tensor, scale: Constant, shift: Constant, statistics: Statistics | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the factor and the offset, each [channels], that stand between the operation and the activation."""
        if self.bn is None:
            dtype = torch.promote_types(weight.dtype, torch.float32)
            factor = weight.new_ones(layer_kind(self).output_channels, dtype=dtype)
            offset = torch.zeros_like(factor)
        else:
            factor, offset = scale_and_shift(self.bn, statistics)
        if scale is not None:
            scale = scale.reshape(-1) if isinstance(scale, Tensor) else scale
            factor, offset = factor * scale, offset * scale
        if shift is not None:
            offset = offset + (shift.reshape(-1) if isinstance(shift, Tensor) else shift)
        if (equalizing := self.output_factor) is not None:
            factor, offset = factor * equalizing, offset * equalizing
        return factor, offset

    @lowerable
    def operands(
        self,
        weight: Tensor,
        bias: Tensor | None,
        source: FakeQuantize | None,
        scale: Constant = None,
        shift: Constant = None,
        *,
        fold: bool = False,
        statistics: Statistics | None = None,
    ) -> Operands:
        """Return the rounded weight and bias. With ``fold``, they include BN, ``scale`` and ``shift``."""
        if not (fold and self.folds(scale, shift)):
            return self.quantize_operands(weight, bias, source)
        factor, offset = self.affine(weight, scale, shift, statistics)
        bias = (offset if bias is None else bias * factor + offset).to(weight.dtype)
        factor = self.by_output_channel(factor, weight)
        if self.folding_only_rescales:
            return self.quantize_operands(weight, bias, source, factor)
        return self.quantize_operands((weight * factor).to(weight.dtype), bias, source)

    @lowerable
    def rounded_as_if_folded(self, weight: Tensor, source: FakeQuantize | None, scale: Constant) -> Tensor:
        """Return the plain weight with the rounding errors that it will have once BN and ``scale`` are folded in."""
        weight = self.rescaled(weight, source)
        if self.folding_only_rescales:
            return self.weight_fake_quant(weight)
        factor = self.by_output_channel(self.affine(weight, scale, None)[0].detach(), weight)
        return unfolded(self.quantize_operands(weight * factor, None, None).weight, factor, weight)

    @torch.no_grad()
    def merge_bn(self) -> None:
        """Write the BN into the weight and the bias, and turn it into an ``Identity``."""
        weight, quantizer, norm = self.weight, self.weight_fake_quant, self.bn
        assert norm is not None
        factor, offset = scale_and_shift(norm)
        if self.folding_only_rescales and quantizer.calibrated:  # Other grids are those of the folded weight already.
            quantizer.adopt(usable_scale(quantizer.grid().scale * factor.abs()), quantizer.zero_point)
        weight.mul_(self.by_output_channel(factor, weight))
        bias = offset if self.bias is None else self.bias * factor + offset
        self.bias, self.bn, self.merged = nn.Parameter(bias.to(weight.dtype), weight.requires_grad), None, True
        norm._parameters.clear()
        norm._buffers.clear()
        vars(norm).pop(FORMER_CLASS, None)
        norm.__class__ = nn.Identity


def unfolded(folded: Tensor, factor: Tensor, where_dead: Tensor) -> Tensor:
    """Return ``folded / factor``, or ``where_dead`` in the channels whose factor is zero.

    Such a channel keeps its float weight in this way, so that its gamma still gets a gradient.
    """
    dead = factor.abs() < DEAD_FACTOR
    return torch.where(dead, where_dead, (folded / factor.masked_fill(dead, 1)).to(where_dead.dtype))
