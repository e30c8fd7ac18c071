"""Writes a patch embedding, a convolution whose windows do not overlap, as the matrix product that it is.

ONNX Runtime's integer convolution must round its result, and its integer product need not. For a vision transformer,
that one rounding is half of all the error.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.graph.ops import module_op, register_op
from fxquant.graph.origin import origin_of
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.utils.modules import has_hooks

PATCH_STEP = "product of patches"


def to_patches(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Rearrange [..., C, H, W] into [..., rows, columns, C * height * width]."""
    rows, columns = x.shape[-2] // size[0], x.shape[-1] // size[1]
    x = x[..., : rows * size[0], : columns * size[1]].unflatten(-1, (columns, size[1])).unflatten(-3, (rows, size[0]))
    return x.movedim((-4, -2), (-5, -4)).flatten(-3)


def from_patches(y: Tensor) -> Tensor:
    """Rearrange [..., rows, columns, C] into [..., C, rows, columns]."""
    return y.movedim(-1, -3).contiguous()


register_op(to_patches, Kind.RESHAPE)
register_op(from_patches, Kind.RESHAPE)


def patches_as_products(region: Region, wanted: Callable[[str], bool]) -> None:
    """Rewrite each patch embedding whose path is ``wanted`` and whose result is only reshaped, as into tokens."""
    for node in region.nodes_of(Kind.CONV):
        conv = region.called(node)
        if not (isinstance(conv, nn.Conv2d) and module_op(conv) and "weight" in conv._parameters) or has_hooks(conv):
            continue
        dense = conv.dilation == (1, 1) and conv.padding == (0, 0) and conv.groups == 1
        tiles = dense and conv.kernel_size == conv.stride != (1, 1)
        as_tokens = all(region.kind(reader) is Kind.RESHAPE for reader in region.readers(node))
        if tiles and as_tokens and wanted(region.owner(node)):
            as_product(region, node)


def as_product(region: Region, node: fx.Node) -> None:
    """Replace the call of a patch embedding by a linear function of its patches."""
    graph, conv = region.graph, region.fetch(node)
    with graph.inserting_before(node):
        weight = graph.call_function(torch.flatten, (graph.create_node("get_attr", f"{node.target}.weight"), 1))
        bias = None if conv.bias is None else graph.create_node("get_attr", f"{node.target}.bias")
        patches = graph.call_function(to_patches, (node.args[0], conv.kernel_size))
        product = graph.call_function(F.linear, (patches, weight, bias))
        node.replace_all_uses_with(result := graph.call_function(from_patches, (product,)))
    product.meta["owner"] = str(node.target)
    if origin := origin_of(node):
        for step, place in ((patches, "to patches"), (product, PATCH_STEP), (result, "from patches")):
            step.meta["origin"] = replace(origin, place=place)
    graph.erase_node(node)
