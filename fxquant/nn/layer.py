"""The quantized layer: a convolution, transposed convolution or linear layer, with the steps fused behind it.

    y = activation((bn(op(x, weight) + bias) * scale + shift) * output_factor)

How that is computed depends on the BN:

- If there is none, or it uses its running statistics, all that stands inside the activation is folded into one weight
  and one bias, exactly as exported.
- While it trains on batch statistics it runs by itself, and the weight is rounded to the grid that folding will give.
- With ``folds_batch_statistics``, a float pass gives the batch's statistics instead, and those are folded.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.batch_norm import is_fixed
from fxquant.nn.folding import DEAD_FACTOR, Constant, FoldedWeights, unfolded
from fxquant.nn.interception import is_intercepted
from fxquant.nn.layer_kinds import layer_kind
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowerable
from fxquant.utils.modules import extend

_ACTIVATIONS = {"relu": F.relu, "relu6": F.relu6}


class LayerInputs(NamedTuple):
    """All that one call computes with. The weight is read once, since a parametrization computes it at each read."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    source: FakeQuantize | None  # The quantizer that has rounded ``x``.
    scale: Constant = None
    shift: Constant = None
    output_size: list[int] | None = None


class QuantizedLayer(FoldedWeights):
    """Mixed into the user's own layer, which keeps its class, parameters, hooks and parametrizations."""

    fused_activation: str | None
    folds_batch_statistics = False
    sites: Any  # The quantizers for calls from untraced code, or None if only a graph calls this layer.

    @classmethod
    def adopt(cls, layer: nn.Module, bn: nn.Module | None = None, activation: str | None = None) -> "QuantizedLayer":
        """Turn ``layer`` into a quantized layer, in place. The inserter then gives it its quantizer."""
        if not isinstance(layer, cls):
            layer = extend(layer, cls)
            layer.sites = None
        vars(layer).update(bn=bn, fused_activation=activation, output_axis=layer_kind(layer).weight_axis)
        return layer

    def unfuse(self) -> None:
        self.bn = self.fused_activation = None

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        output_size: list[int] | None = None,
        *,
        planned: bool = False,
        unfused: bool = False,
        source: FakeQuantize | None = None,
        scale: Constant = None,
        shift: Constant = None,
    ) -> Tensor:
        """Return the output of the layer and its fused steps, or with ``unfused`` leave those steps to the caller.

        Only a graph passes the keywords. A call without ``planned`` is from the user's own code, and is handed to the
        graph that the layer belongs to, or else to its call sites.
        """
        if not planned:
            if (link := self.__dict__.get("_link")) is not None and link.serves(self):
                return link.call(self, "forward", (input,) if output_size is None else (input, output_size), {})
            if self.sites is not None:
                return self.sites.call_layer(self, input, output_size)
        inputs = LayerInputs(input, self.weight, self.bias, source, scale, shift, output_size)
        if self.merged and input.dim() != inputs.weight.dim():
            raise ConfigError(f"The BN after {self.owner!r} normalizes another axis here. Do not merge it.")
        if unfused:
            return self._before_fused_steps(inputs)
        if not self._can_fold(inputs):
            y = self.after_operation(self._without_folding(inputs), scale, shift)
        elif self.bn is None or is_fixed(self.bn):
            y = self.product(input, self.folded_operands(inputs), source, output_size)
        elif self.folds_batch_statistics:
            y = self._with_batch_statistics_folded(inputs, self.bn)
        else:
            y = self.after_operation(self.before_training_bn(inputs), scale, shift)
        return self.activate_(y)

    def is_active(self, source: FakeQuantize | None) -> bool:
        """Return whether the layer does anything that the float layer would not, given its input's quantizer."""
        quantizer = self.weight_fake_quant
        if quantizer.quantizing or quantizer.observing:
            return True
        return source is not None and (source.smoothing_scale is not None or source.input_factor is not None)

    def folded_operands(self, inputs: LayerInputs) -> Operands:
        """Return the weight and bias that the runtime holds."""
        return self.operands(inputs.weight, inputs.bias, inputs.source, inputs.scale, inputs.shift, fold=True)

    def before_training_bn(self, inputs: LayerInputs) -> Tensor:
        """Return the layer's output before BN, with the weight rounded to the folded grid."""
        weight = self.rounded_as_if_folded(inputs.weight, inputs.source, inputs.scale)
        return self._unfolded_product(inputs, Operands(weight, self.compensated(inputs.bias, weight, inputs.source)))

    @lowerable
    def product(
        self, x: Tensor, operands: Operands, source: FakeQuantize | None, output_size: list[int] | None
    ) -> Tensor:
        """Return the operation's result. ``source`` is the quantizer of ``x``, if the weight lies on a grid too."""
        return self.compute(x, operands.weight, operands.bias, output_size)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        """Return the result of the layer's own operation with the given weight and bias."""
        return layer_kind(self).run(x, weight, bias, output_size)

    def after_operation(self, y: Tensor, scale: Constant = None, shift: Constant = None) -> Tensor:
        """Apply, one by one, the steps that were not folded."""
        y = y if self.bn is None else self.bn(y)
        y = y if scale is None else y * scale
        y = y if shift is None else y + shift
        factor = self.output_factor
        return y if factor is None else (y * self._along_output(factor)).to(y.dtype)

    def activate_(self, y: Tensor) -> Tensor:
        """Apply the fused activation, in place where that is allowed."""
        name = self.fused_activation
        return y if name is None else _ACTIVATIONS[name](y, inplace=name == "relu" or not y.requires_grad)

    @lowerable
    def train(self, mode: bool = True) -> "QuantizedLayer":
        return super().train(mode)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.fused_activation}" if self.fused_activation else "")

    def _can_fold(self, inputs: LayerInputs) -> bool:
        """Return whether to fold. Without a batch axis, or on a sequence, BN acts on another axis than the channels."""
        if not self.is_active(inputs.source):
            return False
        if inputs.x.dim() == inputs.weight.dim():
            return True
        has_constants = inputs.scale is not None or inputs.shift is not None
        return self.bn is None and not (has_constants and layer_kind(self).spatial_dims)

    def _without_folding(self, inputs: LayerInputs) -> Tensor:
        """Return the layer's output before the fused steps, with a weight that is rounded without regard to them."""
        _, weight, bias, source, *_ = inputs
        operands = self.operands(weight, bias, source) if self.is_active(source) else Operands(weight, bias)
        return self._unfolded_product(inputs, operands)

    def _unfolded_product(self, inputs: LayerInputs, operands: Operands) -> Tensor:
        on_grid = self.folding_only_rescales  # Else the rounded weight may have been divided by BN's factor.
        return self.product(inputs.x, operands, inputs.source if on_grid else None, inputs.output_size)

    def _with_batch_statistics_folded(self, inputs: LayerInputs, bn: nn.Module) -> Tensor:
        """Return the output before the activation, with the statistics of a float pass folded in."""
        x, weight, bias, source, scale, shift, output_size = inputs
        rescaled = self.rescaled(weight, source)
        y = self.compute(x, rescaled, self.compensated(bias, rescaled, source), output_size)
        bn(y.detach())  # For its running statistics.
        statistics = torch.var_mean(y.float(), [axis for axis in range(y.dim()) if axis != 1], correction=0)
        operands = self.operands(weight, bias, source, scale, shift, fold=True, statistics=statistics)
        return self.compute(x, operands.weight, operands.bias, output_size)

    def _before_fused_steps(self, inputs: LayerInputs) -> Tensor:
        """Return the output that the fused steps, when the caller runs them, turn into what the whole layer gives."""
        if not self._can_fold(inputs):
            return self._without_folding(inputs)
        if self.bn is not None and not is_fixed(self.bn):
            return self.before_training_bn(inputs)
        x, weight, bias, source, scale, shift, output_size = inputs
        folded = self.folded_operands(inputs)
        if not self.folds(scale, shift):
            return self.product(x, folded, source, output_size)
        factor, offset = self.affine(weight, scale, shift)
        if is_intercepted(self):  # A handler must see the operation that the runtime has.
            y = self.product(x, folded, source, output_size)
            divisor = factor.masked_fill(factor.abs() < DEAD_FACTOR, 1)
            return ((y - self._along_output(offset)) / self._along_output(divisor)).to(y.dtype)
        assert folded.bias is not None
        weight = self.rescaled(weight, source)
        weight = unfolded(folded.weight, self.by_output_channel(factor, weight), weight)
        bias = torch.zeros_like(offset) if bias is None else bias
        bias_error = unfolded(folded.bias - (bias * factor + offset), factor, torch.zeros_like(offset))
        return self.compute(x, weight, (bias + bias_error).to(weight.dtype), output_size)

    def _along_output(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * layer_kind(self).spatial_dims)
