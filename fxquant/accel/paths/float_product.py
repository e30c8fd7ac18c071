"""A float convolution or linear layer that saves no operand that can be recomputed.

It is also the way by which a layer reaches the methods of other paths, and oneDNN's matrix product.
"""

import torch
from torch import Tensor

from fxquant.accel.products import BY_TORCH, geometry_of, method_for, product_type, with_backward
from fxquant.accel.recomputation import recomputation_of
from fxquant.accel.registry import fast_path
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import linear

MIN_MATRIX = 1 << 14  # A linear layer with fewer weights gains nothing from oneDNN.


@fast_path("float_product")
def applies(layer: QuantizedLayer, x: Tensor, operands: Operands, *others: object) -> bool:
    weight = operands.weight
    if product_type(layer, x, operands) is None:
        return False
    if recomputation_of(x) is not None or recomputation_of(weight) is not None:
        return True
    if weight.dim() == 2:
        return x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.numel() >= MIN_MATRIX
    return method_for(x, weight, geometry_of(layer)) is not BY_TORCH


@lowers(QuantizedLayer.product, when=applies)
def _product(layer: QuantizedLayer, x: Tensor, operands: Operands, *others: object) -> Tensor:
    dtype, geometry = product_type(layer, x, operands), geometry_of(layer)
    if recomputation_of(x) is None:  # Then autocast's narrower copy is the one to save.
        x = x.to(dtype)
    with torch.no_grad():
        bias = None if operands.bias is None else operands.bias.to(dtype)
        narrow, weight = x.to(dtype), operands.weight.to(dtype)
        if weight.dim() == 2:
            y = linear(narrow, weight, bias)
        else:
            y = method_for(narrow, weight, geometry).forward(narrow, weight, bias, geometry)
    return with_backward(y, x, operands, geometry)
