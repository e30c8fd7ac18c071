"""2D convolutions and linear layers whose result is computed outside autograd, and is then given a backward pass.

That pass recomputes the operands where it can. It treats a linear layer as a 1x1 convolution.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel.conditions import may_skip
from fxquant.accel.recomputation import Recomputation, SavingContext, restore, save, stand_in
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowerable

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # Of the input, the weight and the bias.


class Geometry(NamedTuple):
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


POINTWISE = Geometry()


def geometry_of(layer: nn.Module) -> Geometry:
    if isinstance(layer, nn.Conv2d) and not isinstance(layer.padding, str):
        return Geometry(layer.stride, layer.padding, layer.dilation, layer.groups)
    return POINTWISE


def is_plain_call(layer: nn.Module, x: Tensor) -> bool:
    """Return whether ``geometry_of`` describes the layer, and ``x`` fits it. Else its own operation has to run."""
    if isinstance(layer, nn.Linear):
        return x.shape[-1:] == (layer.in_features,)
    if not isinstance(layer, nn.Conv2d) or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return False
    return x.dim() == 4 and x.shape[1] == layer.in_channels


def is_float32_product(layer: QuantizedLayer, x: Tensor, operands: Operands) -> bool:
    """Return whether a quantized layer's operation may be computed by the functions of this file."""
    if not (x.is_cpu and x.dtype == operands.weight.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return False
    own = layer.weight_fake_quant
    return (own.quantizing or own.observing) and x.numel() > 0 and is_plain_call(layer, x) and may_skip(layer)


def as_map(x: Tensor) -> Tensor:
    """Return the rows of a linear layer's input or output as one channels-last feature map."""
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def as_rows(x: Tensor, shape: torch.Size) -> Tensor:
    """Undo ``as_map`` for a tensor that had ``shape``, apart from its channels."""
    return x.permute(0, 2, 3, 1).reshape(*shape[:-1], -1)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return F.conv2d(x, weight, bias, *geometry)


def convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    return torch.ops.aten.convolution_backward.default(
        grad, x, weight, weight.shape[:1], *geometry[:3], False, [0, 0], geometry.groups, wanted
    )


class Method(NamedTuple):
    """A way to compute a convolution and its gradients."""

    forward: Callable[[Tensor, Tensor, Tensor | None, Geometry], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor, Geometry, list[bool]], Gradients]


BY_TORCH = Method(convolve, convolution_gradients)


@lowerable
def choose_method(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return BY_TORCH


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: SavingContext[Geometry],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: tuple[Tensor, Geometry, Recomputation | None, Recomputation | None],
    ) -> Tensor:
        y, ctx.state, for_x, for_weight = options
        save(ctx, for_x or x, for_weight or weight)
        return y.detach()

    @staticmethod
    def backward(ctx: SavingContext[Geometry], grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), geometry, wanted = restore(ctx), ctx.state, list(ctx.needs_input_grad[:3])
        if weight.dim() == 4:
            return *choose_method(x, weight, geometry).backward(grad, x, weight, geometry, wanted), None
        arguments = as_map(x), weight[..., None, None], geometry
        of_x, of_weight, of_bias = choose_method(*arguments).backward(as_map(grad), *arguments, wanted)
        of_x = None if of_x is None else as_rows(of_x, x.shape)
        return of_x, None if of_weight is None else of_weight.flatten(1), of_bias, None


def with_backward(
    y: Tensor, x: Tensor, operands: Operands, geometry: Geometry, recomputation: Recomputation | None = None
) -> Tensor:
    """Return the product ``y`` of ``x`` and ``operands`` as part of the autograd graph. ``recomputation`` gives x."""
    if not torch.is_grad_enabled():
        return y
    options = y, geometry, stand_in(x, recomputation), stand_in(operands.weight)
    return _Product.apply(x, operands.weight, operands.bias, options)
