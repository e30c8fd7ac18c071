"""The gradients of a grouped convolution whose feature map is smaller than its kernel, from a padded input.

Given the padding as an option, oneDNN computes the weight's gradient by code that is a hundred times slower.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accel.layouts import is_channels_last
from fxquant.accel.products import Geometry, Gradients, Method, choose_method, convolution_gradients, convolve
from fxquant.accel.registry import fast_path
from fxquant.utils.lowering import lowers


@fast_path("padded_gradient")
def applies(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    small = geometry.groups > 1 and any(geometry.padding) and min(x.shape[2:]) < max(weight.shape[2:])
    return small and is_channels_last(x)


@lowers(choose_method, when=applies)
def _choose(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return Method(convolve, _backward)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    rows, columns = geometry.padding
    padded = F.pad(x, (columns, columns, rows, rows)).contiguous(memory_format=torch.channels_last)
    of_x, of_weight, of_bias = convolution_gradients(grad, padded, weight, geometry._replace(padding=(0, 0)), wanted)
    return None if of_x is None else F.pad(of_x, (-columns, -columns, -rows, -rows)), of_weight, of_bias
