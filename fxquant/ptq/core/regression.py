"""One layer as a linear regression: sampled rows of its input, and the float layer's output for them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.kinds import Kind
from fxquant.ptq.core.inspection import RunningProduct
from fxquant.ptq.core.layerwise import ProductPairs
from fxquant.utils.matmul import matmul

_MOST_ROWS, _MOST_ELEMENTS = 16_384, 40 << 20  # Of a layer's sampled input.
_MOST_TARGETS = 128 << 20  # Of its sampled result, which for a language model's head is far wider.


class Regression:
    """Holds sampled rows of a layer's input, ``x``, and the float layer's output for them, ``target``.

    Both are [groups, rows, channels], and centred if the layer has a bias. The last fifth of the rows is held out.
    Each row is multiplied by the root of its weight, so that a plain least-squares fit is the weighted one.
    """

    def __init__(self, pairs: ProductPairs, generator: torch.Generator) -> None:
        first = pairs[0][0]
        self.call, self._axis = first.call, first.call.layer.output_axis
        self._groups = first.option("groups", 1) if first.op.kind is Kind.CONV else 1
        self.weight = self.as_matrix(self.call.float_operands().weight).clone()
        width = self.weight.shape[2]
        wanted = min(_MOST_ROWS if self._groups == 1 else _MOST_ROWS // 4, _MOST_ELEMENTS // (self._groups * width))
        wanted = min(wanted, _MOST_TARGETS // self.weight.shape[:2].numel())
        rows = [_sample_rows(pair, -(-wanted // len(pairs)), generator) for pair in pairs]
        x, exact, weights = map(torch.cat, zip(*rows, strict=True))
        x, exact = (each.unflatten(1, (-1, width)).transpose(0, 1) for each in (x, exact))
        held = sum(len(pair[0]) for pair in rows[-max(1, len(rows) // 5) :]) if len(rows) > 1 else x.shape[1] // 5
        del rows
        if (source := self.call.source) is not None and source.offset is not None:
            x, exact = x.sub_(source.offset), exact.sub_(source.offset)
        distance, size = torch.dist(x, exact), exact.norm()
        self.usable = held > 0 and bool((distance + size).isfinite())
        if distance > 0.7 * size:
            exact = x  # The two models have selected different rows, as a detector's second stage may.
        target = matmul(exact, self.weight.mT)
        del exact
        sizes = [x.shape[1] - held, held]
        weights = weights[:, None] / weights[: sizes[0]].mean()
        shares, roots = weights[: sizes[0]].T * (self.call.has_bias / max(1, sizes[0])), weights.sqrt()
        self.mean_x, self.mean_target = (shares[None] @ each[:, : sizes[0]] for each in (x, target))
        self.x, self.held_x = x.sub_(self.mean_x).mul_(roots).contiguous().split(sizes, 1)
        self.target, self._held_target = target.sub_(self.mean_target).mul_(roots).split(sizes, 1)
        self.held_roots = roots[sizes[0] :]

    def as_matrix(self, weight: Tensor) -> Tensor:
        """Return a tensor that broadcasts to the layer's weight as [groups, outputs, inputs]."""
        weight = weight.expand_as(self.call.weight).movedim(self._axis, 0)
        return weight.reshape(self._groups, len(weight) // self._groups, -1).float()

    def rounded_weight(self) -> Tensor:
        return self.as_matrix(self.call.operands().weight)

    def store(self, matrix: Tensor) -> None:
        """Make ``matrix`` the layer's weight before rounding."""
        self.call.store_weight(matrix.reshape(self.call.weight.movedim(self._axis, 0).shape).movedim(0, self._axis))

    def held_out_error(self, weight: Tensor) -> Tensor:
        """Return the error of ``weight`` on the held-out rows, less its mean error on the others."""
        return self._held_target - matmul(self.held_x, weight.mT)


def _sample_rows(products: Sequence[RunningProduct], count: int, generator: torch.Generator) -> list[Tensor]:
    """Return at most ``count`` windows of each product's input as [count, window], and then the weight of each.

    The positions are random, and the same for all products. With importances this is priority sampling (Duffield et
    al., 2007): an important position is always taken, and one that was taken by luck stands for the others like it.
    """
    views = [_windows(product) for product in products]
    positions = views[0][0].shape[: views[0][1]]
    luck = 1 - torch.rand(positions.numel(), generator=generator, device="cpu").to(views[0][0].device)
    importance = products[0].importance
    if importance is None or importance.shape != luck.shape:
        importance = torch.ones_like(luck)
    priorities, chosen = (importance / luck).topk(min(count + 1, len(luck)))
    threshold, chosen = priorities[count:].sum(), chosen[:count]
    chosen = chosen[priorities[:count] > 0]  # Padding has no importance.
    chosen = chosen[torch.randperm(len(chosen), generator=generator, device="cpu")]  # The last may be held out.
    index = torch.unravel_index(chosen, positions)
    return [*(view[index].flatten(1).float() for view, _ in views), importance[chosen].clamp_min(threshold)]


def _windows(product: RunningProduct) -> tuple[Tensor, int]:
    """Return a view of the input as [*positions, *window], and how many of its axes are positions.

    A window is what one output position is computed from, in the order of a row of the weight.
    """
    x, sizes = product.input, product.call.weight.shape[2:]
    if product.op.kind is not Kind.CONV:
        return x.reshape(-1, x.shape[-1]), 1

    def per_axis(value: int | Sequence[int]) -> list[int]:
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
