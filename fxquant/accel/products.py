"""Convolutions and linear layers whose result is computed outside autograd, and is then given a backward pass.

That pass recomputes the operands where it can. Under autocast, it converts them to the result's type.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxquant.accel.conditions import autocast_type, is_plain_float, may_skip
from fxquant.accel.recomputation import Precomputed, Recomputation, SavingContext, restore, stand_in
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowerable
from fxquant.utils.matmul import linear

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # Of the input, the weight and the bias.


class Geometry(NamedTuple):
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


POINTWISE = Geometry()
_SMALL_SHARE = 8  # A weight that is this many times smaller than its input is not worth rounding again.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def geometry_of(layer: nn.Module) -> Geometry:
    if isinstance(layer, _CONVOLUTIONS) and not isinstance(layer.padding, str):
        return Geometry(layer.stride, layer.padding, layer.dilation, layer.groups)
    return POINTWISE


def is_plain_call(layer: nn.Module, x: Tensor) -> bool:
    """Return whether ``geometry_of`` describes the layer, and ``x`` fits it. Else its own operation has to run."""
    if isinstance(layer, nn.Linear):
        return x.shape[-1:] == (layer.in_features,)
    if not isinstance(layer, _CONVOLUTIONS) or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    return x.dim() == len(layer.stride) + 2 and x.shape[1] == layer.in_channels


def product_type(layer: QuantizedLayer, x: Tensor, operands: Operands) -> torch.dtype | None:
    """Return the type of a quantized layer's result, if the functions of this file may compute its operation."""
    own, dtype = layer.weight_fake_quant, operands.weight.dtype
    if not (is_plain_float(x) and is_plain_float(operands.weight) and (own.quantizing or own.observing)):
        return None
    if not (is_plain_call(layer, x) and may_skip(layer)):
        return None
    return autocast_type(x) or (dtype if dtype == x.dtype else None)


def as_map(x: Tensor) -> Tensor:
    """Return the rows of a linear layer's input or output as one channels-last feature map."""
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def as_rows(x: Tensor, shape: torch.Size) -> Tensor:
    """Undo ``as_map`` for a tensor that had ``shape``, apart from its channels."""
    return x.permute(0, 2, 3, 1).reshape(*shape[:-1], -1)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return torch.convolution(x, weight, bias, *geometry[:3], False, [0] * (x.dim() - 2), geometry.groups)


def convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    return torch.ops.aten.convolution_backward.default(
        grad, x, weight, weight.shape[:1], *geometry[:3], False, [0] * (x.dim() - 2), geometry.groups, wanted
    )


class Method(NamedTuple):
    """A way to compute a convolution and its gradients."""

    forward: Callable[[Tensor, Tensor, Tensor | None, Geometry], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor, Geometry, list[bool]], Gradients]


BY_TORCH = Method(convolve, convolution_gradients)


@lowerable
def choose_method(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return BY_TORCH


def method_for(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    """Return the method for any convolution. Those besides torch's avoid weak spots of oneDNN in two dimensions."""
    return choose_method(x, weight, geometry) if x.is_cpu and x.dim() == 4 else BY_TORCH


class _Product(Precomputed):
    @staticmethod
    def backward(ctx: SavingContext[Geometry], grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), geometry, wanted = restore(ctx), ctx.state, list(ctx.needs_input_grad[1:])
        x, weight = x.to(grad.dtype), weight.to(grad.dtype)
        if weight.dim() == 2:
            return None, *matrix_gradients(grad, x, weight, wanted)
        return None, *method_for(x, weight, geometry).backward(grad, x, weight, geometry, wanted)


def matrix_gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Gradients:
    """Return the gradients of a linear layer."""
    rows, of_weight = grad.reshape(-1, grad.shape[-1]), None
    if wanted[1]:  # oneDNN copies the first operand, so the narrower one goes there.
        pair = rows.T, x.reshape(-1, x.shape[-1]).T
        of_weight = linear(*pair) if len(weight) <= weight.shape[1] or not x.is_cpu else linear(pair[1], pair[0]).T
    return linear(rows, weight.T).view(x.shape) if wanted[0] else None, of_weight, rows.sum(0) if wanted[2] else None


def with_backward(
    y: Tensor, x: Tensor, operands: Operands, geometry: Geometry, recomputation: Recomputation | None = None
) -> Tensor:
    """Return the product ``y`` of ``x`` and ``operands`` as part of the autograd graph. ``recomputation`` gives x."""
    if not torch.is_grad_enabled():
        return y
    matters = operands.weight.numel() * _SMALL_SHARE > x.numel()
    for_x, for_weight = stand_in(x, recomputation), stand_in(operands.weight) if matters else None
    return _Product.apply((y, geometry, for_x or x, for_weight or operands.weight), x, operands.weight, operands.bias)
