"""A 1x1 convolution of few positions as matrix products, since oneDNN's convolution is slow there."""

import torch
from torch import Tensor

from fxquant.accel.layouts import is_channels_last
from fxquant.accel.products import POINTWISE, Geometry, Gradients, Method, choose_method, matrix_gradients
from fxquant.accel.registry import fast_path
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import linear

_MAX_POSITIONS = 2048


@fast_path("pointwise_matrices")
def applies(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    small = geometry == POINTWISE and x.numel() <= _MAX_POSITIONS * x.shape[1] and weight.shape[2:] == (1, 1)
    return small and x.dtype == torch.float32 and is_channels_last(x)


@lowers(choose_method, when=applies)
def _choose(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return Method(_forward, _backward)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    rows = grad.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1), weight.flatten(1)
    of_x, of_weight, of_bias = matrix_gradients(*rows, wanted)
    of_x = None if of_x is None else of_x.permute(0, 3, 1, 2)
    return of_x, None if of_weight is None else of_weight.reshape(weight.shape), of_bias
