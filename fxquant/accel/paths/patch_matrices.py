"""The gradients of a convolution that cuts an image into patches, as matrix products.

oneDNN takes ten times as long for the gradient of so few input channels, which a learned scale on the image needs.
"""

import torch
from torch import Tensor

from fxquant.accel.products import Geometry, Gradients, Method, choose_method, convolve, matrix_gradients
from fxquant.accel.registry import fast_path
from fxquant.utils.lowering import lowers


@fast_path("patch_matrices")
def applies(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    _, channels, height, width = weight.shape
    is_tiling = geometry == Geometry((height, width)) and not (x.shape[2] % height or x.shape[3] % width)
    return is_tiling and channels <= 4 <= height and x.dtype == torch.float32


@lowers(choose_method, when=applies)
def _choose(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return Method(convolve, _backward)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    (height, width), order = geometry.stride, (0, 2, 4, 1, 3, 5)
    patches = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(order)
    of_x, of_weight, of_bias = matrix_gradients(grad.permute(0, 2, 3, 1), patches.flatten(3), weight.flatten(1), wanted)
    if of_x is not None:
        of_x = of_x.reshape(patches.shape).permute(0, 3, 1, 4, 2, 5).reshape(x.shape)
    return of_x, None if of_weight is None else of_weight.reshape(weight.shape), of_bias
