"""An average over whole feature maps whose gradient is a view.

torch writes that gradient out, in a layout that is slow to add to a channels-last one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.accel.conditions import may_skip, trains_on_cpu
from fxquant.accel.graphs import call_after, graph_pass
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize.rounding import Context
from fxquant.graph.region import Region


@fast_path("mean_gradient")
def applies(y: Tensor, module: nn.Module | None, x: Tensor) -> bool:
    whole_maps = trains_on_cpu(x) and trains_on_cpu(y) and x.dim() == 4 and y.numel() == x.shape[0] * x.shape[1]
    return whole_maps and (module is None or may_skip(module))


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[torch.Size], x: Tensor, mean: tuple[Tensor]) -> Tensor:
        ctx.state = x.shape
        return mean[0].detach()

    @staticmethod
    def backward(ctx: Context[torch.Size], grad: Tensor) -> tuple[Tensor, None]:
        batch, channels, height, width = ctx.state
        return (grad / (height * width)).reshape(batch, channels, 1, 1).expand(ctx.state), None


def after_mean(y: Tensor, module: nn.Module | None, x: Tensor, *sizes: object, **options: object) -> Tensor:
    return _Mean.apply(x, (y,)) if applies(y, module, x) else y


@graph_pass
def _follow_means(region: Region) -> None:
    for node in list(region.graph.nodes):
        if _averages_maps(region, node):
            call_after(node, after_mean)


def _averages_maps(region: Region, node: fx.Node) -> bool:
    if node.target in ("mean", torch.mean) and node.op in ("call_method", "call_function"):
        axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return "dtype" not in node.kwargs and isinstance(axes, list | tuple) and set(axes) in ({2, 3}, {-2, -1})
    return type(region.called(node)) is nn.AdaptiveAvgPool2d or node.target is F.adaptive_avg_pool2d
