"""Lets the backward pass recompute the results of layer norm and GELU.

Both save their input anyway, so the quantizer after them then need not save its own.
"""

import functools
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
    return type(y) is Tensor and is_large_float(y) and (module is None or may_skip(module))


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
    return recomputable(y, lambda x, a, b: F.layer_norm(x, normalized_shape, a, b, eps), x, weight, bias)


def after_gelu(y: Tensor, module: nn.GELU | None, x: Tensor, approximate: str = "none") -> Tensor:
    if not applies(y, module):
        return y
    return recomputable(y, functools.partial(F.gelu, approximate=getattr(module, "approximate", approximate)), x)


@graph_pass
def _follow_steps(region: Region) -> None:
    for node in list(region.graph.nodes):
        cls = type(region.called(node))
        if cls is nn.LayerNorm or node.target is F.layer_norm:
            call_after(node, after_layer_norm)
        elif cls is nn.GELU or node.target is F.gelu:
            call_after(node, after_gelu)
