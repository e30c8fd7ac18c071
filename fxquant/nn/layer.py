"""The quantized layer: a convolution, transposed convolution or linear layer, with what is fused behind it.

    y = activation((bn(op(x, weight) + bias) * scale + shift) * output_factor)

Whenever BN uses its running statistics, all that stands inside the activation is folded into one weight and one
bias, exactly as exported. While BN trains on batch statistics it runs by itself, and the weight is rounded to the
grid that folding will give:

- With free per-channel scales on -qmax..qmax, folding only rescales each channel's grid, so the plain weight is
  quantized and nothing is folded.
- On any other grid, weight * factor is quantized and divided by the factor again.

With ``folds_batch_statistics``, a float pass gives the batch's statistics instead, and those are folded.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel.product import fast_product
from fxquant.accel.reuse import forget, reused
from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.batch_norm import is_fixed, scale_and_shift
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.scheme import along, usable_scale
from fxquant.utils.modules import extend

_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
_ACTIVATIONS = {"relu": F.relu, "relu6": F.relu6}
Constant = Tensor | float | None


def weight_axis(layer: nn.Module) -> int:
    """The axis of the weight that holds the output channels (of one group, if the layer is transposed)."""
    return 1 if getattr(layer, "transposed", False) else 0


def weight_shape(layer: Any) -> tuple[int, ...]:
    """Without computing a parametrized weight."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    first, second = (
        (layer.in_channels, layer.out_channels) if layer.transposed else (layer.out_channels, layer.in_channels)
    )
    return first, second // layer.groups, *layer.kernel_size


def output_channels(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


class QuantizedLayer(QuantizedWeights):
    """Mixed into the user's own layer, which keeps its class, parameters, hooks and parametrizations."""

    weight: Tensor
    bias: Tensor | None
    bn: nn.Module | None  # It stays where the user's model has it, so it is no child of the layer.
    fused_activation: str | None
    folds_batch_statistics = False
    merged = False  # Whether a BN has been written into the weight.
    sites: Any  # The quantizers for calls from untraced code, or None if only a graph calls this layer.

    @classmethod
    def adopt(cls, layer: nn.Module, bn: nn.Module | None = None, activation: str | None = None) -> "QuantizedLayer":
        """Turn ``layer`` into a quantized layer, in place. The inserter then gives it its quantizer."""
        if not isinstance(layer, cls):
            extend(layer, cls).sites = None
        vars(layer).update(bn=bn, fused_activation=activation, output_axis=weight_axis(layer))
        return layer  # type: ignore[return-value]

    def unfuse(self) -> None:
        self.bn = self.fused_activation = None

    @property
    def output_factor(self) -> Tensor | None:
        """The factor by which equalization scales each output channel. The weight's quantizer keeps it."""
        return self.weight_fake_quant.input_factor

    def folds(self, scale: Constant = None, shift: Constant = None) -> bool:
        """Return whether anything stands between the operation and the activation."""
        return not (self.bn is None and scale is None and shift is None and self.output_factor is None)

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        output_size: list[int] | None = None,
        *,
        planned: bool = False,
        bare: bool = False,
        channels_last: bool = False,
        source: FakeQuantize | None = None,
        scale: Constant = None,
        shift: Constant = None,
    ) -> Tensor:
        """A graph passes ``planned``, and ``source``, the quantizer of the input.

        Any other caller gets the ``bare`` layer, without what is fused behind it, as it goes on to call BN by itself.
        """
        if not planned:
            if (link := self.__dict__.get("_link")) is not None and link.serves(self):
                return link.call(self, "forward", (input,) if output_size is None else (input, output_size), {})
            if self.sites is not None:
                return self.sites.call_layer(self, input, output_size)
        quantizer = self.weight_fake_quant
        rescales = source is not None and (source.smoothing_scale is not None or source.input_factor is not None)
        active = quantizer.quantizing or quantizer.observing or rescales
        if active and channels_last and input.dim() == 4 and input.is_cpu and not torch.compiler.is_exporting():
            input = input.contiguous(memory_format=torch.channels_last)
        weight, bias = self.weight, self.bias
        # Without a batch axis, or on a sequence, BN normalizes another axis than the layer's channels.
        foldable = input.dim() == weight.dim() or (self.bn is None and isinstance(self, nn.Linear))
        foldable = foldable or (self.bn is None and scale is None and shift is None)
        if self.merged and input.dim() != weight.dim():
            raise ConfigError(f"The BN after {self.owner!r} normalizes another axis here. Do not merge it.")
        if active and foldable and (self.bn is None or is_fixed(self.bn)):
            operands = self.folded(weight, bias, source, scale, shift)
            if bare and self.folds(scale, shift):
                return self._unfolded(input, operands, source, self.affine(weight, scale, shift), output_size)
            y = self.product(input, operands, source, output_size, channels_last)
        elif active and foldable and self.folds_batch_statistics and self.bn is not None and not bare:
            y = self.compute(input, self.rescaled(weight, source), bias, output_size)
            self.bn(y.detach())  # For its running statistics.
            statistics = torch.var_mean(y.float(), [axis for axis in range(y.dim()) if axis != 1], correction=0)
            operands = self.operands(weight, bias, source, scale, shift, fold=True, statistics=statistics)
            y = self.compute(input, operands.weight, operands.bias, output_size)
        else:
            if active and foldable:
                y = self.before_norm(input, weight, bias, source, scale, output_size, channels_last)
            else:
                operands = self.operands(weight, bias, source) if active else Operands(weight, bias)
                y = self.product(input, operands, source if self._folds_freely else None, output_size, channels_last)
            y = y if bare else self.after_operation(y, scale, shift)
        return y if bare else self.activate_(y)

    def after_operation(self, y: Tensor, scale: Constant = None, shift: Constant = None) -> Tensor:
        """Apply, one by one, the steps that are not folded in."""
        y = y if self.bn is None else self.bn(y)
        y = y if scale is None else y * scale
        y = y if shift is None else y + shift
        factor = self.output_factor
        return y if factor is None else (y * self._along_output(factor)).to(y.dtype)

    def _along_output(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * len(getattr(self, "kernel_size", ())))

    def _unfolded(
        self, x: Tensor, folded: Operands, source: FakeQuantize | None, affine: tuple[Tensor, Tensor], output_size: Any
    ) -> Tensor:
        """Return the output before BN and constants from which those steps make what the ``folded`` operands give."""
        factor, offset = affine
        dead = factor.abs() < 1e-12  # Such a channel keeps its float weight, so that gamma still gets a gradient.
        divisor = factor.masked_fill(dead, 1)
        if "operands" in vars(self):  # An exporter or a probe must see the operation that the runtime has.
            y = self.product(x, folded, source, output_size)
            return ((y - self._along_output(offset)) / self._along_output(divisor)).to(y.dtype)
        weight, bias = self.rescaled(self.weight, source), 0 if self.bias is None else self.bias
        rounded = folded.weight / self.by_output_channel(divisor, weight)
        weight = torch.where(self.by_output_channel(dead, weight), weight, rounded.to(weight.dtype))
        assert folded.bias is not None
        bias = bias + ((folded.bias - (bias * factor + offset)) / divisor).masked_fill(dead, 0)
        return self.compute(x, weight, bias.to(weight.dtype), output_size)

    def activate_(self, y: Tensor) -> Tensor:
        """The fused activation, in place where that is allowed."""
        name = self.fused_activation
        return y if name is None else _ACTIVATIONS[name](y, inplace=name == "relu" or not y.requires_grad)

    def folded(
        self, weight: Tensor, bias: Any, source: FakeQuantize | None, scale: Constant = None, shift: Constant = None
    ) -> Operands:
        """The operands with a fixed BN, ``scale`` and ``shift`` folded in."""
        terms = scale, shift
        return reused(self, source, terms, lambda: self.operands(weight, bias, source, *terms, fold=True))

    def before_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        source: FakeQuantize | None,
        scale: Constant = None,
        output_size: Any = None,
        channels_last: bool = True,
    ) -> Tensor:
        """What a BN that trains is given."""
        operands = Operands(self._unfolded_weight(self.rescaled(weight, source), scale), bias)
        return self.product(x, operands, source if self._folds_freely else None, output_size, channels_last)

    def product(
        self, x: Tensor, operands: Operands, source: FakeQuantize | None, output_size: Any, channels_last: bool = False
    ) -> Tensor:
        """``compute`` by the fastest way, unless an exporter, a compiler or a probe is to see the operation itself."""
        y = None
        if x.is_cpu and "operands" not in vars(self) and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            y = fast_product(self, x, operands, source, channels_last)
        return self.compute(x, operands.weight, operands.bias, output_size) if y is None else y

    def compute(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        """The layer's own operation with the given weight and bias."""
        if isinstance(self, nn.Linear):
            return F.linear(x, weight, bias)
        if not self.transposed:
            return self._conv_forward(x, weight, bias)
        dims = len(self.kernel_size)
        extra = self._output_padding(x, output_size, self.stride, self.padding, self.kernel_size, dims, self.dilation)
        return _TRANSPOSED[dims](x, weight, bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def operands(
        self,
        weight: Tensor,
        bias: Tensor | None,
        source: FakeQuantize | None,
        scale: Constant = None,
        shift: Constant = None,
        fold: bool = False,
        statistics: Any = None,
    ) -> Operands:
        """What the runtime computes with; with ``fold``, BN, ``scale`` and ``shift`` are part of it."""
        if not (fold and self.folds(scale, shift)):
            return self.quantize_operands(weight, bias, source)
        factor, offset = self.affine(weight, scale, shift, statistics)
        bias = (offset if bias is None else bias * factor + offset).to(weight.dtype)
        factor = self.by_output_channel(factor, weight)
        if self._folds_freely:
            return self.quantize_operands(weight, bias, source, factor)
        return self.quantize_operands((weight * factor).to(weight.dtype), bias, source)

    @property
    def _folds_freely(self: Any) -> bool:
        scheme = self.weight_fake_quant.scheme
        own_scales = scheme.per_channel and not scheme.block_size and (self.output_axis == 0 or self.groups == 1)
        any_scale = scheme.format.takes_any_scale and not scheme.pot_scale
        return own_scales and any_scale and scheme.quant_min == -scheme.quant_max

    def _unfolded_weight(self, weight: Tensor, scale: Constant) -> Tensor:
        if self._folds_freely:
            return self.weight_fake_quant(weight)
        factor = self.by_output_channel(self.affine(weight, scale, None)[0].detach(), weight)
        # A channel whose gamma is zero keeps its float weight, so that gamma still gets a gradient.
        dead = factor.abs() < 1e-12
        rounded = self.quantize_operands(weight * factor, None, None).weight / factor.masked_fill(dead, 1)
        return torch.where(dead, weight, rounded.to(weight.dtype))

    def affine(self, weight: Tensor, scale: Constant, shift: Constant, statistics: Any = None) -> tuple[Tensor, Tensor]:
        """The factor and the offset, each [channels], that stand between the operation and the activation."""
        if self.bn is None:
            factor = weight.new_ones(output_channels(self), dtype=torch.promote_types(weight.dtype, torch.float32))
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

    @torch.no_grad()
    def merge_bn(self) -> None:
        """Write the BN into the weight and the bias, and turn it into an ``Identity``."""
        weight, quantizer, norm = self.weight, self.weight_fake_quant, self.bn
        assert norm is not None
        factor, offset = scale_and_shift(norm)
        if self._folds_freely and quantizer.calibrated:  # Other grids are those of the folded weight already.
            quantizer.adopt(usable_scale(quantizer.grid().scale * factor.abs()), quantizer.zero_point)
        weight.mul_(self.by_output_channel(factor, weight))
        bias = offset if self.bias is None else self.bias * factor + offset
        self.bias, self.bn, self.merged = nn.Parameter(bias.to(weight.dtype), weight.requires_grad), None, True
        norm._parameters.clear()
        norm._buffers.clear()
        norm.__class__ = nn.Identity

    def by_output_channel(self: Any, factor: Tensor, weight: Tensor) -> Tensor:
        """A vector over the output channels, shaped to multiply the weight."""
        if self.output_axis == 0 or self.groups == 1:
            return along(factor, self.output_axis, weight.dim())
        by_input = factor.reshape(self.groups, -1).repeat_interleave(weight.shape[0] // self.groups, dim=0)
        return by_input.reshape(*weight.shape[:2], *[1] * (weight.dim() - 2))

    def train(self, mode: bool = True) -> "QuantizedLayer":
        if mode:
            forget(self)
        return super().train(mode)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.fused_activation}" if self.fused_activation else "")
