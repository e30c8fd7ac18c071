"""The float convolution and its gradients, with detours on small feature maps, where oneDNN's choices are slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accel.integer import Geometry
from fxquant.accel.matmul import linear

_FEW_POSITIONS = 2048
_POINTWISE = Geometry()


def _is_small_pointwise(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    return geometry == _POINTWISE and weight.shape[2:] == (1, 1) and x.numel() <= _FEW_POSITIONS * x.shape[1]


def has_detour(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether ``backward`` differs from what autograd would do."""
    return weight.dim() == 2 or _is_small_pointwise(x, weight, geometry) or _is_under_kernel(x, weight, geometry)


def _is_under_kernel(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """With a map smaller than the kernel, the weight's gradient takes a path that is a hundred times slower."""
    return geometry.groups > 1 and any(geometry.padding) and min(x.shape[2:]) < max(weight.shape[2:])


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if weight.dim() == 2:
        return linear(x, weight, bias)
    if _is_small_pointwise(x, weight, geometry):
        return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    return F.conv2d(x, weight, bias, *geometry)


def backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> tuple[Any, ...]:
    """The gradients of the input, the weight and the bias of a convolution."""
    if _is_small_pointwise(x, weight, geometry):
        return _backward_as_matrices(grad, x, weight, wanted)
    if _is_under_kernel(x, weight, geometry):
        rows, columns = geometry.padding
        padded = F.pad(x, (columns, columns, rows, rows)).contiguous(memory_format=torch.channels_last)
        of_x, *rest = backward(grad, padded, weight, geometry._replace(padding=(0, 0)), wanted)
        return of_x if of_x is None else F.pad(of_x, (-columns, -columns, -rows, -rows)), *rest
    return torch.ops.aten.convolution_backward.default(
        grad, x, weight, weight.shape[:1], *geometry[:3], False, [0, 0], geometry.groups, wanted
    )


def _backward_as_matrices(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Any, ...]:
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
