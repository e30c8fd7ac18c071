"""A layer's input as the rows of a matrix product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.kinds import Kind
from fxquant.ptq.products import Product


def windows(product: Product) -> tuple[Tensor, int]:
    """A view of the input as [*positions, *window], and how many of its axes are positions.

    A window is what one output position is computed from, in the order of a row of the weight.
    """
    x, sizes = product.input, product.call.weight.shape[2:]
    if product.op.kind is not Kind.CONV:
        return x.reshape(-1, x.shape[-1]), 1

    def per_axis(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(sizes) // len(values))

    x = x if x.dim() == len(sizes) + 2 else x[None]
    strides, dilations = (per_axis(product.option(name, 1)) for name in ("stride", "dilation"))
    spans = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
    padding = product.option("padding", 0)
    totals = spans if padding == "same" else [2 * each for each in per_axis(0 if padding == "valid" else padding)]
    if any(totals):
        x = F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, span + 1, stride)[..., ::dilation]
    return x.movedim(1, len(sizes) + 1), len(sizes) + 1


def sample_rows(products: tuple[Product, ...], count: int, generator: torch.Generator) -> list[Tensor]:
    """At most ``count`` windows of each product's input, from the same random positions, as [count, window]."""
    views = [windows(product) for product in products]
    positions = views[0][0].shape[: views[0][1]]
    chosen = torch.randperm(positions.numel(), generator=generator)[:count].to(views[0][0].device)
    index = torch.unravel_index(chosen, positions)
    return [view[index].flatten(1).float() for view, _ in views]
