"""Pooling with a leaner backward pass than torch's, on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from fxquant.utils.modules import is_unwatched


def _trains(x: Any) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return type(x) is Tensor and x.requires_grad and x.is_cpu


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: tuple[Any, ...]) -> Tensor:
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *options)
        ctx.save_for_backward(indices.int())
        ctx.options, ctx.layout = options, (x.shape, x.stride())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        like_x, (indices,) = grad.new_empty_strided(*ctx.layout), ctx.saved_tensors
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, like_x, *ctx.options, indices.long()), None


class LeanMaxPool(nn.Module):
    """Mixed into a ``MaxPool2d``, it keeps only the indices. torch also keeps the input, unread."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if not _trains(input):
            return nn.MaxPool2d.forward(self, input)
        sizes = (
            [n, n] if isinstance(n, int) else n for n in (self.kernel_size, self.stride, self.padding, self.dilation)
        )
        return _Pool.apply(input, (*sizes, self.ceil_mode))


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: tuple[Tensor]) -> Tensor:
        ctx.shape = x.shape
        return mean[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        batch, channels, height, width = ctx.shape
        return (grad / (height * width)).reshape(batch, channels, 1, 1).expand(ctx.shape), None


def lean_mean(y: Any, module: nn.Module | None, x: Any, *sizes: Any, **options: Any) -> Any:
    """``y``, an average of the maps ``x``. If it is over whole maps, its gradient is a view.

    torch writes that gradient out, in a layout that is slow to add to a channels-last one.
    """
    if not (_trains(x) and _trains(y) and x.dim() == 4) or (module is not None and not is_unwatched(module)):
        return y
    return _Mean.apply(x, (y,)) if y.numel() == x.shape[0] * x.shape[1] else y
