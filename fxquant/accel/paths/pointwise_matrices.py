"""A 1x1 convolution of few positions as matrix products, since oneDNN's convolution is slow there."""

from torch import Tensor

from fxquant.accel.products import POINTWISE, Geometry, Gradients, Method, choose_method
from fxquant.accel.registry import fast_path
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import linear

_MAX_POSITIONS = 2048


@fast_path("pointwise_matrices")
def applies(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    return geometry == POINTWISE and x.numel() <= _MAX_POSITIONS * x.shape[1] and weight.shape[2:] == (1, 1)


@lowers(choose_method, when=applies)
def _choose(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return Method(_forward, _backward)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    grad, x = grad.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
    rows, of_weight = grad.flatten(0, 2), None
    if wanted[1]:  # The first operand is copied, so the narrower one goes there.
        pair = rows.T, x.flatten(0, 2).T
        of_weight = linear(*pair) if weight.shape[0] <= weight.shape[1] else linear(pair[1], pair[0]).T
    return (
        linear(rows, weight.flatten(1).T).view(x.shape).permute(0, 3, 1, 2) if wanted[0] else None,
        None if of_weight is None else of_weight.reshape(weight.shape),
        rows.sum(0) if wanted[2] else None,
    )
