"""The weight and bias of a convolution or matrix product, as the runtime holds them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.scheme import Grid, QuantizeScheme, along, split_blocks, usable_scale
from fxquant.utils.lowering import lowerable

BIAS_LIMIT = 1 << 30  # Half of int32's range; the other half is left for the sum of products.
_NARROW_BIAS = QuantizeScheme(pot_scale=True)


@dataclass(frozen=True, eq=False)
class Operands:
    """A weight and a bias, each with the grid that it lies on, if any."""

    weight: Tensor
    bias: Tensor | None
    weight_grid: Grid | None = None
    bias_grid: Grid | None = None


class QuantizedWeights(nn.Module):
    """Quantizes the weight and bias of one operation. Called as a module, it serves a functional operation."""

    weight_fake_quant: FakeQuantize
    bias_bit: int  # 32 for the accumulator's grid, 8 for a power-of-two grid of its own, 0 for float.
    owner: str  # The name by which a config selects this operation.
    output_axis: int  # Of the weight: 1 for a transposed convolution or a plain matrix product, else 0.

    def __init__(self, quantizer: FakeQuantize, bias_bit: int, output_axis: int, owner: str) -> None:
        super().__init__()
        self.weight_fake_quant, self.bias_bit, self.output_axis = quantizer, bias_bit, output_axis
        self.owner = owner

    def forward(
        self, weight: Tensor, bias: Tensor | None = None, source: FakeQuantize | None = None
    ) -> tuple[Tensor, Tensor | None]:
        operands = self.operands(weight, bias, source)
        return operands.weight, operands.bias

    @lowerable
    def operands(self, weight: Tensor, bias: Tensor | None, source: FakeQuantize | None) -> Operands:
        """Return the rounded weight and bias. ``source`` is the quantizer of the operation's input."""
        return self.quantize_operands(weight, bias, source)

    def rescaled(self, weight: Tensor, source: FakeQuantize | None) -> Tensor:
        """Return the weight that undoes the equalization factor and the smoothing scale of its input's quantizer."""
        if source is not None and source.input_factor is not None:
            weight = (weight / self.by_input_channel(source.input_factor, weight)).to(weight.dtype)
        if source is None or source.smoothing_scale is None or source.inverse_smoothing_scale is not None:
            return weight
        return (weight / self.by_input_channel(source.smoothing_scale, weight)).to(weight.dtype)

    def compensated(self, bias: Tensor | None, weight: Tensor, source: FakeQuantize | None) -> Tensor | None:
        """Return the bias that, together with this weight, undoes the offset of its input's quantizer."""
        if source is None or source.offset is None:
            return bias
        shift = source.offset * weight.movedim(self.output_axis, 0).flatten(1).sum(1, dtype=torch.float32)
        return -shift.to(weight.dtype) if bias is None else (bias - shift).to(bias.dtype)

    def by_input_channel(self, values: Tensor, weight: Tensor) -> Tensor:
        """Return a vector over the input channels in a shape that multiplies the weight."""
        if self.output_axis == 1:
            return along(values, 0, weight.dim())
        by_group = values.reshape(-1, weight.shape[1], *[1] * (weight.dim() - 2))
        return by_group if len(by_group) == 1 else by_group.repeat_interleave(len(weight) // len(by_group), dim=0)

    def quantize_operands(
        self, weight: Tensor, bias: Tensor | None, source: FakeQuantize | None, factor: Tensor | None = None
    ) -> Operands:
        """Quantize ``weight``. A ``factor``, which broadcasts along the grid's axis, then rescales it with its grid."""
        quantizer = self.weight_fake_quant
        if quantizer.scheme.block_size:
            return self._in_blocks(self.rescaled(weight, source), bias)
        rounded = quantizer(self.rescaled(weight, source))
        if factor is not None:
            rounded = (rounded * factor).to(weight.dtype)
        bias = self.compensated(bias, rounded, source)
        if not quantizer.quantizing or not weight.is_floating_point():
            return Operands(rounded, bias)
        grid = own_grid = quantizer.grid()
        if factor is not None:
            grid = replace(grid, scale=usable_scale(grid.scale * factor.detach().abs().reshape(-1).float()))
        bias_grid = None
        if bias is not None and self.bias_bit == 8:
            ends = (each.float().reshape(1) for each in bias.detach().aminmax())
            bias_grid = _NARROW_BIAS.grid(*_NARROW_BIAS.fit(*ends), None)
        elif bias is not None and source is not None and self.has_int32_bias(source):
            grid, bias_grid = fit_bias(grid, bias.detach(), source.grid().scale)
        if grid is not own_grid:
            rounded = fake_quantize(rounded, grid, clips=False)
        if bias is None or bias_grid is None or not self.bias_bit:
            return Operands(rounded, bias, grid)
        return Operands(rounded, fake_quantize(bias, bias_grid, clips=False), grid, bias_grid)

    def _in_blocks(self, weight: Tensor, bias: Tensor | None) -> Operands:
        """Quantize a matrix in blocks. To the quantizer each block is a channel, unless its format has its own."""
        quantizer, rows = self.weight_fake_quant, weight.movedim(self.output_axis, 0)
        size, length = quantizer.scheme.block_size, rows.shape[1]
        blocks = split_blocks(rows, size).reshape(-1, size)
        rounded = quantizer(blocks).reshape(len(rows), -1)[:, :length].movedim(0, self.output_axis)
        if not quantizer.quantizing:
            return Operands(rounded, bias)
        grid = quantizer.grid().in_blocks(blocks)
        scale, zero_point = (
            each.reshape(len(rows), -1).movedim(0, self.output_axis) for each in (grid.scale, grid.zero_point)
        )
        grid = replace(grid, scale=scale, zero_point=zero_point, axis=1 - self.output_axis)
        return Operands(rounded, bias, replace(grid, block_size=size, length=length))

    def has_int32_bias(self, source: FakeQuantize) -> bool:
        """Return whether the bias must fit an int32 accumulator. A float bias has to only in eval mode."""
        if (self.training and not self.bias_bit) or not source.quantizing or source.axis is not None:
            return False
        if source.scheme.dynamic:  # The bias is added in float, after the product has been scaled.
            return False
        return all(each.bitwidth <= 8 and each.scheme.format.is_integer for each in (source, self.weight_fake_quant))


def fit_bias(grid: Grid, bias: Tensor, input_scale: Tensor) -> tuple[Grid, Grid]:
    """Return the weight's grid and the bias's, which has int32 codes with the step input_scale * weight_scale.

    In a dead channel that step is too fine to hold the bias. Runtimes round even a float bias to it, and overflow.
    Such a channel's products vanish beside its bias, so its step widens until its weights are all zero.
    """
    # Several output channels share a weight scale when it is per tensor, or in a grouped transposed convolution.
    sharing = bias.numel() // grid.scale.numel()
    needed = bias.abs().reshape(sharing, -1).amax(0).float() / (input_scale * BIAS_LIMIT)
    wider = torch.exp2(needed.log2().ceil() + (9 if sharing == 1 else 0))
    scale = torch.where(needed > grid.scale, wider, grid.scale)
    step = input_scale * (scale if grid.axis is None else scale.repeat(sharing))
    bias_grid = Grid(step, torch.zeros_like(step), -BIAS_LIMIT, BIAS_LIMIT, None if grid.axis is None else 0)
    return replace(grid, scale=scale), bias_grid
