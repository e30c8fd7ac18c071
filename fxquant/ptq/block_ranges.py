"""Chooses the range of each block of a weight: the one with the least error, which often clips the block's extremes."""

import torch
from torch import Tensor

from fxquant.fake_quantize.rounding import rounded
from fxquant.scheme import QuantizeScheme, split_blocks

_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7)  # Of a block's whole range.
_CHUNK = 1 << 17  # So many weights are searched at a time, and stay in the cache.


def best_block_grids(weight: Tensor, costs: Tensor, scheme: QuantizeScheme) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point of each block of ``weight``, as vectors.

    ``weight`` is [outputs, inputs], and ``costs`` says for each input what a squared error in its weights counts.
    """
    blocks, costs = split_blocks(weight, scheme.block_size), split_blocks(costs[None], scheme.block_size)
    parts = [_search(part, costs, scheme) for part in blocks.split(max(1, _CHUNK // weight.shape[1]))]
    scale, zero_point = (torch.cat(each).flatten() for each in zip(*parts, strict=True))
    return scale, zero_point


def _search(blocks: Tensor, costs: Tensor, scheme: QuantizeScheme) -> tuple[Tensor, Tensor]:
    low, high = blocks.aminmax(dim=2, keepdim=True)
    centre = 0 if scheme.symmetry else (low + high) / 2
    grids = [scheme.fit(centre + share * (low - centre), centre + share * (high - centre)) for share in _SHARES]
    errors = [
        rounded(blocks, *grid, scheme.quant_min, scheme.quant_max).sub_(blocks).square_().mul_(costs).sum(2, True)
        for grid in grids
    ]
    best = torch.cat(errors, 2).argmin(2, keepdim=True)
    scale, zero_point = (torch.cat(each, 2).gather(2, best) for each in zip(*grids, strict=True))
    return scale, zero_point
