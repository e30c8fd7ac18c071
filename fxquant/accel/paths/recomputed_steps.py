"""Lets the backward pass recompute the result of a layer norm.

That saves its input anyway, so the quantizer after it then need not save its own.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel.conditions import may_skip
from fxquant.accel.graphs import call_after, graph_pass
from fxquant.accel.recomputation import is_large_float, recomputable
from fxquant.accel.registry import fast_path
from fxquant.graph.region import Region


@fast_path("recomputed_steps")
def applies(y: Tensor, module: nn.Module | None) -> bool:
    return is_large_float(y) and y.requires_grad and (module is None or may_skip(module))


def after_layer_norm(
    y: Tensor,
    module: nn.LayerNorm | None,
    x: Tensor,
    normalized_shape: Sequence[int] = (),
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if not applies(y, module):
        return y
    if module is not None:
        normalized_shape, weight, bias, eps = module.normalized_shape, module.weight, module.bias, module.eps
    if y.dtype != x.dtype or any(each is not None and each.dtype != x.dtype for each in (weight, bias) if x.is_cuda):
        return y  # Autocast has converted an operand, and the layer norm has saved only the copy.
    return recomputable(y, lambda x, a, b: F.layer_norm(x, normalized_shape, a, b, eps), x, weight, bias)


@graph_pass
def _follow_steps(region: Region) -> None:
    for node in list(region.graph.nodes):
        if type(region.called(node)) is nn.LayerNorm or node.target is F.layer_norm:
            call_after(node, after_layer_norm)
