"""Int8 weights whose products cannot saturate on x86 CPUs without VNNI.

There, ONNX Runtime multiplies uint8 activations by int8 weights and adds each two neighbouring products in 16 bits:

    |a1 w1 + a2 w2| <= 255 * 128 < 2^15      for all activations, if |w1 + w2| <= 128

Neighbours are the elements 2i and 2i + 1 of one output channel's weights, ordered by kernel position and then by input
channel. The grid widens until the largest such sum fits, which costs a fraction of the bit that 7-bit weights lose.
"""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import with_gradient_of
from fxquant.scheme import along
from fxquant.utils.modules import extend

PAIR_LIMIT = 128
# A sum needs the same step as a single weight of this share of its size. The margin keeps two ties from rounding up.
_AS_WEIGHT = 127 / PAIR_LIMIT * (1 + 2.0**-18)


def _in_order(weight: Tensor, axis: int) -> Tensor:
    return weight.movedim(axis, 0).movedim(1, -1)


def _halves(weight: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the first and the second weights of all pairs, with the output channels in front."""
    rows = _in_order(weight, axis)
    if rows.shape[-1] % 2:  # Pairs then reach from one kernel position into the next.
        rows = rows.flatten(1)
        rows = F.pad(rows, (0, rows.shape[1] % 2))
    return rows[..., 0::2], rows[..., 1::2]


def partners(weight: Tensor, axis: int) -> Tensor:
    """Return the other weight of each element's pair, or zero if it has none. ``axis`` holds the output channels."""
    shape = _in_order(weight, axis).shape
    swapped = torch.stack(_halves(weight, axis)[::-1], -1).flatten(1)[:, : weight.numel() // shape[0]]
    return swapped.reshape(shape).movedim(-1, 1).movedim(0, axis)


def pair_bounds(codes: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return how low and how high each code may go, whatever its partner does within its own bounds.

    Each of the two gets half of the distance from their sum to the limit, which is negative if the sum exceeds it.
    """
    others = partners(codes, axis)
    total, odd_one = codes + others, codes.abs() > others.abs()
    return codes - ((PAIR_LIMIT + total + odd_one) / 2).floor(), codes + ((PAIR_LIMIT - total + odd_one) / 2).floor()


class BoundedPairs(FakeQuantize):
    """Mixed into the quantizer of a weight. Its observer sees the sums of pairs, and what still exceeds is clipped."""

    output_axis: int
    pairs_bounded: Tensor | None  # A state that lacks this buffer was made without the bound, and loads without it.

    @classmethod
    def mix_into(cls, quantizer: FakeQuantize, output_axis: int) -> "BoundedPairs":
        """Add the bound to ``quantizer``, in place."""
        self = extend(quantizer, cls)
        self.output_axis = output_axis
        self.register_buffer("pairs_bounded", torch.ones(1, dtype=torch.uint8))
        return self

    def bounds_pairs_of(self, weight: Tensor) -> bool:
        """Return whether the bound applies. A transposed convolution has no integer kernel, and needs none."""
        return self.pairs_bounded is not None and (self.output_axis == 0 or weight.dim() == 2)

    def forward(self, x: Any, on_grid: bool = False) -> Any:
        y = super().forward(x, on_grid)
        if not (self.needs_calibration and self.quantizing):  # A tracking grid spans every sum.
            return y
        return self._clipped(y) if x.is_floating_point() and x.numel() and self.bounds_pairs_of(x) else y

    def observe(self, x: Tensor) -> None:
        if self.needs_calibration and self.bounds_pairs_of(x):
            others = partners(x := x.detach().float(), self.output_axis)
            sums = (x + others) * _AS_WEIGHT
            x = torch.where((x.abs() >= others.abs()) & (sums.abs() > x.abs()), sums, x)
        super().observe(x)

    def extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range that a tracking grid must span, the sums of pairs included."""
        low, high = super().extremes(x)  # type: ignore[misc]
        if not self.bounds_pairs_of(x):
            return low, high
        first, second = _halves(x.float(), self.output_axis)
        sums = (first + second).abs_()
        largest = sums.amax() if self.axis is None else sums.amax(list(range(1, sums.dim())))
        return low, torch.maximum(high, largest * _AS_WEIGHT)

    def _clipped(self, y: Tensor) -> Tensor:
        grid = self.grid()
        scale = along(grid.scale, grid.axis, y.dim())
        codes = (y.detach() / scale).round()
        allowed = codes.clamp(*pair_bounds(codes, self.output_axis))
        clipped = torch.where(allowed == codes, y.detach(), (allowed * scale).to(y.dtype))
        if not y.requires_grad:
            return clipped
        scale = along(grid.trained_by(*self.learning(y)).scale, grid.axis, y.dim())
        total = y + partners(y, self.output_axis)
        excess = (total - total.detach().sign() * PAIR_LIMIT * scale) * ((total / scale).abs() > PAIR_LIMIT + 0.5)
        return with_gradient_of(clipped, (y - excess / 2).to(y.dtype))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.match_optional(state_dict, prefix, "pairs_bounded")
        if self.pairs_bounded is None:
            warnings.warn(
                "This state was saved without 'bounded_pairs'. It gives the same outputs as it did, and its export "
                "may saturate in ONNX Runtime on x86 without VNNI. Quantize the float model again to bound it.",
                stacklevel=1,
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
