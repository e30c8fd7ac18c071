"""Float matrix products by oneDNN, where torch would use MKL.

On AMD processors with AVX-512 that halves their time. With AVX2 alone it gains nothing, and on Intel's it loses.
"""

import torch
from torch import Tensor

from fxquant.accel.conditions import has_onednn
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import Context
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import linear

_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
BEATS_MKL = torch.backends.cpu.get_cpu_capability() == "AVX512" and not _IS_INTEL


@fast_path("onednn_linear")
def applies(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if not (BEATS_MKL and has_onednn()):
        return False
    if not (input.is_cpu and input.dtype == weight.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return False
    if type(input) is not Tensor or input.is_nested or not input.dim() >= weight.dim() == 2:
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != weight.dtype):
        return False
    if torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad)):
        return False
    return input.numel() > 0 and weight.numel() > 0 and input.shape[-1] == weight.shape[1]


@lowers(linear, when=applies)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the product. An input that is not contiguous is copied, but a transposed weight is not."""
    if torch.is_grad_enabled():
        return _ConstantWeight.apply(input, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # With gaps, oneDNN falls back to its reference code.
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


class _ConstantWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[None], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Context[None], grad: Tensor) -> tuple[Tensor, None, None]:
        return linear(grad, ctx.saved_tensors[0].T), None, None
