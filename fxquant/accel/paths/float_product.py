"""A float convolution or linear layer that saves no operand that can be recomputed.

It is also the way by which a layer reaches the methods of other paths, and oneDNN's matrix product.
"""

import torch
from torch import Tensor

from fxquant.accel.layouts import is_channels_last
from fxquant.accel.products import BY_TORCH, choose_method, geometry_of, is_float32_product, with_backward
from fxquant.accel.recomputation import recomputation_of
from fxquant.accel.registry import fast_path
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import linear

MIN_MATRIX = 1 << 14  # A linear layer with fewer weights runs its own operation.


@fast_path("float_product")
def applies(layer: QuantizedLayer, x: Tensor, operands: Operands, *others: object) -> bool:
    weight = operands.weight
    if not is_float32_product(layer, x, operands):
        return False
    if weight.dim() == 2:
        return weight.numel() >= MIN_MATRIX
    if not is_channels_last(x):
        return False
    has_method = choose_method(x, weight, geometry_of(layer)) is not BY_TORCH
    return has_method or recomputation_of(x) is not None or recomputation_of(weight) is not None


@lowers(QuantizedLayer.product, when=applies)
def _product(layer: QuantizedLayer, x: Tensor, operands: Operands, *others: object) -> Tensor:
    weight, bias, geometry = operands.weight, operands.bias, geometry_of(layer)
    with torch.no_grad():
        if weight.dim() == 2:
            y = linear(x, weight, bias)
        else:
            y = choose_method(x, weight, geometry).forward(x, weight, bias, geometry)
    return with_backward(y, x, operands, geometry)
