"""A 2D convolution or linear layer on a CPU, by the fastest kernel, keeping little for the backward pass.

That pass makes its float operands again: from their recipes, or else the input from its 8-bit codes.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.accel import integer, small_maps
from fxquant.accel.codes import Codes, decode, encode
from fxquant.accel.integer import Finish, Geometry
from fxquant.accel.recipes import Recipe, recipe_of
from fxquant.accel.saving import keep, kept, stand_in
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.weights import Operands
from fxquant.utils.modules import has_hooks

_LARGE_MATRIX = 1 << 14  # A linear layer with fewer weights runs its own operation.


class _Product(torch.autograd.Function):
    """Gives a result that was computed outside the graph its place in it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
        y, ctx.geometry, for_x, for_weight = options
        keep(ctx, for_x or x, for_weight or weight)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = kept(ctx)
        wanted = list(ctx.needs_input_grad[:3])
        if weight.dim() == 4:
            return *small_maps.backward(grad, x, weight, ctx.geometry, wanted), None
        of_x, of_weight, of_bias = small_maps.backward(
            _as_map(grad), _as_map(x), weight[..., None, None], Geometry(), wanted
        )
        of_x = None if of_x is None else _as_rows(of_x, x.shape)
        return of_x, None if of_weight is None else of_weight.flatten(1), of_bias, None


def _as_map(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _as_rows(x: Tensor, shape: torch.Size) -> Tensor:
    return x.permute(0, 2, 3, 1).reshape(*shape[:-1], -1)


def geometry_of(layer: Any, x: Tensor) -> Geometry | None:
    """None for other layers, and for an input of which the layer's own operation should complain."""
    if isinstance(layer, nn.Linear):
        return Geometry() if x.shape[-1:] == (layer.in_features,) else None
    plain = isinstance(layer, nn.Conv2d) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    if plain and x.dim() == 4 and x.shape[1] == layer.in_channels:
        return Geometry(layer.stride, layer.padding, layer.dilation, layer.groups)
    return None


def fast_product(
    layer: Any, x: Tensor, operands: Operands, source: FakeQuantize | None, channels_last: bool
) -> Tensor | None:
    """The layer's result, or None if its own operation is to give it."""
    own, weight, bias = layer.weight_fake_quant, operands.weight, operands.bias
    active = own.quantizing or own.observing
    if not active or (geometry := geometry_of(layer, x)) is None or has_hooks(layer) or not x.numel():
        return None
    if not x.dtype == weight.dtype == torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    recipe = recipe_of(x)
    if source is not None and (found := _in_integers(x, recipe, operands, source, own, geometry)):
        y, recipe = found
        if weight.dim() == 4 and not (channels_last or any(t.stride(1) < t.stride(3) for t in (x, weight))):
            y = y.contiguous()
    elif channels_last or (weight.dim() == 2 and weight.numel() >= _LARGE_MATRIX):
        if torch.is_grad_enabled() and not (recipe or recipe_of(weight) or small_maps.has_detour(x, weight, geometry)):
            return None
        with torch.no_grad():
            y = small_maps.forward(x, weight, bias, geometry)
    else:
        return None
    if not torch.is_grad_enabled():
        return y
    return _Product.apply(x, weight, bias, (y, geometry, stand_in(x, recipe), stand_in(weight)))


def _in_integers(
    x: Tensor, recipe: Recipe | None, operands: Operands, source: FakeQuantize, own: FakeQuantize, geometry: Geometry
) -> tuple[Tensor, Recipe] | None:
    """The result, and the best recipe for ``x``; or None if the integer kernels would be slower or inexact."""
    if not (integer.pays(x, operands.weight, geometry) and integer.is_exact(source, own)):
        return None
    with torch.no_grad():
        if recipe and recipe.make is decode and operands.weight.dim() == 4:
            codes: Codes | None = Codes(*recipe.ingredients)
        else:
            layout = torch.contiguous_format if operands.weight.dim() == 2 else torch.channels_last
            codes = encode(x.contiguous(memory_format=layout), source)
        if codes is None or (y := on_codes(codes, operands, own, geometry, Finish())) is None:
            return None
    # Making a tensor from another that is itself made again is slow.
    return y, Recipe(decode, codes) if recipe is None or isinstance(recipe.ingredients[0], Recipe) else recipe


def on_codes(x: Codes, operands: Operands, own: FakeQuantize, geometry: Geometry, finish: Finish) -> Tensor | None:
    """None if the operands hold NaN, which has no code."""
    weight, bias, shape = operands.weight, operands.bias, x.values.shape
    if linear := weight.dim() == 2:
        x, weight = x._replace(values=_as_map(x.values)), weight[..., None, None]
    if (packed := operands.packed.get(shape)) is None:
        # A grid that follows the weight carries the weight's NaN in its scales.
        scales = (operands.weight_grid or own.grid()).scale
        suspects = (scales, bias, weight if own.needs_calibration else None)
        if not math.isfinite(sum(each.sum().item() for each in suspects if each is not None)):
            return None
        packed = integer.pack(weight, scales, x, geometry)
        operands.packed.clear()
        operands.packed[shape] = packed
    y = integer.convolve(x.values, packed, bias, geometry, finish)
    return _as_rows(y, shape) if linear else y
