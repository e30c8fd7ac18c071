"""A rounded tensor as uint8 codes, in a quarter of the memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.accel.compiler import Kernel
from fxquant.accel.conditions import gives_8_bit_codes
from fxquant.accel.layouts import shaped_like
from fxquant.fake_quantize import FakeQuantize
from fxquant.utils.modules import has_hooks


class Codes(NamedTuple):
    """A tensor as ``(values - zero_point) * scale``, with uint8 values."""

    values: Tensor
    scale: Tensor
    zero_point: Tensor


def has_codes(source: FakeQuantize) -> bool:
    """Return whether what ``source`` hands to its readers can be written as ``Codes``."""
    return gives_8_bit_codes(source) and not (has_hooks(source) or source.dropped or source.axis is not None)


def unsigned_grid(source: FakeQuantize) -> tuple[Tensor, Tensor]:
    """Return the scale and zero point of the uint8 codes."""
    grid, shift = source.grid(), code_shift(source)
    return grid.scale, grid.zero_point + shift if shift else grid.zero_point


def highest_code(source: FakeQuantize) -> int:
    return source.quant_max + code_shift(source)


def code_shift(source: FakeQuantize) -> int:
    """Return what is added to a code to make it a uint8."""
    return 0 if source.non_negative and source.offset is None else -source.quant_min


@Kernel
def _encoded(x: Tensor, scale: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
    return (x / scale).add_(zero_point + 0.5).to(torch.uint8), x.sum()


@Kernel
def _decoded(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return codes.float().sub_(zero_point).mul_(scale)


def _flat(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).detach()


def encode(x: Tensor, source: FakeQuantize) -> Codes | None:
    """Return the codes of a dense result of ``source``, or None if it holds NaN, which has no code."""
    grid = unsigned_grid(source)
    codes, total = _encoded(_flat(x), *grid)
    return None if math.isnan(total.item()) else Codes(shaped_like(codes, x), *grid)


def decode(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return shaped_like(_decoded(_flat(codes), scale, zero_point), codes)
