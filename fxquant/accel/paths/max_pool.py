"""A max pool that saves only its indices, in 16 or 32 bits. torch saves them in 64, and the input too, unread.

On a CPU it runs channels-last, which is several times as fast.
"""

import torch
from torch import Tensor, nn

from fxquant.accel.conditions import is_plain_float, may_skip
from fxquant.accel.graphs import graph_pass, module_node
from fxquant.accel.layouts import has_channels_innermost, in_layout
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import Context
from fxquant.graph.region import Region

_Options = tuple[object, ...]
_State = tuple[_Options, torch.Size, tuple[int, ...]]


@fast_path("max_pool")
def applies(pool: nn.MaxPool2d, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return is_plain_float(x) and x.requires_grad and not pool.return_indices and may_skip(pool)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[_State], x: Tensor, options: _Options) -> Tensor:
        converts = x.is_cpu and x.dim() == 4 and x.is_contiguous() and not has_channels_innermost(x)
        x = in_layout(x, torch.channels_last) if converts else x
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *options)
        ctx.save_for_backward(indices.short() if x.shape[-2] * x.shape[-1] <= 1 << 15 else indices.int())
        ctx.state = options, x.shape, x.stride()
        return in_layout(y, torch.contiguous_format) if converts else y

    @staticmethod
    def backward(ctx: Context[_State], grad: Tensor) -> tuple[Tensor, None]:
        (options, shape, strides), (indices,) = ctx.state, ctx.saved_tensors
        like_x = grad.new_empty_strided(shape, strides)
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, like_x, *options, indices.long()), None


def max_pool(pool: nn.MaxPool2d, x: Tensor) -> Tensor:
    if not applies(pool, x):
        return pool(x)
    given = pool.kernel_size, pool.stride or pool.kernel_size, pool.padding, pool.dilation
    sizes = ([n, n] if isinstance(n, int) else n for n in given)
    return _MaxPool.apply(x, (*sizes, pool.ceil_mode))


@graph_pass
def _replace_pools(region: Region) -> None:
    for node in list(region.graph.nodes):
        if type(region.called(node)) is nn.MaxPool2d and not node.kwargs:
            node.args = module_node(node), *node.args
            node.op, node.target = "call_function", max_pool
