"""Convolutions on oneDNN's INT8 kernels, as both operands lie on their grids anyway.

The result is the float layer's up to its last bit, in half the time or less.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant.accel.activations import BOUNDS
from fxquant.accel.codes import Codes, has_codes, highest_code
from fxquant.accel.compiler import Kernel
from fxquant.accel.matmul import has_onednn
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.kernels import dense_view, is_dense

# Making the codes pays only if each input, and each weight, is in this many products.
_USES_OF_INPUT, _USES_OF_WEIGHT = 128, 192
_PRODUCTS = 1 << 26  # In training, where every call packs the weight, there must also be this many in all.
_ONE = torch.ones(1, dtype=torch.float32, device="cpu")


class Geometry(NamedTuple):
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


class Packed(NamedTuple):
    """A weight as the kernel wants it."""

    codes: Any
    scales: Tensor  # The input's scale times each output channel's.
    zero_points: Tensor
    input_zero_point: int


class Finish(NamedTuple):
    """What the kernel does to its result: an activation, by oneDNN's name, and perhaps rounding to uint8."""

    scale: float = 1.0
    zero_point: int = 0
    dtype: torch.dtype | None = torch.float32
    activation: str = "none"
    bounds: tuple[float, ...] = ()


@Kernel
def _weight_codes(rows: Tensor, scales: Tensor) -> Tensor:
    return (rows / scales[:, None]).round_().to(torch.int8)


def pack(weight: Tensor, scales: Tensor, x: Codes, geometry: Geometry) -> Packed:
    """A weight that lies on the grid of ``scales``, laid out for an input like ``x``."""
    weight, count = weight if is_dense(weight) else weight.contiguous(), weight.shape[0]
    scales, zero_point = scales.expand(count).contiguous(), int(x.zero_point)
    rows = dense_view(weight, weight, weight.numel() // count)
    codes = (_weight_codes if min(rows.shape) > 1 else _weight_codes.eager)(rows, scales)
    # The layout does not depend on the scales, and torch would read them one at a time.
    codes = torch.ops.onednn.qconv_prepack(
        codes.as_strided(weight.shape, weight.stride()), _ONE, 1.0, zero_point, *geometry, x.values.shape
    )
    return Packed(codes, scales * x.scale, torch.zeros(count, dtype=torch.long), zero_point)


def convolve(codes: Tensor, weight: Packed, bias: Tensor | None, geometry: Geometry, finish: Finish) -> Tensor:
    return torch.ops.onednn.qconv_pointwise.default(
        codes, 1.0, weight.input_zero_point, *weight[:3], bias, *geometry, *finish, ""
    )


def finishing(activation: str | None) -> Finish:
    if activation in BOUNDS:
        return Finish(activation="hardtanh", bounds=BOUNDS[activation]) if activation else Finish()
    return Finish(activation="swish" if activation == "silu" else str(activation))


def finishing_in_codes(activation: str | None, sink: FakeQuantize, scale: Tensor, zero_point: Tensor) -> Finish | None:
    """None if the kernel cannot round to that grid of ``sink``. By itself it only clamps to 0..255."""
    step, zero, last = scale.item(), int(zero_point), highest_code(sink)
    finish = finishing(activation)._replace(scale=step, zero_point=zero, dtype=None)
    if not math.isfinite(step) or activation not in BOUNDS:
        return finish if math.isfinite(step) and last == 255 else None
    low, high = BOUNDS[activation]
    return finish._replace(activation="hardtanh", bounds=(max(low, -zero * step), min(high, (last - zero) * step)))


@functools.cache
def largest_product() -> int:
    """The largest product of two codes that this CPU sums exactly: without VNNI, pairs of them must fit 16 bits."""
    scales = torch.arange(1.0, 33)
    weight = 127 * scales.reshape(-1, 1, 1, 1).expand(32, 32, 1, 1)
    for code in (255, 127) if has_onednn() else ():
        codes = torch.full((1, 32, 4, 4), code, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
        try:
            packed = pack(weight, scales, Codes(codes, _ONE, _ONE - 1), Geometry())
            result = convolve(codes, packed, None, Geometry(), Finish())
        except (AttributeError, RuntimeError):  # This build of torch lacks the operators.
            break
        if (result == 32 * code * weight[:, 0]).all():
            return 255 * 128 if code == 255 else 2**14 - 1
    return 0


def pays(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    windows = weight.shape[1] * geometry.stride[0] * geometry.stride[1]
    uses_of_input, uses_of_weight = weight.numel() // windows, x.numel() // windows
    enough = not torch.is_grad_enabled() or uses_of_weight * weight.numel() >= _PRODUCTS
    return geometry.groups == 1 and enough and uses_of_input >= _USES_OF_INPUT and uses_of_weight >= _USES_OF_WEIGHT


def is_exact(source: FakeQuantize, own: FakeQuantize) -> bool:
    """Whether the kernels give the exact product of the codes of an input and of a weight."""
    scheme = own.scheme
    if not (has_codes(source) and own.gives_codes and scheme.signed) or scheme.block_size:
        return False
    return highest_code(source) * -scheme.quant_min <= largest_product()
