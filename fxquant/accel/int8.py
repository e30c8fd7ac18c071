"""Convolutions on oneDNN's INT8 kernels, as both operands lie on their grids anyway.

The result is the float layer's up to its last bit, in half the time or less.
"""

import functools
import math
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.accel.codes import Codes, has_codes, highest_code
from fxquant.accel.compiler import Kernel
from fxquant.accel.conditions import gives_8_bit_codes, has_onednn
from fxquant.accel.layouts import dense_view, is_dense, shaped_like
from fxquant.accel.products import POINTWISE, Geometry, as_map, as_rows
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.weights import Operands


class Epilogue(NamedTuple):
    """What the kernel does to its result: an activation, by oneDNN's name, and with no dtype, rounding to uint8."""

    scale: float = 1.0
    zero_point: int = 0
    dtype: torch.dtype | None = torch.float32
    activation: str = "none"
    bounds: tuple[float, ...] = ()


class _Packed(NamedTuple):
    """A weight in the layout that the kernel wants for an input of one shape."""

    codes: Tensor
    scales: Tensor  # The input's scale times each output channel's.
    zero_points: Tensor
    input_zero_point: int
    input_shape: torch.Size


_PACKED: weakref.WeakKeyDictionary[Operands, _Packed] = weakref.WeakKeyDictionary()


def is_exact(source: FakeQuantize, own: FakeQuantize) -> bool:
    """Return whether the kernels give the exact product of the codes of an input and of a weight."""
    scheme = own.scheme
    if not (has_codes(source) and gives_8_bit_codes(own) and scheme.signed) or scheme.block_size:
        return False
    return highest_code(source) * -scheme.quant_min <= largest_product()


def multiply(x: Codes, operands: Operands, own: FakeQuantize, geometry: Geometry, epilogue: Epilogue) -> Tensor | None:
    """Return the layer's output, or None if its operands hold NaN, which has no code. ``own`` rounded the weight."""
    weight, bias, shape = operands.weight, operands.bias, x.values.shape
    if is_linear := weight.dim() == 2:
        x, weight = x._replace(values=as_map(x.values)), weight[..., None, None]
    packed = _PACKED.get(operands)
    if packed is None or packed.input_shape != x.values.shape:
        # A grid that follows the weight carries the weight's NaN in its scales.
        scales = (operands.weight_grid or own.grid()).scale
        suspects = (scales, bias, weight if own.needs_calibration else None)
        if not math.isfinite(sum(each.sum().item() for each in suspects if each is not None)):
            return None
        packed = _PACKED[operands] = _pack(weight, scales, x, geometry)
    y = _convolve(x.values, packed, bias, geometry, epilogue)
    return as_rows(y, shape) if is_linear else y


@functools.cache
def largest_product() -> int:
    """Return the largest product of two codes that this CPU sums exactly. Without VNNI, pairs must fit 16 bits."""
    scales = torch.arange(1, 33, dtype=torch.float32, device="cpu")
    weight = 127 * scales.reshape(-1, 1, 1, 1).expand(32, 32, 1, 1)
    for code in (255, 127) if has_onednn() else ():
        codes = scales.new_full((1, 32, 4, 4), code, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
        try:
            packed = _pack(weight, scales, Codes(codes, scales.new_ones(1), scales.new_zeros(1)), POINTWISE)
            result = _convolve(codes, packed, None, POINTWISE, Epilogue())
        except (AttributeError, RuntimeError):  # This build of torch lacks the operators.
            break
        if (result == 32 * code * weight[:, 0]).all():
            return 255 * 128 if code == 255 else 2**14 - 1
    return 0


@Kernel
def _weight_codes(rows: Tensor, scales: Tensor) -> Tensor:
    return (rows / scales[:, None]).round_().to(torch.int8)


def _pack(weight: Tensor, scales: Tensor, x: Codes, geometry: Geometry) -> _Packed:
    """Return a weight that lies on the grid of ``scales``, laid out for an input like ``x``."""
    weight, count = weight if is_dense(weight) else weight.contiguous(), weight.shape[0]
    scales, zero_point, shape = scales.expand(count).contiguous(), int(x.zero_point), x.values.shape
    rows = dense_view(weight, weight, weight.numel() // count)
    codes = shaped_like((_weight_codes if min(rows.shape) > 1 else _weight_codes.eager)(rows, scales), weight)
    # The layout does not depend on the scales, and torch would read them one at a time. So it is given only one.
    codes = torch.ops.onednn.qconv_prepack(codes, scales.new_ones(1), 1.0, zero_point, *geometry, shape)
    return _Packed(codes, scales * x.scale, scales.new_zeros(count, dtype=torch.long), zero_point, shape)


def _convolve(codes: Tensor, weight: _Packed, bias: Tensor | None, geometry: Geometry, epilogue: Epilogue) -> Tensor:
    return torch.ops.onednn.qconv_pointwise.default(
        codes, 1.0, weight.input_zero_point, *weight[:3], bias, *geometry, *epilogue, ""
    )
