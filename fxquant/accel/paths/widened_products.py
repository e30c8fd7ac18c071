"""Products of 16-bit floats in float32, where a CPU would emulate them at a fraction of that speed.

float32 holds the operands exactly, and the emulation sums in it too. So only the order of the sums changes.
"""

import functools

import torch
from torch import Tensor

from fxquant.accel.conditions import has_onednn
from fxquant.accel.products import Geometry, Gradients, Method, choose_method
from fxquant.accel.registry import fast_path
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import linear


@functools.cache
def is_emulated(dtype: torch.dtype) -> bool:
    is_native = torch.cpu._is_avx512_bf16_supported if dtype == torch.bfloat16 else torch.cpu._is_amx_fp16_supported
    return has_onednn() and not is_native()


@fast_path("widened_products")
def applies(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16) and is_emulated(x.dtype)


@lowers(choose_method, when=lambda x, weight, geometry: applies(x, weight))
def _choose(x: Tensor, weight: Tensor, geometry: Geometry) -> Method:
    return Method(_forward, _backward)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    wide, bias = (x.float(), weight.float()), None if bias is None else bias.float()
    with torch.autocast("cpu", enabled=False):
        return choose_method(*wide, geometry).forward(*wide, bias, geometry).to(x.dtype)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]) -> Gradients:
    wide = x.float(), weight.float()
    return choose_method(*wide, geometry).backward(grad.float(), *wide, geometry, wanted)  # Autograd narrows them.


@lowers(linear, when=lambda input, weight, bias=None: not torch.is_grad_enabled() and applies(input, weight))
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return linear(input.float(), weight.float(), None if bias is None else bias.float()).to(input.dtype)
