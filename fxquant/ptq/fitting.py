"""Fits one layer's weights and bias to give the float layer's output from the quantized model's input.

With X the layer's input in the quantized model and F that in the float model, three steps reduce |X V^T + c - F W^T|:

1. a ridge regression moves the weights to make up for the error of the layers before;
2. error feedback rounds them to the grid;
3. bias correction removes the mean of what is left.

Weights that are exactly zero stay zero, so a pruned layer keeps its pattern.
A fifth of the sample is held out. It chooses the ridge, and a step that does not help there is not taken.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.kinds import Kind
from fxquant.ptq.gptq import round_with_feedback, solve
from fxquant.ptq.patches import sample_rows
from fxquant.ptq.products import Product
from fxquant.utils.matmul import matmul

_ROWS, _MATRIX = 16_384, 40 << 20  # The most rows, and elements, of a layer's sampled input.
_WIDEST = 8_192  # Factoring H for more inputs than this takes too long.


@dataclass(frozen=True)
class Steps:
    weights: bool = True
    on_grid: bool = True  # Whether to store the weights rounded, or as they stood just before.


class LayerFit:
    """``pairs`` holds the layer's product in the quantized and in the float model, for each chunk of data."""

    def __init__(self, pairs: list[tuple[Product, Product]], generator: torch.Generator) -> None:
        first = pairs[0][0]
        self.call, self.axis = first.call, first.call.holder.output_axis
        self.groups = first.option("groups", 1) if first.op.kind is Kind.CONV else 1
        self.weight = self.as_matrix(self.call.float_operands().weight).clone()
        width = self.weight.shape[2]
        count = -(-min(_ROWS if self.groups == 1 else _ROWS // 4, _MATRIX // (self.groups * width)) // len(pairs))
        rows = [sample_rows(pair, count, generator) for pair in pairs]
        x, exact = (torch.cat(each).unflatten(1, (-1, width)).transpose(0, 1) for each in zip(*rows, strict=True))
        held = sum(len(pair[0]) for pair in rows[-max(1, len(rows) // 5) :]) if len(rows) > 1 else x.shape[1] // 5
        del rows
        if (source := self.call.source) is not None and source.offset is not None:
            x, exact = x.sub_(source.offset), exact.sub_(source.offset)
        distance, size = torch.dist(x, exact), exact.norm()
        self.usable = held > 0 and bool((distance + size).isfinite())
        if distance > 0.7 * size:
            exact = x  # The two models chose different things to look at, as a detector's second stage may.
        target = matmul(exact, self.weight.mT)
        del exact
        sizes = [x.shape[1] - held, held]
        self.means = [each[:, : sizes[0]].mean(1, keepdim=True) * self.call.has_bias for each in (x, target)]
        self.x, self.held_x = x.sub_(self.means[0]).contiguous().split(sizes, 1)
        self.target, self.held_target = target.sub_(self.means[1]).split(sizes, 1)

    def as_matrix(self, weight: Tensor) -> Tensor:
        weight = weight.expand_as(self.call.weight).movedim(self.axis, 0)
        return weight.reshape(self.groups, len(weight) // self.groups, -1).float()

    def store(self, matrix: Tensor) -> None:
        self.call.store_weight(matrix.reshape(self.call.weight.movedim(self.axis, 0).shape).movedim(0, self.axis))

    def left(self, weight: Tensor) -> Tensor:
        """The error on the held-out rows, once the mean on the others is removed."""
        return self.held_target - matmul(self.held_x, weight.mT)

    def apply(self, steps: Steps) -> None:
        if not self.usable:
            return
        call, original = self.call, self.call.parameter.clone()
        result = nearest = self.as_matrix(call.operands().weight)
        if steps.weights and self.weight.shape[2] <= _WIDEST and call.holder.weight_fake_quant.scheme.format.is_integer:
            self._round(steps.on_grid)
            result = self.as_matrix(call.operands().weight)
            if not self.left(result).norm() <= self.left(nearest).norm():
                call.parameter.copy_(original)
                call.refit()
                result = nearest
        if call.has_bias:
            shift, left = self.means[1] - self.means[0] @ result.mT, self.left(result)
            # New weights were fitted on the premise of this shift.
            if result is not nearest or left.norm() < (left + shift).norm():
                call.shift_bias((shift + left.sum(1, keepdim=True) / (left.shape[1] + self.x.shape[1])).reshape(-1))

    def _round(self, on_grid: bool) -> None:
        x, weight, call = self.x, self.weight, self.call
        columns = x.mT.contiguous()
        moments = _gram(columns).div_(x.shape[1])
        damping = 0.002 + 0.05 * x.shape[2] / x.shape[1]
        pull = matmul(columns, matmul(x, weight.mT).sub_(self.target)) / -x.shape[1]
        del columns
        best, pruned = self.left(weight).norm(), self.as_matrix(call.pruned).bool()
        for ridge in (100 * damping, 10 * damping, damping):
            candidate = self.weight + solve(moments, pull.mT, ridge, pruned)
            if (loss := self.left(candidate).norm()) >= best:
                break
            best, weight = loss, candidate
        self.store(weight)
        call.refit()
        scale, low, high = (self.as_matrix(each) for each in call.code_bounds(call.float_operands().weight))
        unrounded = round_with_feedback(weight / scale, low, high, moments, damping)
        codes = unrounded.round()
        self.store((codes if on_grid else torch.lerp(codes, unrounded, 0.98)) * scale)


def correct_transposed_bias(pairs: list[tuple[Product, Product]]) -> None:
    """Remove the mean error of a transposed convolution, whose weights keep nearest rounding."""
    call = pairs[0][0].call
    if not call.has_bias:
        return
    errors = (exact.run() - ours.run(ours.call.operands()) for ours, exact in pairs)
    means = torch.stack([each.movedim(1 - call.weight.dim(), 0).flatten(1).float().mean(1) for each in errors])
    fitted, held = means[: -max(1, len(means) // 5)], means[-max(1, len(means) // 5) :].mean(0)
    if means.isfinite().all() and (not len(fitted) or (held - fitted.mean(0)).norm() < held.norm()):
        call.shift_bias(means.mean(0))


def _gram(columns: Tensor) -> Tensor:
    """X^T X, given X^T. Of a wide one, only the blocks on and above the diagonal are computed."""
    if columns.shape[1] < 512:
        return matmul(columns, columns.mT)
    left, right = columns.chunk(2, 1)
    mixed = matmul(left, right.mT)
    return torch.cat([torch.cat([_gram(left), mixed], 2), torch.cat([mixed.mT, _gram(right)], 2)], 1)
