"""The forward pass of a dense convolution or a linear layer on INT8 kernels. Its input may be saved as 8-bit codes."""

import torch
from torch import Tensor

from fxquant.accel import int8
from fxquant.accel.codes import Codes, decode, encode, unsigned_grid
from fxquant.accel.layouts import has_channels_innermost, in_layout, is_channels_last
from fxquant.accel.products import geometry_of, product_type, with_backward
from fxquant.accel.recomputation import Recomputation, recomputation_of
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowers

# Making the codes pays only if each input, and each weight, is in this many products.
_USES_OF_INPUT, _USES_OF_WEIGHT = 128, 192
MIN_PRODUCTS = 1 << 26  # In training, where every call packs the weight, there must also be this many in all.


@fast_path("integer_product")
def applies(layer: QuantizedLayer, x: Tensor, operands: Operands, source: FakeQuantize | None, _: object) -> bool:
    if source is None or not x.is_cpu or operands.weight.dim() not in (2, 4):
        return False
    weight, geometry = operands.weight, geometry_of(layer)
    windows = weight.shape[1] * geometry.stride[0] * geometry.stride[1]
    if geometry.groups > 1 or weight.numel() < _USES_OF_INPUT * windows or x.numel() < _USES_OF_WEIGHT * windows:
        return False
    if product_type(layer, x, operands) is not torch.float32:
        return False
    pays = not torch.is_grad_enabled() or x.numel() // windows * weight.numel() >= MIN_PRODUCTS
    return pays and int8.is_exact(source, layer.weight_fake_quant)


@lowers(QuantizedLayer.product, when=applies)
def _product(layer: QuantizedLayer, x: Tensor, operands: Operands, source: FakeQuantize, _: object) -> Tensor:
    weight, geometry, recomputation = operands.weight, geometry_of(layer), recomputation_of(x)
    is_linear = weight.dim() == 2
    with torch.no_grad():
        first = recomputation and recomputation.inputs[0]
        if isinstance(first, Tensor) and first.dtype == torch.uint8 and not is_linear:  # A fused step has kept them.
            codes = None if x.sum().isnan() else Codes(first, *unsigned_grid(source))
        else:
            codes = encode(x.contiguous() if is_linear else x.contiguous(memory_format=torch.channels_last), source)
        y = codes and int8.multiply(codes, operands, layer.weight_fake_quant, geometry, int8.Epilogue())
    if codes is None or not isinstance(y, Tensor):  # An operand holds NaN.
        return layer.compute(x, weight, operands.bias, None)
    if not (is_linear or is_channels_last(x) or has_channels_innermost(x) or has_channels_innermost(weight)):
        y = in_layout(y, torch.contiguous_format)
    # Recomputing a tensor from another that is itself recomputed is slow.
    if recomputation is None or isinstance(recomputation.inputs[0], Recomputation):
        recomputation = Recomputation(decode, codes)
    return with_backward(y, x, operands, geometry, recomputation)
