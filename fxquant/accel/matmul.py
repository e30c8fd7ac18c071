"""Float matrix products by oneDNN, where torch would use MKL. On AMD processors that halves their time."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.utils import matmul


@functools.cache
def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@matmul.linear.lowering
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``. An input that is not contiguous is copied; a transposed weight is not."""
    usual = input.is_cpu and input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    usual = usual and type(input) is Tensor and not input.is_nested and input.dim() >= weight.dim() == 2
    if not (usual and input.numel() and weight.numel() and input.shape[-1] == weight.shape[1] and has_onednn()):
        return F.linear(input, weight, bias)
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != weight.dtype):
        return F.linear(input, weight, bias)
    if torch.is_grad_enabled():
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        return F.linear(input, weight, bias) if trains else _OfInput.apply(input, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # With gaps, oneDNN falls back to its reference code.
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


class _OfInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return linear(grad, ctx.saved_tensors[0].T), None, None
