"""Steps whose result is given a cheaper backward pass, by a function that the running graph calls after them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.accel.pool import lean_mean
from fxquant.accel.recipes import with_recipe
from fxquant.graph.region import Region
from fxquant.utils.modules import is_unwatched


def leaner(region: Region, node: Any) -> Callable[..., Any] | None:
    """The function for ``node``, if any. It takes the result, the module or None, and the node's arguments."""
    if not node.args or not isinstance(node.args[0], fx.Node):
        return None
    cls = type(region.called(node))
    if cls is nn.LayerNorm or node.target is F.layer_norm:
        return remade_layer_norm
    if cls is nn.GELU or node.target is F.gelu:
        return remade_gelu
    if node.target in ("mean", torch.mean) and node.op != "call_module" and "dtype" not in node.kwargs:
        axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return lean_mean if isinstance(axes, list | tuple) and set(axes) in ({2, 3}, {-2, -1}) else None
    return lean_mean if cls is nn.AdaptiveAvgPool2d or node.target is F.adaptive_avg_pool2d else None


# These two keep their input anyway, so with a recipe the quantizer after them need not keep its own.
def remade_layer_norm(
    y: Any, module: Any, x: Any, normalized_shape: Any = (), weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    if not _is_as_computed(y, module):
        return y
    if module is not None:
        normalized_shape, weight, bias, eps = module.normalized_shape, module.weight, module.bias, module.eps
    return with_recipe(y, lambda x, a, b: F.layer_norm(x, normalized_shape, a, b, eps), x, weight, bias)


def remade_gelu(y: Any, module: Any, x: Any, approximate: str = "none") -> Any:
    if not _is_as_computed(y, module):
        return y
    return with_recipe(y, functools.partial(F.gelu, approximate=getattr(module, "approximate", approximate)), x)


def _is_as_computed(y: Any, module: nn.Module | None) -> bool:
    return not torch.compiler.is_compiling() and type(y) is Tensor and (module is None or is_unwatched(module))
